"""What the sections of a recipe share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def as_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Names = Annotated[list[str], BeforeValidator(as_list)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]


class Section(BaseModel):
    """Frozen: whoever holds a recipe can rely on it. `updated` gives a copy."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values at these dotted keys. They are the program's own, and are not validated."""
        section = self
        for key, value in changes.items():
            section = _with(section, key.split("."), value)
        return section


def _with(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(node, list):
        return [_with(item, rest, value) if str(number) == name else item for number, item in enumerate(node)]
    if isinstance(node, dict):
        return node | {name: _with(node.get(name), rest, value)}
    return node.model_copy(update={name: _with(getattr(node, name), rest, value)})
