import logging

import pytest

from stillhouse.tasks import Task


@pytest.fixture(autouse=True)
def _fresh_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.INFO, "stillhouse")


@pytest.fixture
def loads(monkeypatch):
    """Which models were loaded: "model" or "teacher"."""
    keys, load = [], Task.load
    monkeypatch.setattr(Task, "load", lambda self, source, dtype: keys.append(source.key) or load(self, source, dtype))
    return keys


@pytest.fixture
def calls(monkeypatch):
    """`calls(owner, name)` is a list that gets the arguments of each later call of that method."""

    def watch(owner, name):
        seen, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: seen.append(given) or method(*given, **named))
        return seen

    return watch
