import base64
import io
import json
import math
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
from PIL import Image

import stillhouse
from stillhouse import InputError, Interrupted, StillhouseError
from stillhouse.served import client
from tests import tiny
from tests.labelling.test_text import read, said
from tests.served.mock import DROP, HANG, Raw, asked, closed_port, completion, error, serving

KEY = "a-key-for-the-mock"
PROMPTS = [f"question {number}" for number in range(40)]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "labels.jsonl"


def rejected(output):
    return {row["line"]: (row["filter"], row["reason"]) for row in read(output.with_name(f"{output.name}.rejected"))}


def unreliable(seed):
    """Each question meets up to three faults before its answer."""
    faults = [
        error(429, headers={"Retry-After": "0.01"}),
        error(429),
        error(500),
        error(503, headers={"Retry-After": "soon"}),
        HANG,
        DROP,
        Raw(200, "<html>Welcome</html>"),
        Raw(200, '{"choices": [{"mess'),
        Raw(200, {"choices": []}),
        Raw(200, {"choices": [{"message": {"content": 7}}]}),
    ]
    draw = random.Random(seed)
    plans = {prompt: draw.choices(faults, k=draw.randint(0, 3)) for prompt in PROMPTS}
    answered = Counter()

    def reply(body):
        if plans[asked(body)]:
            return plans[asked(body)].pop()
        answered[asked(body)] += 1
        return asked(body).upper()

    return reply, answered


