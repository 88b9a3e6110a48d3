"""What a model's own files may not make us load, and what errors may not repeat."""

import json
import shutil

import pytest
import torch

import stillhouse
from stillhouse import InputError
from stillhouse.config.schema import Model
from stillhouse.models.loading import find_model
from tests import tiny


def copy_with(student, tmp_path, settings):
    folder = shutil.copytree(student, tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize("settings", [{}, {"transformers_weights": "adapter_model.bin"}], ids=["index", "config"])
def test_a_pickle_that_the_models_files_point_to_is_refused(student, tmp_path, settings):
    folder, weights = copy_with(student, tmp_path, settings), tiny.causal_lm().state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "adapter_model.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="Only safetensors"):
        stillhouse.predict(folder, "a", max_new_tokens=1)


def test_a_kernel_that_config_json_names_is_not_fetched(student, tmp_path):
    folder = copy_with(student, tmp_path, {"attn_implementation": "made-up/kernel"})
    assert find_model(Model(name=str(folder)), "model").config._attn_implementation is None


def test_errors_hide_credentials():
    with pytest.raises(InputError, match=r"^'\[hidden\]' is not an override"):
        stillhouse.train(None, ["hf_" + "aB3" * 11])
