"""The `masked` keys, for masked language models."""

from stillhouse.recipe.section import Section


class Masked(Section):
    pass
