import json
from itertools import groupby
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from stillhouse.config.schema import Data
from stillhouse.data.example import Example
from stillhouse.data.readers import plain_text
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import open_source
from stillhouse.tasks.text import encoding
from stillhouse.tasks.text.encoding import TextEncoder
from stillhouse.tasks.text.tokenizing import plain_ids
from tests import tiny

END = "<|im_end|>"
THINKS_ON_THE_LAST = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPTS_WITH_THINK = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
PREFILLS = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")
NO_END_TOKEN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"  # noqa: E501
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
)
WORDS = tiny.tokenizer()


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def encode(*rows, words=WORDS, limit=4000, **data):
    records = [row if isinstance(row, Record) else Record("file", n, row) for n, row in enumerate(rows, 1)]
    return list(TextEncoder(words, Data(**data), limit).encode(records, ""))


def targets(examples):
    """The text of each stretch of supervised tokens."""
    runs = (groupby(zip(one.tokens, one.supervised, strict=True), lambda pair: pair[1]) for one in examples)
    return [WORDS.decode([token for token, _ in run]) for one in runs for supervised, run in one if supervised]


@pytest.mark.parametrize("template", [tiny.CHATML, None, PREFILLS, NO_END_TOKEN, INSTRUCT])
def test_targets_are_the_replies_and_their_end_tokens(template):
    assert targets(encode(chat("ok", "ok", "more", "no"), words=tiny.tokenizer(template))) == ["ok" + END, "no" + END]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["ok", "assistant", " né", "猫", "🙂\n", "user\n", "{{"]), min_size=2, max_size=8))
def test_any_chat_is_the_templates_own_text_with_its_replies_as_targets(texts):
    (example,) = encode(chat(*texts))
    whole = WORDS.apply_chat_template(chat(*texts)["messages"])["input_ids"]
    assert example.tokens.tolist() == whole[: len(example.tokens)]
    assert targets([example]) == [text + END for text in texts[1::2]]


TEMPLATES = [tiny.CHATML, None, PREFILLS, NO_END_TOKEN, INSTRUCT]
TOKENIZERS = list(map(tiny.tokenizer, TEMPLATES))
said = st.text("ab é猫{", min_size=1, max_size=5).map(str.strip).filter(bool)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(said, said, st.booleans()), max_size=3), said, st.sampled_from(TOKENIZERS), st.integers(8, 200)
)
def test_under_any_template_and_limit_only_weighted_replies_are_targets(earlier, last, words, limit):
    turns = [*earlier, (last, last, True)]
    row = chat(*(text for turn in turns for text in turn[:2]))
    for message, (*_, weighted) in zip(row["messages"][1::2], turns, strict=True):
        message["weight"] = int(weighted)
    whole = encode(row, words=words)
    assert targets(whole) == [reply + END for _, reply, weighted in turns if weighted]
    items = encode(row, words=words, limit=limit)
    kept = [place for item in items if isinstance(item, Example) for place in np.flatnonzero(item.supervised)]
    assert kept == [place for one in whole for place in np.flatnonzero(one.supervised[:limit])]
    assert isinstance(items[-1], Problem) == (len(whole[-1].tokens) > limit)


def test_a_template_that_rewrites_earlier_turns_gives_an_example_per_reply():
    examples = encode(chat("ok", "ok", "more", "no"), words=tiny.tokenizer(THINKS_ON_THE_LAST))
    assert targets(examples) == ["<think></think>ok" + END, "<think></think>no" + END]
    assert WORDS.decode(examples[1].tokens).count("<think>") == 1


