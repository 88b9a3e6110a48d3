"""The recipe keys of the report and of experiment trackers."""

from stillhouse.recipe.section import Section


class Track(Section):
    pass