def test_no_row_is_lost_or_paid_for_twice_whatever_the_server_does(output, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    reply, answered = unreliable(0)
    with serving(reply, KEY) as server:
        keys = server.keys | {"server.timeout": 1, "server.concurrency": 16}
        found = stillhouse.label("big/model/v2", [*PROMPTS, PROMPTS[0]], keys, output=output)
        assert found == {"kept": 41, "rejected": {}, "tokens": {"prompt": 280, "completion": 120}}
        sent = len(server.requests)
        assert stillhouse.label("big/model/v2", [*PROMPTS, PROMPTS[0]], keys, output=output) == found
        assert len(server.requests) == sent > 60
    assert said(output) == [(prompt, prompt.upper()) for prompt in [*PROMPTS, PROMPTS[0]]]
    assert answered == Counter(PROMPTS)
    assert not any(KEY in path.read_text() for path in output.parent.iterdir())


KILLED = """
import os, sys, stillhouse
from stillhouse.served import client
client.FIRST_WAIT, label = 0.001, stillhouse.label
keys = {"model.url": sys.argv[1], "server.timeout": 1, "server.concurrency": 4}
while True:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        label("big", sys.argv[2], keys, output=sys.argv[3])
        os._exit(0)
    if os.waitpid(child, 0)[1] != 9:
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks, to import torch once for all the kills")
def test_kills_at_random_moments(output, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    (inner, answered), lock = unreliable(1), threading.Lock()
    moments = set(random.Random(1).sample(range(2, 70, 6), 5))
    kills, seen = len(moments), []

    def reply(body):
        with lock:
            seen.append(body)
            if len(seen) in moments:
                os.kill(int(job.stdout.readline()), signal.SIGKILL)
            return inner(body)

    with serving(reply) as server:
        words = [sys.executable, "-c", KILLED, server.url, tmp_path / "prompts.txt", output]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
            job.wait()
    assert len(seen) > max(moments)
    assert said(output) == [(prompt, prompt.upper()) for prompt in PROMPTS]
    assert len([entry for entry in read(tmp_path / "labels.jsonl.journal") if "key" in entry]) == len(PROMPTS)
    assert answered.total() <= len(PROMPTS) + kills * 4  # only requests under way are asked again


def test_a_signal_keeps_the_answers_under_way(output):
    def reply(body):
        if asked(body) == PROMPTS[5]:
            os.kill(os.getpid(), signal.SIGINT)
        return "yes"

    with serving(reply) as server:
        with pytest.raises(Interrupted):
            stillhouse.label("big", PROMPTS, server.keys, output=output)
        assert len(server.requests) < len(PROMPTS)
        stillhouse.label("big", PROMPTS, server.keys, output=output)
    assert sorted(map(asked, server.requests)) == sorted(PROMPTS)


def test_a_wrong_address_or_key_is_not_retried(output, monkeypatch):
    monkeypatch.setattr(client, "_backoff", lambda _: pytest.fail("it waited"))
    with closed_port() as url, pytest.raises(InputError, match=r"model\.url: cannot connect.*Start the server"):
        stillhouse.label("big", PROMPTS, {"model.url": url}, output=output)
    with serving(lambda _: error(400, "response_format is unknown"), KEY) as server:
        with pytest.raises(InputError, match="needs a key, and OPENAI_API_KEY is not set"):
            stillhouse.label("big", PROMPTS, server.keys, output=output)
        monkeypatch.setenv("MINE", "wrong")
        with pytest.raises(InputError, match=r"refuses the key in MINE .*Bearer \[hidden\]"):
            stillhouse.label("big", PROMPTS, server.keys | {"server.key_variable": "MINE"}, output=output)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        for keys, message in [
            ({"model.url": server.url.removesuffix("/v1")}, "most end in /v1"),
            ({"model.url": server.url.removeprefix("http://")}, "base address"),
            ({"model.url": server.url.replace("//", "//me:secret@")}, "holds a token, key or login"),
            (server.keys | {"engine.precision": "bf16"}, "does not apply"),
            (server.keys, "answered no request .*response_format is unknown"),
        ]:
            with pytest.raises(InputError, match=message):
                stillhouse.label("big", PROMPTS, keys, output=output)
        assert len(server.requests) < len(PROMPTS)
        with pytest.raises(InputError, match=r"teacher\.url.*--logprobs"):
            keys = {"model.name": "rna-small", "teacher.name": "big", "teacher.url": server.url}
            stillhouse.train(keys | {"data.train": "rows.jsonl", "output": output.parent / "run"})


def test_bad_answers_are_listed_and_failed_ones_asked_again(output):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    replies = {
        "refusal": completion(None, refusal="I cannot."),
        "filtered": completion("Well", "content_filter"),
        "empty": completion(None),
        "long": completion("Once upon", "length"),
        "too long": error(400, "over the context"),
        "down": error(500),
        "broken call": completion(None, "tool_calls", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
        "call": completion(None, "tool_calls", tool_calls=[call]),
        "thought": completion("Yes.", reasoning="Easy."),
        "raw thought": completion("<think>Easy.</think>\n\nYes."),
    }
    with serving(lambda body: replies[asked(body)]) as server:
        stillhouse.label("big", list(replies), server.keys, output=output)
        filters = ["refused", "refused", "empty", "cut_off", "failed", "failed", "malformed"]
        assert [name for name, _ in rejected(output).values()] == filters
        last = [row["messages"][-1] for row in read(output)]
        assert last[0]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}
        assert last[1] == last[2] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Easy."}
        replies["down"] = "Up again."
        server.requests.clear()
        assert stillhouse.label("big", list(replies), server.keys, output=output)["kept"] == 4
        assert sorted(map(asked, server.requests)) == ["down", "too long"]


def test_the_budget_counts_over_runs(output):
    with serving(lambda _: "yes") as server:
        for _ in range(2):
            with pytest.raises(StillhouseError, match=r"used 100 tokens, and server\.token_budget is 95"):
                stillhouse.label("big", PROMPTS, server.keys | {"server.token_budget": 95}, output=output)
        stillhouse.label("big", PROMPTS, server.keys | {"server.token_budget": 400}, output=output)
    assert len(server.requests) == len(PROMPTS)


def test_requests_overlap_and_a_reasoning_model_gets_its_own_fields(output):
    together = threading.Barrier(4, timeout=30)

    def reply(body):
        for name in ("max_tokens", "temperature"):
            if name in body:
                return error(400, param=name, code="unsupported_parameter")
        together.wait()
        return f"{body['max_completion_tokens']} {body['reasoning_effort']}"

    with serving(reply) as server:
        keys = server.keys | {"server.concurrency": 4, "server.options.reasoning_effort": "low"}
        stillhouse.label("big", PROMPTS[:8], keys, output=output, max_new_tokens=9)
    assert {answer for _, answer in said(output)} == {"9 low"}


def test_choices_get_probabilities_from_the_top_tokens(output):
    def positions(*masses):
        return [{text: math.log(mass) for text, mass in one.items()} for one in masses]

    tokens = positions(
        {'{"answer": "': 0.5, "I": 0.5},
        {"card": 0.6, "loan": 0.2, "banana": 0.2},
        {" lost": 0.5, '"': 0.25, " found": 0.25},
        {'"}': 1},
    )
    replies = {"a": completion('{"answer": "card lost"}', tokens=tokens), "b": "Loan.", "c": "No idea"}
    rows = [{"text": "a", "label": "loan"}, {"text": "b"}, {"text": "c"}]
    with serving(lambda body: replies[asked(body)[-1]]) as server:
        stillhouse.label("big", rows, server.keys, output=output, choices="card lost, card,loan")
    first, second = read(output)
    assert first["probabilities"] == pytest.approx({"card lost": 0.5, "card": 0.25, "loan": 0.25})
    assert (first["text"], first["label"], first["labelled"]["reference"]) == ("a", "card lost", "loan")
    assert said(output) == [("a", "card lost"), ("b", "loan")] and "probabilities" not in second
    assert rejected(output)[3][0] == "choices"
    assert "card lost\ncard\nloan" in asked(server.requests[0])


def test_schema_check_examples_and_retries(output):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    tries = {"a": ['```json\n{"n": 2}\n```'], "b": ["{", '{"n": 1}', '{"n": 4}'], "c": ['{"n": "x"}'] * 3}
    checked = []

    def is_even(row):
        checked.append(answer := json.loads(row["messages"][-1]["content"])["n"])
        return answer % 2 == 0 or "it is odd"

    with serving(lambda body: tries[asked(body)].pop(0)) as server:
        options = {"schema": schema, "check": is_even, "examples": [{"prompt": "z", "completion": '{"n": 0}'}]}
        keys = server.keys | {"teacher.prompt": "Count."}
        stillhouse.label("big", list(tries), keys, output=output, retries=2, **options)
        with pytest.raises(InputError, match=r"teacher\.prompt: 'Count\.', now None"):
            stillhouse.label("big", list(tries), server.keys, output=output, **options)
    assert [[turn["content"] for turn in row["messages"]] for row in read(output)] == [
        ["a", '{"n": 2}'],
        ["b", '{"n": 4}'],
    ]
    assert rejected(output) == {3: ("schema", "at $.n, 'x' is not of type 'integer'")}
    assert sorted(checked) == [1, 2, 4]
    sent = [body for body in server.requests if asked(body) == "b"]
    assert [turn["content"] for turn in sent[0]["messages"]] == ["Count.\n\nz", '{"n": 0}', "b"]
    assert [body["temperature"] for body in sent] == [0, 1, 1] and sent[1]["seed"] != sent[2]["seed"]
    assert sent[0]["response_format"]["json_schema"]["schema"] == schema


def test_logprobs_go_by_bytes_and_a_server_without_them_is_refused(output, tmp_path):
    tokens = [{b"\xc3": -0.1, "e": -3.0}, {b"\xa9": -0.2}, {"": -0.3}]
    with serving(lambda _: completion("é", tokens=tokens)) as server:
        stillhouse.label("big", ["a"], server.keys, output=output, logprobs=2)
        server.reply = lambda _: "plain"
        with pytest.raises(InputError, match="gives no log-probabilities"):
            stillhouse.label("big", ["a"], server.keys, output=tmp_path / "other.jsonl", logprobs=2)
    (row,) = read(output)
    assert row["logprobs"]["top"] == [[[[0xC3], -0.1], ["e", -3.0]], [[[0xA9], -0.2]], [["", -0.3]]]
    assert row["labelled"]["confidence"] == pytest.approx(math.exp(-0.2), abs=1e-4)


def test_new_inputs_are_new_and_far_from_held_out_rows(output):
    drafts = [
        "Input: book a table for two",
        "Play some JAZZ!",
        "Book a table for two.",
        "what is the weather in Oslo today",
        "rate this novel five stars\nInput: and another",
        "add this song to my list",
    ]
    with serving(lambda body: drafts[body["seed"]] if "seed" in body else "ok") as server:
        options = {"output": output, "new_inputs": 3, "held_out": ["What is the weather in Oslo?"]}
        found = stillhouse.label("big", ["play some jazz"], server.keys, **options)
        assert stillhouse.label("big", ["play some jazz"], server.keys, **options) == found
    written = ["book a table for two", "rate this novel five stars", "add this song to my list"]
    assert [question for question, _ in said(output)] == ["play some jazz", *written]
    assert [row.get("synthetic") for row in read(output)] == [None, True, True, True]
    assert len(server.requests) == len(drafts) + 4


def test_images_and_tool_results_are_sent_as_the_api_has_them(output, tmp_path):
    Image.new("RGB", (200, 100), "red").save(tmp_path / "red.png")
    (tmp_path / "broken.png").write_text("no image")
    call = {"function": {"name": "f", "arguments": {"a": 1}}}
    chat = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]
    rows = [{"image": "red.png", "question": "Colour?"}, {"messages": chat}, {"image": "broken.png", "question": "?"}]
    with serving(lambda _: "Red.") as server:
        keys = server.keys | {"vision.max_pixels": 5000, "server.concurrency": 1, "teacher.prompt": "Be brief."}
        stillhouse.label("big", tiny.write_rows(tmp_path / "rows.jsonl", rows), keys, output=output)
    image, *texts = asked(server.requests[0])
    picture = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
    assert picture.size == (100, 50) and picture.getpixel((9, 9))[0] > 250
    assert "".join(part["text"] for part in texts) == "Be brief.\n\nColour?"
    assert read(output)[0]["messages"][0]["content"][0] == {"type": "image", "image": "red.png"}
    _, calling, result = server.requests[1]["messages"]
    assert calling["tool_calls"][0]["function"]["arguments"] == '{"a": 1}' and "weight" not in calling
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]
    assert rejected(output)[3][0] == "unusable"


def test_rows_that_always_fail_do_not_block_a_resumed_job(output):
    with serving(lambda body: error(500) if asked(body) in PROMPTS[2:22] else "yes") as server:
        keys = server.keys | {"server.concurrency": 1, "server.retries": 0}
        with pytest.raises(StillhouseError, match="keep failing"):
            stillhouse.label("big", PROMPTS, keys, output=output)
        found = stillhouse.label("big", PROMPTS, keys, output=output)
    assert (found["kept"], found["rejected"]) == (20, {"failed": 20})
