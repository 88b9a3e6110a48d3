import json

import pytest
from sklearn.metrics import f1_score

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.config.text import TextSection
from stillhouse.tasks.text.grading import Answer, Grader
from tests import tiny, tiny_rna
from tests.labelling.test_text import read
from tests.served.mock import asked, completion, error, serving
from tests.tasks.heads import tiny_heads


def scores(pairs, **settings):
    return Grader([Answer(reference, text, True) for reference, text in pairs], TextSection(**settings)).metrics()


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling_chat(first, second):
    turns = [("user", "go", []), ("assistant", "", [first]), ("tool", "1", []), ("assistant", "", [second])]
    turns += [("tool", "2", []), ("assistant", "done", [])]
    return {"messages": [{"role": role, "content": text, "tool_calls": calls} for role, text, calls in turns]}


def test_json_is_scored_by_field_whatever_the_order(tmp_path):
    truth = '{"a": 1, "b": {"c": "x", "d": [true]}}'
    said = [
        '{"b": {"d": [true], "c": "x"}, "a": 1.0}',  # 3 of 3
        truth[:-1],  # the same words, and broken: 0 of 3
        '{"a": 1, "b": {"c": "x", "d": [1]}, "e": 0}',  # 2 of 4
        '{"b": {"c": "x"}}',  # 1 of 3
    ]
    (schema := tmp_path / "schema.json").write_text('{"required": ["a"]}')
    found = scores([(truth, text) for text in said], json_schema=str(schema))
    expected = {"valid_json": 3 / 4, "field_accuracy": 6 / 13, "exact_match": 1 / 4, "fits_schema": 2 / 4}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_classes_and_final_numbers():
    truths, said = ["a_b", "a_b", "a_b", "c", "c", "c"], ["A b.", "a_b", "c", "c", "what?", "a_b"]
    found = scores(zip(truths, said, strict=True))
    guesses = ["a_b", "a_b", "c", "c", "?", "a_b"]
    assert found["f1"] == pytest.approx(f1_score(truths, guesses, labels=["a_b", "c"], average="macro"))
    assert found["confusion"]["c"] == {"(other)": 1, "a_b": 1, "c": 1}
    assert (found["exact_match"], found["baseline_exact_match"]) == (0.5, 0.5)

    found = scores([("2 + 3\n#### 1,000", "It is $1000.00."), ("#### 7", "7, not 8"), ("-4", "so \\boxed{-4} of 5")])
    assert (found["score"], found["number_accuracy"]) == ("number", pytest.approx(2 / 3))


def test_classes_that_differ_only_in_punctuation_are_not_one():
    found = scores(zip(["C", "C#", "A", "A-"] * 2, ["C#", "C", "A-", "A", "c.", "c#", "**A**", "A-"], strict=True))
    assert found["exact_match"] == 3 / 8 and list(found["per_class"]) == ["A", "A-", "C", "C#"]


def test_every_call_of_a_chat_is_scored_and_reasoning_is_not(recipe, tmp_path):
    thought = {"role": "assistant", "content": "Black.", "reasoning_content": "Easy."}
    train_rows = [
        calling_chat(call("f", a=1, b=2), call("g")),
        {"messages": [{"role": "user", "content": "?"}, thought]},
    ]
    model = tiny.save(tmp_path / "long", tiny.causal_lm(max_position_embeddings=512, hidden_size=64))
    keys = {"model.name": model, "data.train": tiny.write_rows(tmp_path / "calls.jsonl", train_rows)}
    result = tiny.run(recipe | keys, tmp_path / "run", train__max_steps=120, train__batch_size=2)

    rows = [train_rows[0], {"prompt": "?", "completion": "Black."}]
    found = stillhouse.evaluate(result.model, rows, predictions=tmp_path / "out.jsonl")
    assert [found[name] for name in ("generated", "call_accuracy", "exact_match", "false_calls")] == [4, 1, 1, 0]
    assert [row["prediction"] for row in read(tmp_path / "out.jsonl")] == [
        'f({"a": 1, "b": 2})',
        "g({})",
        "done",
        "Black.",
    ]

    stillhouse.label(result.model, ["?", "go"], output=tmp_path / "labels.jsonl")
    first, second = (row["messages"][-1] for row in read(tmp_path / "labels.jsonl"))
    assert (first, second["tool_calls"]) == (thought, [call("f", a=1, b=2)])


def test_a_served_model_is_scored_on_each_call_and_asked_once(tmp_path):
    def reply(body):
        if asked(body) == "2":
            return "done"
        arguments = '{"b": 2, "a": 1}' if asked(body) == "go" else '{"wrong": 1}'
        name = "f" if asked(body) == "go" else "g"
        return completion(None, "tool_calls", tool_calls=[{"function": {"name": name, "arguments": arguments}}])

    rows, path = [calling_chat(call("f", a=1, b=2), call("g"))], tmp_path / "out.jsonl"
    with serving(reply) as server:
        for _ in range(2):
            found = stillhouse.evaluate("big", rows, server.keys, predictions=path)
            assert (found["call_accuracy"], found["call_name_accuracy"], found["metric"]) == (0.5, 1, "call_accuracy")
        assert len(server.requests) == 3 and found["server_tokens"] == {"prompt": 21, "completion": 9}
        with pytest.raises(InputError, match="no answer to compare with"):
            stillhouse.evaluate("big", ["a question"], server.keys)
        server.reply = lambda body: "done" if asked(body) == "2" else error(500)
        with pytest.raises(StillhouseError, match="2 requests got no answer"):
            stillhouse.evaluate("big", rows, server.keys | {"server.retries": 0})


