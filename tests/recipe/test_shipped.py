"""The recipes and the key reference that ship with the repository."""

from pathlib import Path

import pytest

from docs.make_keys import PAGE, page
from stillhouse.recipe.loading import load_training_recipe


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_valid_and_has_an_output_of_its_own(path):
    assert load_training_recipe(path).output == f"runs/{path.stem}"


def test_the_key_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python docs/make_keys.py"
