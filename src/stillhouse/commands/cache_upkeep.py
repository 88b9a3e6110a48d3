"""`cache --list` and `cache --clear`. They need no torch."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any

from stillhouse.caching.cache import home
from stillhouse.caching.inventory import Unit, locked, units
from stillhouse.config.loading import load_recipe
from stillhouse.config.schema import Cache
from stillhouse.errors import InputError


def settings_of(words: list[str]) -> Cache:
    """From a recipe file, or from `cache.dir=...` alone."""
    has_file = bool(words) and ("=" not in words[0] or Path(words[0]).is_file())
    return load_recipe(words[0] if has_file else None, ["model.name=unused", *words[has_file:]]).cache


def listing(settings: Cache) -> dict[str, Any]:
    """The most recently used first. A shelf's shards are one item."""
    groups: dict[tuple[str, str, Path], list[Unit]] = defaultdict(list)
    for unit in reversed(units(folder := home(settings))):
        is_shard_or_note = unit.path.is_file()
        groups[unit.kind, unit.name, unit.path.parent if is_shard_or_note else unit.path].append(unit)
    items = []
    for (kind, name, path), members in groups.items():
        item = {"kind": kind, "name": name, "path": str(path), "bytes": sum(unit.size for unit in members)}
        last_used = datetime.fromtimestamp(members[0].used_at).astimezone().isoformat(timespec="minutes")
        items.append(item | {"last_used": last_used, "in_use": any(unit.in_use for unit in members)})
    total = sum(unit.size for members in groups.values() for unit in members)
    return {"folder": str(folder), "bytes": total, "max_gb": settings.max_gb, "items": items}


def clear(settings: Cache) -> int:
    """Removes all that no running job uses, and returns the bytes freed."""
    if not units(folder := home(settings)):
        return 0
    try:
        with locked(folder):
            idle = [unit for unit in units(folder) if not unit.in_use]
            for unit in idle:
                unit.remove()
    except OSError as error:
        raise InputError(f"cache.dir: cannot clear {folder}: {error}. Fix the permissions.") from None
    return sum(unit.size for unit in idle)
