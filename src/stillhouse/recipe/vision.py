"""The `vision` keys, for vision-language models."""

from stillhouse.recipe.section import Section


class Vision(Section):
    pass
