"""The files of a model, whether it is a folder or on the hub."""

from pathlib import Path

from transformers.utils import cached_file

from stillhouse.models.hub import revision_of


def model_file(name: str, file: str) -> Path:
    return Path(cached_file(name, file, revision=revision_of(name)))


def optional_file(name: str, file: str) -> Path | None:
    """None if the model has no such file. transformers has no public way to ask that, so it is asked here alone."""
    found = cached_file(name, file, revision=revision_of(name), _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def weight_files(name: str, marker: str = "config.json") -> list[Path]:
    """Those beside `marker`; of a hub model, once they are downloaded. An index may give its shards any name."""
    return sorted(model_file(name, marker).parent.glob("*.safetensors"))
