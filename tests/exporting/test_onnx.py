import json

import numpy as np
import pytest
from transformers import AutoTokenizer

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.exporting import onnx
from tests import tiny
from tests.tasks.heads import tiny_heads
from tests.tasks.heads.test_training import fields

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")


def trained(folder, rows, model=None, **keys):
    recipe = {"model.name": model or tiny_heads.save_encoder(folder / "bert"), "data.validation_share": 0.2}
    recipe |= {"data.train": tiny.write_rows(folder / "rows.jsonl", rows), "train.max_steps": 4, "engine.device": "cpu"}
    return tiny.run(recipe, folder / "run", **keys)


def test_a_classifier_runs_in_onnxruntime_alone_and_in_int8(tmp_path):
    result = trained(tmp_path, tiny_heads.classes(60))
    plain = stillhouse.export(result.output, format="onnx", output=tmp_path / "fp32")
    held_out = result.after["held_out"]
    assert (plain["score"], plain["samples"]) == (held_out["accuracy"], held_out["examples"])

    inputs = AutoTokenizer.from_pretrained(tmp_path / "fp32")(
        ["a cat", "we saw " * 9], padding=True, return_tensors="np"
    )
    odds = np.exp(onnxruntime.InferenceSession(tmp_path / "fp32" / "model.onnx").run(["logits"], dict(inputs))[0][0])
    names = json.loads((tmp_path / "fp32" / "config.json").read_text())["id2label"].values()
    wanted = fields(result.output, "a cat")[0]["probabilities"]
    assert dict(zip(names, odds / odds.sum(), strict=True)) == pytest.approx(wanted, rel=2e-3)

    small = stillhouse.export(result.output, format="onnx", quantize="int8", output=tmp_path / "int8")["quantized"]
    assert small["megabytes"] == (tmp_path / "int8" / "model.onnx").stat().st_size / 1e6 < plain["megabytes"]
    assert small["score"] == pytest.approx(plain["score"], abs=0.2)


@pytest.mark.parametrize("rows", [tiny_heads.tags, tiny_heads.numbers, tiny_heads.queries])
def test_the_other_heads_keep_their_score(tmp_path, student, rows):
    causal = {"model": student, "lora__rank": 2} if rows is tiny_heads.numbers else {}
    result = trained(tmp_path, rows(30), **causal)
    found = stillhouse.export(result.output, format="onnx", output=tmp_path / "onnx", data=tmp_path / "rows.jsonl")
    assert found["score"] == pytest.approx(stillhouse.evaluate(result.output, tmp_path / "rows.jsonl")[found["metric"]])


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch, student):
    result = trained(tmp_path, tiny_heads.classes(30))
    monkeypatch.setattr(onnx._Graph, "forward", lambda self, ids, *_: self.run({"input_ids": ids}))  # no padding mask
    with pytest.raises(StillhouseError, match="not the trained model"):
        stillhouse.export(result.output, format="onnx", output=tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()
    with pytest.raises(InputError, match="onnx is not for a text model"):
        stillhouse.export(student, format="onnx", output=tmp_path / "onnx")
