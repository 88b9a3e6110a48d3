"""A program written against a release keeps working: no line of interface.txt may change or go."""

from tests.compatibility.interface import listed, offered


def test_nothing_that_was_promised_has_changed_or_gone():
    assert sorted(set(listed()) - set(offered())) == []


def test_all_that_is_offered_is_listed():
    """Run `python -m tests.compatibility.interface`. A new argument, flag or key needs a default."""
    assert sorted(set(offered()) - set(listed())) == []
