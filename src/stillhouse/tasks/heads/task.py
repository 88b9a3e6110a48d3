"""Makes the heads known."""

from stillhouse.tasks.heads.classify import Classify
from stillhouse.tasks.heads.embed import Embed
from stillhouse.tasks.heads.pairs import Pairs
from stillhouse.tasks.heads.regress import Regress
from stillhouse.tasks.heads.tag import Tag

__all__ = ["Classify", "Embed", "Pairs", "Regress", "Tag"]
