import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http
from safetensors.torch import load_file
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from stillhouse.commands.convert import convert
from tests import tiny
from tests.models.test_hub import http

PLAIN = {"text.generate": False}


def pickled(source, target, shards=1):
    shutil.copytree(source, target)
    (file,) = target.glob("*.safetensors")
    tensors, name = load_file(file), "adapter_model" if "adapter" in file.name else "pytorch_model"
    file.unlink()
    if name == "pytorch_model":  # as torch stores tied weights
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    files = {key: f"{name}-{n % shards}.bin" if shards > 1 else f"{name}.bin" for n, key in enumerate(tensors)}
    for one in set(files.values()):
        torch.save({key: tensors[key] for key in tensors if files[key] == one}, target / one)
    if shards > 1:
        (target / f"{name}.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return target


@pytest.mark.parametrize("form", ["one file", "shards", "adapter"])
def test_bin_weights_are_converted_as_the_error_says(recipe, student, validation, tmp_path, form):
    source = tiny.run(recipe, tmp_path / "run", lora__rank=2).model if form == "adapter" else student
    old = pickled(source, tmp_path / "old", shards=1 + (form == "shards"))
    with pytest.raises(InputError, match="stillhouse convert MODEL --output DIR"):
        stillhouse.evaluate(old, validation)
    CliRunner().invoke(app, ["convert", str(old), "--output", str(tmp_path / "new")], catch_exceptions=False)
    assert stillhouse.evaluate(tmp_path / "new", validation, PLAIN) == stillhouse.evaluate(source, validation, PLAIN)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_with_code_is_refused_and_not_run(student, tmp_path):
    old = pickled(student, tmp_path / "old")
    torch.save({"weight": Toucher(tmp_path / "touched")}, old / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        convert(old, tmp_path / "new")
    assert not (tmp_path / "touched").exists() and not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="nothing to convert"):
        convert(student, tmp_path / "new")


@pytest.fixture
def hub(monkeypatch):
    """The hub's own client, with a mock in place of its transport. `refused` is the ending of a path."""
    seen = {"refused": "none"}

    def serve(request):
        path, body = request.url.path, request.read()
        if path.endswith(seen["refused"]):
            return http.Response(403)
        if path.endswith("/repos/create"):
            seen["created"] = json.loads(body)
            return http.Response(200, json={"url": f"{constants.ENDPOINT}/me/small"})
        if "/preupload/" in path:
            files = [one | {"uploadMode": "regular", "shouldIgnore": False} for one in json.loads(body)["files"]]
            return http.Response(200, json={"files": files})
        if "/commit/" in path:
            seen["files"] = {json.loads(line)["value"].get("path") for line in body.splitlines()} - {None}
            return http.Response(200, json={"commitUrl": f"{constants.ENDPOINT}/me/small/commit/a", "commitOid": "a"})
        return http.Response(200, json={"name": "me"})

    monkeypatch.setenv("HF_TOKEN", "hf_mock")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    set_client_factory(lambda: http.Client(transport=http.MockTransport(serve)))
    yield seen
    set_client_factory(_http.default_client_factory)


def test_an_export_is_uploaded_whole_to_a_private_repository(hub, student, tmp_path):
    found = stillhouse.export(student, format="merged", output=tmp_path / "out", upload="me/small")
    assert found["uploaded"].endswith("/me/small") and hub["files"] == {
        one.name for one in (tmp_path / "out").iterdir()
    }
    assert hub["created"].get("private") or hub["created"]["visibility"] == "private"


@pytest.mark.parametrize(
    ("name", "refused", "remedy", "is_kept"),
    [
        ("a/b/c", "none", "owner/name", False),
        ("me/small", "whoami-v2", "hf auth login", False),
        ("me/small", "create", "hf upload me/small", True),
    ],
)
def test_a_failed_upload_loses_no_export(hub, student, tmp_path, name, refused, remedy, is_kept):
    hub["refused"] = refused
    with pytest.raises(InputError, match=remedy):
        stillhouse.export(student, format="merged", output=tmp_path / "out", upload=name)
    assert (tmp_path / "out/model.safetensors").exists() == is_kept


def test_a_converted_model_keeps_its_modules_and_its_tokenizers_files(student, tmp_path):
    old = pickled(student, tmp_path / "old")
    for name in ("bpe.codes", "source.spm", "LICENSES/MIT.txt", "2_Dense/config.json", "tf_model.h5", ".git/HEAD"):
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text(name)
    torch.save({"linear.weight": torch.eye(2)}, old / "2_Dense/pytorch_model.bin")
    new = convert(old, tmp_path / "new")
    assert all((new / name).read_text() == name for name in ("bpe.codes", "source.spm", "LICENSES/MIT.txt"))
    assert load_file(new / "2_Dense/model.safetensors")["linear.weight"].equal(torch.eye(2))
    assert not [*new.rglob("*.bin"), *new.glob("*.h5"), *new.glob(".git")]
