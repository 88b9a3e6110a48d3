import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import stillhouse
from stillhouse import StillhouseError
from stillhouse.engines import Engine
from stillhouse.run import metrics
from tests import tiny


def too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)  # more than can be addressed, so nothing is taken


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("train", "train.micro_batch_tokens.*lora.rank"),
        ("cache", "train.micro_batch_tokens"),
        ("evaluate", "model.quantize"),
        ("predict", "--max-new-tokens"),
        ("label", "train.batch_size.*saved"),
        ("shrink", "--examples"),
        ("export", "fp32"),
    ],
)
def test_a_model_that_does_not_fit_gets_its_commands_own_remedy(recipe, student, tmp_path, monkeypatch, name, remedy):
    data, output = recipe["data.train"], tmp_path / "out.jsonl"
    commands = {
        "train": lambda: tiny.run(recipe, output),
        "cache": lambda: stillhouse.cache(recipe | {"teacher.name": student, "output": str(output)}),
        "evaluate": lambda: stillhouse.evaluate(student, data),
        "predict": lambda: stillhouse.predict(student, "a"),
        "label": lambda: stillhouse.label(student, data, output=output),
        "shrink": lambda: stillhouse.shrink(student, layers=1, output=output),
        "export": lambda: stillhouse.export(student, format="merged", output=output),
    }
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", too_much)
    with pytest.raises(StillhouseError, match=f"(?s)^Out of memory.*{remedy}"):
        commands[name]()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("unable to mmap 9 bytes from file <model.safetensors>: Cannot allocate memory (12)"),
    ],
)
def test_running_out_in_an_update_leaves_the_checkpoint(recipe, tmp_path, monkeypatch, error):
    update = Engine.update

    def failing(self, lr):
        if (tmp_path / "run" / "checkpoints" / "step-1").exists():
            raise error
        return update(self, lr)

    with monkeypatch.context() as patch, pytest.raises(StillhouseError, match=r"(?s)^Out of memory.*Lower"):
        patch.setattr(Engine, "update", failing)
        tiny.run(recipe, tmp_path / "run", train__save_every=1)
    first = tiny.metrics(tmp_path / "run")[0]
    assert tiny.run(recipe, tmp_path / "run", train__micro_batch_tokens=64).steps == 3
    assert tiny.metrics(tmp_path / "run")[0] == first  # with its time, so it was not made again


@pytest.mark.parametrize(("limit", "warns"), [("1000", True), ("max\n", False)])
def test_a_cpu_run_is_warned_before_the_system_kills_it(recipe, tmp_path, monkeypatch, caplog, limit, warns):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(metrics, "CONTAINER_LIMIT", tmp_path / "memory.max")
    tiny.run(recipe, tmp_path / "run", train__max_steps=1)
    assert bool(re.search(r"may kill the run.*lora\.rank", caplog.text)) == warns
