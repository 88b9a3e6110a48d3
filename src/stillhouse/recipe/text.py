"""The recipe keys of causal language models."""

from stillhouse.recipe.section import Section


class TextSection(Section):
    pass
