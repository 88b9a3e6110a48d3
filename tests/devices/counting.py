"""Runs inside the simulated device. It prints, as JSON, what each of some training runs made it count."""

import json
import sys
from concurrent.futures import Future

import torch

import stillhouse
from stillhouse.caching.store import Store
from stillhouse.training import loop
from tests import tiny


def counted(recipe):
    """The most waits in an update, the peak of memory, and the losses and gradient norms."""
    counts, update, waits, writes = sys.modules["ghost"].counts, loop.update, [], []

    def counting(*arguments):
        before = counts.item + counts.cpu + counts.nonzero
        metrics = update(*arguments)
        waits.append(counts.item + counts.cpu + counts.nonzero - before)
        while writes:  # the counts do not tell threads apart, so the cache's own thread works between updates
            writes.pop(0)()
        return metrics

    def later(store, write):
        if not loop.update.began:
            return write_later(store, write)
        writes.append(write)
        (done := Future()).set_result(None)
        return done

    def first(trainer, *arguments):
        for write in trainer.cache.store._writes:
            write.result()
        first.began = True
        return counting(trainer, *arguments)

    first.began, write_later, counts.peak = False, Store.write_later, counts.held
    loop.update, Store.write_later = first, later
    try:
        output = stillhouse.train(recipe | {"track.samples": 0}).output
    finally:
        loop.update, Store.write_later = update, write_later
    return {"waits": waits, "peak": counts.peak, "curve": tiny.curve(output)}


if __name__ == "__main__":
    assert torch.cuda.is_available() or torch.backends.mps.is_available()
    print(json.dumps([counted(recipe) for recipe in json.loads(sys.argv[1])]))
