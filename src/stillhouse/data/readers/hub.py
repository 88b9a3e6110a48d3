"""A data set on the Hugging Face hub, through the optional `datasets` package and its cache."""

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.data.readers import columnar
from stillhouse.data.records import Problem, Record
from stillhouse.decoding import digest
from stillhouse.errors import InputError, first_line

SPEC = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^@:]+))?(@(?P<split>[^@/]+))?", re.ASCII)


class HubSource:
    """Nothing is downloaded until the fingerprint or the rows are asked for."""

    def __init__(self, spec: re.Match[str], key: str, split: str) -> None:
        self.name, self.key = spec[0], key
        self.repository, self.config, self.split = spec["repository"], spec["config"], spec["split"] or split
        if importlib.util.find_spec("datasets") is None:
            raise InputError(
                f"{key}: there is no such file or folder as {self.name}, and to read it from the hub you need "
                "`pip install 'stillhouse[datasets]'`."
            )

    def fingerprint(self) -> str:
        # A slice such as train[:100] shares its files with the whole split.
        parts = [self.split, *(digest(Path(file["filename"])) for file in self._dataset.cache_files)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def records(self) -> Iterator[Record | Problem]:
        # As Arrow, images and audio stay the bytes that were stored, just as in a Parquet file.
        return columnar.read_batches(self.name, self._dataset.with_format("arrow").iter(columnar.BATCH_ROWS))

    @property
    def schema(self) -> Any:
        return self._dataset.features.arrow_schema

    @cached_property
    def _dataset(self) -> Any:
        import datasets

        try:
            return datasets.load_dataset(self.repository, self.config, split=self.split)
        except Exception as error:  # `datasets` and the HTTP clients under it share no narrower base class.
            raise InputError(
                f"{self.key}: {self.name} is no local path, and loading it from the hub failed: {first_line(error)}\n"
                "Check the name (owner/name:config@split) and the connection. For a gated or private data set, "
                "accept its terms on the hub and run `hf auth login`."
            ) from error
