"""`label`'s options on a local model."""

import json

import pandas as pd
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import stillhouse
from stillhouse import InputError
from stillhouse.labelling.given import read_choices
from stillhouse.tasks.text import constraints
from stillhouse.tasks.text.structured import JsonSchema
from tests import tiny
from tests.labelling.test_text import read, said


def reply_log_probabilities(folder, prompt, reply):
    """[reply's tokens and the end, vocab] from one plain forward pass, and those tokens."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder).double()
    opening = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    tokens = tokenizer.encode(reply + "<|im_end|>")
    with torch.no_grad():
        return model(torch.tensor([opening + tokens])).logits[0, len(opening) - 1 : -1].log_softmax(-1), tokens


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_choices_have_the_models_own_probabilities(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(constraints, "CHOICE_TOKENS", 100)
    model, choices = tiny.save(tmp_path / "model", tiny.causal_lm(kind)), ["a", "b", "ab", "é", "c"]
    output = tmp_path / "labels.jsonl"
    stillhouse.label(model, ["Hi"], ["teacher.prompt=Pick."], output=output, choices=choices)
    scores = [reply_log_probabilities(model, "Pick.\n\nHi", choice) for choice in choices]
    expected = torch.stack([rows[range(len(tokens)), tokens].sum() for rows, tokens in scores]).softmax(0)
    (row,) = read(output)
    assert list(row["probabilities"].values()) == pytest.approx(expected.tolist(), rel=1e-3)
    assert said(output) == [("Hi", choices[expected.argmax()])]


def test_a_random_model_is_held_to_the_schema_and_keeps_its_own_top_tokens(student, tmp_path):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}}
    schema = {"type": "object", "properties": properties, "required": ["ok", "size"], "additionalProperties": False}
    output = tmp_path / "labels.jsonl"
    stillhouse.label(student, ["a", "bcd"], ["teacher.prompt=Go"], output=output, schema=schema, logprobs=3)
    assert [list(json.loads(reply)) for _, reply in said(output)] == [["ok", "size"]] * 2
    stored, reply = read(output)[1]["logprobs"], said(output)[1][1]
    assert stored["tokens"] == [*reply, ""]
    expected = reply_log_probabilities(student, "Go\n\nbcd", reply)[0][:, 2:].amax(1)  # the first two have no bytes
    assert [top[0][1] for top in stored["top"]] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_rejected_row_is_sampled_again(student, tmp_path):
    options = {"output": tmp_path / "labels.jsonl", "choices": "a,b", "data": list("0123")}
    stillhouse.label(student, **options)
    first = dict(said(options["output"]))

    def differs(row):
        return row["label"] != first[row["text"]]

    assert stillhouse.label(student, **options, check=differs, retries=30)["kept"] == 4
    assert all(first[question] != answer for question, answer in said(options["output"]))


def test_lists_dataframes_and_datasets_give_the_same_rows(student, tmp_path):
    rows = [{"prompt": "a", "id": "007"}, {"prompt": "b", "id": None}]
    for number, data in enumerate([rows, pd.DataFrame(rows), Dataset.from_list(rows)]):
        stillhouse.label(student, data, output=tmp_path / f"{number}.jsonl", choices="x,y")
    assert read(tmp_path / "0.jsonl") == read(tmp_path / "1.jsonl") == read(tmp_path / "2.jsonl")
    assert [row["id"] for row in read(tmp_path / "0.jsonl")] == ["007", None]


def test_faulty_options_are_refused(student, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for options, message in [
        ({"choices": "missing.txt"}, "there is no file"),
        ({"choices": "a,a"}, "twice"),
        ({"choices": "a,b", "logprobs": 2}, "Remove --logprobs"),
        ({"schema": tmp_path / "broken.json"}, "is not JSON"),
        ({"schema": {"type": "thing"}}, "no JSON Schema"),
        ({"schema": {"name": "Ann"}}, "allows anything"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be held"),
        ({"examples": ["a"]}, "has no answer"),
        ({"held_out": ["a"]}, "Add --new-inputs"),
        ({"choices": "a,b", "check": lambda row: None}, "returned None"),
        ({"overrides": ["server.retries=1"]}, "need a served model"),
    ]:
        with pytest.raises(InputError, match=message):
            stillhouse.label(student, ["a"], output=tmp_path / "labels.jsonl", **options)
    with pytest.raises(InputError, match=r"other\.json is not in the file"):
        JsonSchema({"$ref": "other.json"}, "--schema").fault("{}")


@pytest.mark.parametrize("text", ["a, b\r\n\r\né\n", '["a, b", "é"]'])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_choices_from_a_file(text, encoding, tmp_path):
    (tmp_path / "choices").write_bytes(text.encode(encoding))
    assert read_choices(tmp_path / "choices") == ["a, b", "é"]