@pytest.mark.parametrize("template", [INSTRUCT, None])
@pytest.mark.parametrize("row", [chat("a", "b"), {"text": "a"}, {"text": "<s>a"}])
def test_exactly_one_start_token(template, row):
    (example,) = encode(row, words=tiny.tokenizer(template, adds_start=True))
    assert np.flatnonzero(example.tokens == 0).tolist() == [0]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": "7"}]},
        {"messages": json.dumps(chat("A\n\nB", "7")["messages"])},
        {"messages": [{"Role": " User", "Content": "A\n\nB"}, {"role": "ASSISTANT", "content": 7, "tool_calls": None}]},
        chat([{"type": "text", "text": "A\n\nB"}], "7"),
        {"instruction": "A", "input": "B", "output": "7", "text": "a rendering that Alpaca ships too"},
        {"instruction": "A\n\nB", "input": "", "output": "7"},
        {"instruction": "A", "context": "B", "response": "7"},
        {"prompt": "A\n\nB", "completion": "7"},
        {"prompt": chat("A\n\nB")["messages"], "completion": [{"role": "assistant", "content": "7"}]},
        {"question": "A\n\nB", "answer": 7},
        {"messages": repr(chat("A\n\nB", "7")["messages"])},
        {"messages": "", "question": "A\n\nB", "answer": "7"},
        {"prompt": json.dumps(chat("A\n\nB")["messages"]), "completion": "[{'content': '7', 'role': 'assistant'}]"},
        {"prompt": [{"Role": "User", "Content": "A\n\nB"}], "completion": "7"},
    ],
)
def test_every_layout_gives_the_same_example(row):
    (example,), (expected,) = encode(row), encode(chat("A\n\nB", "7"))
    assert example.tokens.tolist() == expected.tokens.tolist()
    assert targets([example]) == ["7" + END]


@pytest.mark.parametrize("prompt", [json.dumps(chat("a", "b")["messages"]), '[{"role": "user", "content": "a"}] Safe?'])
def test_a_prompt_that_quotes_a_chat_stays_text(prompt):
    (example,) = encode({"prompt": prompt, "completion": "yes"})
    assert prompt in WORDS.decode(example.tokens)


def test_a_vocabulary_needs_no_letters():
    core = Tokenizer(models.BPE({"</s>": 0, "1": 1, "2": 2}, []))
    digits = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    (example,) = encode({"text": "121"}, words=digits)
    assert example.tokens.tolist() == [1, 2, 1, 0]


def test_falsy_answers_history_and_weights():
    assert targets(encode({"question": "?", "answer": 0}, {"question": "?", "answer": False})) == [
        "0" + END,
        "false" + END,
    ]
    assert targets(encode({"instruction": "c", "output": "d", "history": [["a", "b"]]})) == ["b" + END, "d" + END]
    row = chat("a", "b", "c", "d")
    row["messages"][1]["weight"] = 0
    assert targets(encode(row)) == ["d" + END]


def tool_chat(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "RESULT"}]
    first, last = chat("a", "b")["messages"]
    return {"messages": [first, *turns, last], "tools": [{"name": "f", "description": "LISTED"}]}


@pytest.mark.parametrize(("template", "form"), [(tiny.CHATML, "<tool_call>\n{}\n</tool_call>"), (WITH_TOOLS, "{}")])
@pytest.mark.parametrize("arguments", [{"x": 1}, {"x": "007", "y": [None]}])
def test_tool_calls_are_targets_and_their_results_are_not(template, form, arguments):
    examples = encode(tool_chat(arguments), words=tiny.tokenizer(template))
    assert targets(examples) == [form.format(json.dumps({"name": "f", "arguments": arguments})) + END, "b" + END]
    assert all(word in WORDS.decode(examples[0].tokens) for word in ("LISTED", "RESULT"))


def test_a_system_message_is_kept_when_the_template_refuses_it():
    (example,) = encode(chat("a", "b") | {"system": "RULE"}, words=tiny.tokenizer(INSTRUCT))
    assert WORDS.decode(example.tokens) == f"<s>[INST]RULE\n\na[/INST]b{END}"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat("x" * 40, "y"), "no room for a reply"),
        (chat("a"), "no reply"),
        (chat("a", " "), "reply is empty"),
        (chat("a", None), "is empty"),
        (chat("a", "\ud800"), "surrogate"),
        (chat([{"type": "image"}], "b"), "type 'image'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"query": "a", "reply": "b"}, "(query, reply)"),
        ({"question": "a", "answer": float("nan")}, "'answer' is empty"),
        ({"question": "a", "answer": None, "text": "b"}, "'answer' is empty"),
        ({"question": " ", "answer": "b"}, "prompt is empty"),
        ({"messages": ""}, "'messages' is empty"),
        ({"text": " "}, "empty"),
        ({"input_ids": [1, "2"]}, "not a list of token ids"),
        ({"input_ids": [4, 5, 6], "labels": [5, 6, -100]}, "labels"),
    ],
)
def test_unusable_rows_are_named(row, reason):
    (problem,) = encode(row, limit=16)
    assert (problem.line, problem.cut) == (1, False)
    assert reason in problem.reason


