"""The speed benchmark's contenders do the same work: on shrunk random models they have the same losses."""

from importlib import import_module

import pytest

from benchmarks.speed import ours, workloads


@pytest.mark.parametrize("suite", ["whisper", "vision", "distil", "finetune"])
def test_the_peer_has_our_losses(suite, tmp_path):
    plain = suite in ("whisper", "vision")
    if not plain:
        pytest.importorskip("trl")
    settings = {"folder": str(tmp_path), "suite": suite, "steps": 2, "data": None, "shrunk": 32}
    settings |= workloads.prepare(settings) | {"epochs": 2 if plain else 1}
    own = ours.train(settings)
    peer = getattr(import_module(f"benchmarks.speed.{'plain' if plain else 'trl_peers'}"), suite)(settings)
    # TRL also trains on the line break after each reply.
    assert own["losses"] == pytest.approx(peer["losses"], rel=1e-4 if plain else 1e-2)
    assert len(own["losses"]) == len(own["flops"]["cached"]) == 2
