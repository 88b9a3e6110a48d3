"""The `speech` keys, for speech models."""

from stillhouse.recipe.section import Section


class Speech(Section):
    pass