def test_a_served_teacher_is_scored_beside_the_model(student):
    rows = tiny.sums(4)
    own = rows[0]
    with serving(lambda body: own["answer"] if own["question"] in asked(body) else "no") as server:
        keys = {"teacher.name": "big", "teacher.url": server.url, "teacher.prompt": "Add.", "text.max_new_tokens": 4}
        found = stillhouse.evaluate(student, rows, keys)
        assert (found["teacher_exact_match"], found["exact_match"], found["against"]) == (0.25, 0, "references")
        assert all(asked(body).startswith("Add.") for body in server.requests)
        assert stillhouse.evaluate(student, [row["question"] for row in rows], keys)["against"] == "teacher"


def test_the_judge_sees_both_orders_so_a_liking_for_one_place_cancels():
    rows = [{"prompt": f"q{n}", "completion": "fine"} for n in range(4)]
    replies = {"q0": "great", "q1": "great", "q2": "poor", "q3": "fine"}

    def fair(body):
        first, second = (asked(body).split(f"<reply_{side}>\n")[1].split()[0] for side in "AB")
        return json.dumps({"answer": "A" if "great" in first or "poor" in second else "B"})

    with serving(lambda body: replies[asked(body)]) as model, serving(fair) as judge:
        found = stillhouse.evaluate("m", rows, model.keys, judge="j", judge_url=judge.url)
        assert (found["judge_win_rate"], found["judge_consistency"], len(judge.requests)) == (2.5 / 4, 1, 6)
        judge.reply = lambda _: "A"
        found = stillhouse.evaluate("m", rows, model.keys, judge="j", judge_url=judge.url)
        assert (found["judge_win_rate"], found["judge_consistency"]) == (0.5, 0)


@pytest.mark.parametrize("kind", ["classes", "tags", "queries", "rna"])
def test_the_rows_of_the_predictions_add_up_to_the_sets_score(kind, tmp_path):
    path = tmp_path / "out.jsonl"
    if kind == "rna":
        model = tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "run").model
        rows = [{"sequence": one} for one in tiny_rna.sequences(9)]
    else:
        rows = getattr(tiny_heads, kind)(18, seed=1)
        data = tiny.write_rows(tmp_path / "rows.jsonl", getattr(tiny_heads, kind)(9))
        keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert"), "data.train": data, "train.max_steps": 1}
        model = tiny.run(keys | {"data.validation_share": 0}, tmp_path / "run").model
    metric = stillhouse.evaluate(model, rows, predictions=path)["metric"]
    scored = [
        (row["scores"][metric], row.get("weights", {}).get(metric, 1)) for row in read(path) if metric in row["scores"]
    ]
    mean = sum(score * weight for score, weight in scored) / sum(weight for _, weight in scored)
    assert 0 < mean == pytest.approx(stillhouse.evaluate(model, rows)[metric])

    data = tiny.write_rows(tmp_path / "mine.jsonl", rows)
    with pytest.raises(InputError, match="holds something else"):
        stillhouse.evaluate(model, data, predictions=data)


def test_a_key_and_options_go_only_to_the_server_that_they_were_given_for(monkeypatch):
    for name, key in {"OPENAI_API_KEY": "teachers-key", "JUDGE": "judges-key", "STUDENT": "students-key"}.items():
        monkeypatch.setenv(name, key)
    rows = [{"prompt": "q", "completion": "fine"}]
    with serving(lambda _: "a") as teacher, serving(lambda _: "b") as model, serving(lambda _: "A", "judges-key") as j:
        keys = model.keys | {"teacher.name": "t", "teacher.url": teacher.url, "server.options": {"top_k": 1}}
        with pytest.raises(InputError, match=r"server\.judge_key_variable"):
            stillhouse.evaluate("m", rows, keys, judge="j", judge_url=j.url)
        keys |= {"server.judge_key_variable": "JUDGE", "server.student_key_variable": "STUDENT"}
        stillhouse.evaluate("m", rows, keys, judge="j", judge_url=j.url)
    assert teacher.api_keys == {"teachers-key"}
    assert (model.api_keys, j.api_keys) == ({"none", "students-key"}, {"none", "judges-key"})
    assert ["top_k" in one.requests[-1] for one in (teacher, model, j)] == [True, False, False]


def test_rows_that_the_prompt_shows_are_not_scored(tmp_path):
    rows = tiny.sums(4)
    with serving(lambda _: "a") as model:
        assert stillhouse.evaluate("m", rows, model.keys, examples=rows[:1])["skipped"] == 1
        options = {"examples": rows[:1], "held_out": rows, "new_inputs": 1}
        with pytest.raises(InputError, match="some are --held-out rows"):
            stillhouse.label("m", ["q"], model.keys, output=tmp_path / "out.jsonl", **options)
    assert len(model.requests) == 3
