"""Makes the four heads known."""

from stillhouse.tasks.heads.classify import Classify
from stillhouse.tasks.heads.embed import Embed
from stillhouse.tasks.heads.regress import Regress
from stillhouse.tasks.heads.tag import Tag

__all__ = ["Classify", "Embed", "Regress", "Tag"]
