"""The names that `datasets` keeps, beside a table, for a column of class numbers (its `ClassLabel`)."""

import json

from stillhouse.data.readers import columnar
from stillhouse.data.readers.hub import HubSource
from stillhouse.data.sources import FileSource, Source


def class_names(source: Source) -> dict[str, list[str]]:
    """By column. Of several files, the first speaks for all."""
    schema = source.schema if isinstance(source, HubSource) else None
    if isinstance(source, FileSource):
        schema = columnar.schema_of(next(iter(source.files)))
    stored = (schema.metadata or {}).get(b"huggingface") if schema is not None else None
    features = json.loads(stored).get("info", {}).get("features", {}) if stored else {}
    # A list of tags has the feature of its items inside it.
    items = {name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()}
    return {name.strip().lower(): one["names"] for name, one in items.items() if one.get("_type") == "ClassLabel"}
