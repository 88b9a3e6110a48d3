"""Replies with a structure: JSON, its schema and its fields, a choice among classes, and a final number."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from jsonschema import exceptions, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from stillhouse.data.words import words
from stillhouse.decoding import open_text
from stillhouse.errors import InputError, first_line

INVALID: Any = object()  # in place of the value of a text that is not JSON
NUMBER = r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+"
MARKED_NUMBER = re.compile(rf"(?:####|\\boxed\{{)\s*\\?\$?({NUMBER})")
FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)


def parse_json(text: str) -> Any:
    """Its value, or INVALID. NaN and Infinity are Python's, and not JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return INVALID


def unfenced(text: str) -> str:
    found = FENCE.fullmatch(text)
    return found[1] if found else text


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Each value that holds no others, by its path. They compare as in JSON, where 1 is 1.0 and is not true."""
    if value is INVALID:
        return {}
    if not (value and isinstance(value, dict | list)):
        return {path: (isinstance(value, bool), value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


def final_number(text: str) -> Decimal | None:
    """The number after `####` or in `\\boxed{}`, else the last one."""
    found = MARKED_NUMBER.findall(text) or re.findall(NUMBER, text)
    return Decimal(found[-1].replace(",", "")) if found else None


def is_number(text: str) -> bool:
    return re.fullmatch(NUMBER, text.strip().removeprefix("$")) is not None


def matching_choice(text: str, choices: Sequence[str]) -> str | None:
    """The one choice that the text spells, if need be without its case and punctuation."""
    if text in choices:
        return text
    alike = [choice for choice in choices if words(choice) == words(text) != []]
    return alike[0] if len(alike) == 1 else None


class JsonSchema:
    def __init__(self, given: str | Path | Mapping[str, Any], key: str) -> None:
        """From a file or a mapping. `key` is the flag or recipe key that gave it."""
        self.key = key
        self.content = dict(given) if isinstance(given, Mapping) else self._read(Path(given).expanduser())
        kind = validators.validator_for(self.content, validators.Draft202012Validator)
        try:
            kind.check_schema(self.content)
        except exceptions.SchemaError as error:
            raise InputError(f"{key}: this is no JSON Schema: at {error.json_path}, {error.message}. Fix it.") from None
        if not self.content.keys() & kind.VALIDATORS.keys():
            raise InputError(f'{key}: this schema allows anything. Give a JSON Schema, such as {{"type": "object"}}.')
        self._validator = kind(self.content, registry=Registry())  # an empty registry downloads no `$ref`

    def fault(self, text: str) -> str | None:
        """Why the text does not fit."""
        if (value := parse_json(text)) is INVALID:
            return "it is not valid JSON"
        try:
            error = exceptions.best_match(self._validator.iter_errors(value))
        except Unresolvable as missing:
            raise InputError(f"{self.key}: its $ref {missing.ref} is not in the file. Copy it into $defs.") from None
        return f"at {error.json_path}, {error.message}" if error else None

    def _read(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            raise InputError(f"{self.key}: there is no file {path}. Name a file that holds a JSON Schema.")
        with open_text(path) as file:
            try:
                content = json.load(file)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.key}: {path} is not JSON: {first_line(error)}. Fix it.") from None
        if not isinstance(content, dict):
            raise InputError(f"{self.key}: {path} is no JSON Schema, which is an object. Fix it.")
        return content