def test_a_task_is_known_in_any_case():
    (example,) = encode({"question": "", "answer": "b", "task": " SUMS"}, tasks={"sums": {"prompt": "Add."}})
    assert example.task == "sums" and "Add." in WORDS.decode(example.tokens)


def test_the_tokenizer_is_never_given_a_huge_row_whole(monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CHAT_SIZE", 1000)
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 100)
    text = "word " * 400
    with mock.patch("stillhouse.tasks.text.encoding.plain_ids", side_effect=plain_ids) as tokenize:
        assert "".join(targets(encode({"text": text}))) == text[1:] + END
    assert max(len(piece) for call in tokenize.call_args_list for piece in call.args[1]) <= 100
    (problem,) = encode(chat("a", text), limit=30)
    assert "over a chat's limit of 1,000" in problem.reason


def test_a_cut_reply_is_listed_and_gets_no_end_token():
    example, problem = encode(chat("a", "x" * 40), limit=30)
    assert (len(example.tokens), problem.cut, targets([example])) == (30, True, ["x" * 10])
    (problem,) = encode(chat("a", "x" * 40), limit=30, overlong="skip")
    assert not problem.cut


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=4), st.integers(2, 12))
def test_every_token_of_a_document_is_a_target_once(pieces, limit):
    records = [Record("file", n, {"text": piece}, n < len(pieces)) for n, piece in enumerate(pieces, 1)]
    blocks = encode(*records, words=tiny.tokenizer(adds_start=True), limit=limit)
    assert "".join(targets(blocks)) == "".join(pieces) + END
    assert {len(block.tokens) for block in blocks[:-1]} <= {limit}


def test_padding_in_tokenised_rows_is_dropped():
    (example,) = encode({"input_ids": [4, 5, 2, 2], "attention_mask": [1, 1, 1, 0], "labels": [4, 5, 2, -100]})
    assert example.tokens.tolist() == [4, 5, 2]


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs the real data")
def test_real_tool_chats_read_the_same_in_both_layouts():
    def read(name):
        (path,) = (tiny.SHARED / "glaive_toolcall").glob(name)
        items = encode(*open_source(str(path), "data.train").records(), limit=100_000)
        assert not [item for item in items if isinstance(item, Problem)]
        return targets(item for item in items if isinstance(item, Example))

    assert read("openai_val*") == read("sharegpt_val*")


@pytest.mark.parametrize("mask", [{"labels": [-100, -100, 6, 7]}, {"completion_mask": "[0, 0, 1, 1]"}])
def test_tokenised_rows_keep_their_own_targets(mask):
    (example,) = encode({"input_ids": [4, 5, 6, 7]} | mask)
    assert example.tokens[example.supervised].tolist() == [6, 7]


STRIPS_REASONING = PROMPTS_WITH_THINK.replace("m.content", "m.content.split('</think>')[-1]")
SHOWS_THINKING = tiny.CHATML.replace("{{ m.content }}", "{{ m.thinking or '' }}{{ m.content }}")


@pytest.mark.parametrize(
    ("template", "reply", "target"),
    [
        (STRIPS_REASONING, {"content": "<think>why</think>7"}, "why</think>7"),
        (tiny.CHATML, {"content": "7", "thinking": "why"}, "<think>\nwhy\n</think>\n\n7"),
        (SHOWS_THINKING, {"content": "7", "reasoning_content": "why"}, "why7"),
    ],
)
def test_reasoning_is_never_dropped(template, reply, target):
    row = {"messages": [{"role": "user", "content": "?"}, {"role": "assistant"} | reply]}
    assert targets(encode(row, words=tiny.tokenizer(template))) == [target + END]


def test_a_row_whose_second_call_the_template_drops_is_listed():
    row = tool_chat({})
    row["messages"][1]["tool_calls"] = [{"name": "first"}, {"name": "second"}]
    (problem,) = encode(row, words=tiny.tokenizer(WITH_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")))
    assert "drops part of a reply" in problem.reason


def test_a_template_with_the_date_gives_the_same_tokens_every_day():
    (example,) = encode(chat("a", "b"), words=tiny.tokenizer('{{ strftime_now("%d %b %Y") }}' + tiny.CHATML))
    assert WORDS.decode(example.tokens).startswith("01 Jan 2025<")


def test_pretraining_on_a_chat_counts_each_turn_once():
    words = tiny.tokenizer(THINKS_ON_THE_LAST)
    assert "".join(targets(encode(chat("A", "B", "C", "D"), words=words, mode="pretrain"))).count("B") == 1
