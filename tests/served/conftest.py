import pytest

from stillhouse.served import client


@pytest.fixture(autouse=True)
def _short_waits_and_no_real_key(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
