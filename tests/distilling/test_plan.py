import shutil

from stillhouse.config.loading import load_recipe
from stillhouse.distilling.plan import parameters_of
from stillhouse.training.build import resolve_run
from tests import tiny


def test_a_model_is_counted_before_its_weights_are_downloaded(student, tmp_path):
    folder = shutil.copytree(student, tmp_path / "model")
    task = resolve_run(load_recipe({"model.name": str(folder)})).task
    stored = parameters_of(task)
    (folder / "model.safetensors").unlink()
    assert parameters_of(task) == stored == tiny.causal_lm().num_parameters()
