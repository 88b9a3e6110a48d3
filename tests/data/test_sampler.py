import logging
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillhouse import InputError
from stillhouse.config.schema import Data, Train
from stillhouse.data.example import Example
from stillhouse.data.sampler import Sampler
from stillhouse.data.store import Examples, Store
from stillhouse.training.loader import BatchLoader
from tests import tiny
from tests.data.stores import write_store

LEVELS = ["easy", "medium", "hard"]
STAGES = [{"until_epoch": end, "difficulties": LEVELS[:count]} for count, end in enumerate((1, 3, 5), 1)]
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
sizes, batches, seeds = st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**32)


@pytest.fixture(scope="module")
def sampler_for(tmp_path_factory):
    def make(labels, data=None, **train):
        """`labels` gives each example's task and difficulty."""
        tokens, folder = np.arange(2, dtype=np.int32), tmp_path_factory.mktemp("plan") / "store"
        write_store(folder, [Example(tokens, tokens > 0, "f", 1, 0, {}, 0, *label) for label in labels], {})
        return Sampler(Examples.of([Store(folder)]), Data(**data or {}), Train(**train))

    return make


def epochs_of(sampler):
    epochs = {}
    for position in range(sampler.steps):
        epochs.setdefault(int(sampler.epochs_at(position)), []).extend(sampler[position].tolist())
    return list(epochs.values())


@seeded
@given(count=sizes, batch=batches, seed=seeds)
def test_an_epoch_draws_each_row_once(sampler_for, count, batch, seed):
    sampler = sampler_for([("", "")] * count, batch_size=batch, seed=seed, epochs=3)
    assert sampler.steps == 3 * math.ceil(count / batch)
    assert [sorted(epoch) for epoch in epochs_of(sampler)] == [list(range(count))] * 3
    last = count % batch or batch
    assert [len(sampler[n]) for n in range(sampler.steps)] == ([batch] * (sampler.steps // 3 - 1) + [last]) * 3


def test_the_order_differs_by_epoch_and_seed_but_not_by_batch_size(sampler_for):
    first, second = epochs_of(sampler_for([("", "")] * 30, epochs=2))
    assert len({tuple(first), tuple(second), tuple(epochs_of(sampler_for([("", "")] * 30, seed=1))[0])}) == 3
    assert epochs_of(sampler_for([("", "")] * 30, epochs=2, batch_size=7)) == [first, second]


@pytest.mark.parametrize(
    ("train", "steps"), [({"epochs": 0.3}, 3), ({"epochs": 1.25}, 13), ({"epochs": 1e-9}, 1), ({"max_steps": 25}, 25)]
)
def test_the_length_of_a_run(sampler_for, train, steps):
    assert sampler_for([("", "")] * 20, batch_size=2, **train).steps == steps


@seeded
@given(counts=st.tuples(st.integers(20, 60), sizes, sizes), shares=st.tuples(*[st.floats(0.05, 0.4)] * 2), seed=seeds)
def test_shares_hold_in_each_epoch_and_each_update(sampler_for, counts, shares, seed):
    names = [name for name, count in zip(("", "a", "mix"), counts, strict=True) for _ in range(count)]
    data = {"tasks": {"a": {"share": shares[0]}}, "mix": "general", "mix_share": shares[1]}
    sampler = sampler_for([(name, "") for name in names], data, batch_size=16, seed=seed, epochs=4)
    epochs = epochs_of(sampler)
    for epoch in epochs:
        assert sorted(number for number in epoch if not names[number]) == list(range(counts[0]))
        drawn = Counter(names[number] for number in epoch)
        assert [drawn["a"], drawn["mix"]] == pytest.approx([share * len(epoch) for share in shares], abs=1)
    for position in range(sampler.steps):
        drawn = Counter(names[number] for number in sampler[position])
        assert [drawn["a"], drawn["mix"]] == pytest.approx([share * drawn.total() for share in shares], abs=2)
    for task, count in zip(("a", "mix"), counts[1:], strict=True):  # no row comes again before all have come
        own = [number for epoch in epochs for number in epoch if names[number] == task]
        laps = [own[start : start + count] for start in range(0, len(own), count)]
        assert all(len(set(lap)) == len(lap) for lap in laps)


@pytest.mark.parametrize("shares", [(0.75, 0.25), (0.3, 0.1), (0.9, 0.3)])
def test_where_every_task_has_a_share_only_their_ratio_counts(sampler_for, shares):
    data = {"tasks": {name: {"share": share} for name, share in zip("ab", shares, strict=True)}}
    (epoch,) = epochs_of(sampler_for([("a", "")] * 4 + [("b", "")] * 36, data))
    assert Counter(number < 4 for number in epoch) == {True: 30, False: 10}


@seeded
@given(levels=st.lists(st.sampled_from([*LEVELS, "extreme", ""]), max_size=30), batch=batches, seed=seeds)
def test_a_curriculum_draws_exactly_each_stages_rows(sampler_for, levels, batch, seed):
    levels = ["easy", *levels]
    sampler = sampler_for(
        [("", level) for level in levels], {"curriculum": STAGES}, batch_size=batch, seed=seed, epochs=7
    )
    allowed = [LEVELS[:1], *[LEVELS[:2]] * 2, *[LEVELS] * 2, *[[*LEVELS, "extreme"]] * 2]
    expected = [[number for number, level in enumerate(levels) if level in ["", *stage]] for stage in allowed]
    assert [sorted(epoch) for epoch in epochs_of(sampler)] == expected


def test_a_task_with_no_rows_in_a_stage_waits_for_the_next(sampler_for):
    labels = [("", "easy")] * 6 + [("late", "medium")] * 2
    first, second = epochs_of(sampler_for(labels, {"curriculum": STAGES, "tasks": {"late": {"share": 0.5}}}, epochs=2))
    assert sorted(first) == list(range(6))
    assert sorted(second) == [*range(6), 6, 6, 6, 7, 7, 7]


@seeded
@given(positions=st.lists(st.integers(0, 80), min_size=1, max_size=8), batch=batches, seed=seeds)
def test_a_position_gives_the_same_rows_whatever_was_asked_before(sampler_for, positions, batch, seed):
    labels = [(task, level) for task in ("", "", "a") for level in LEVELS * 2]
    data = {"curriculum": STAGES, "tasks": {"a": {"share": 0.6}}}
    unbroken = sampler_for(labels, data, batch_size=batch, seed=seed, max_steps=81)
    expected = [unbroken[position].tolist() for position in range(81)]
    resumed = sampler_for(labels, data, batch_size=batch, seed=seed, max_steps=1)
    assert [resumed[position].tolist() for position in positions] == [expected[position] for position in positions]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"tasks": {"b": {}}}, "data.tasks.b has no training rows"),
        ({"tasks": {"a": {"share": 1}}}, "leave nothing for the other rows"),
        ({"curriculum": [{"until_epoch": 1, "difficulties": ["esay"]}]}, "no row has the difficulty esay.*easy, hard"),
    ],
)
def test_plans_that_cannot_be_met_are_refused(sampler_for, data, cause):
    with pytest.raises(InputError, match=cause):
        sampler_for([("a", "easy"), ("", "hard")], data)


@pytest.mark.parametrize(("epochs", "warned"), [(3, True), (4, False), (6, False)])
def test_a_run_that_ends_before_some_rows_are_drawn_says_so(sampler_for, caplog, epochs, warned):
    with caplog.at_level(logging.WARNING):
        sampler_for([("", level) for level in LEVELS], {"curriculum": STAGES}, epochs=epochs)
    assert ("draws the rows that are hard" in caplog.text) == warned


def test_a_run_draws_by_its_curriculum_and_shares_across_a_resume(recipe, tmp_path, monkeypatch):
    """Judged by the rows that reach the model. Difficulties may be numbers, 0 among them."""
    rows = [
        row | {"task": "rare" if n < 3 else "common", "difficulty": n % 3} for n, row in enumerate(tiny.sums(3 + 18))
    ]
    stages = [{"until_epoch": 1, "difficulties": [0]}, {"until_epoch": 3, "difficulties": [0, 1]}]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "data.curriculum": stages}
    recipe |= {"data.tasks": {"rare": {"share": 0.5}, "common": {}}, "train.epochs": 4, "train.save_every": 5}
    drawn, batches_of, crashes = [], BatchLoader.micro_batches, []

    def spy(loader, examples, epoch):
        if len(drawn) in crashes:
            crashes.clear()
            raise ZeroDivisionError
        drawn.append((epoch, [example.line - 1 for example in examples]))
        return batches_of(loader, examples, epoch)

    monkeypatch.setattr(BatchLoader, "micro_batches", spy)
    tiny.run(recipe, tmp_path / "whole")
    whole = drawn.copy()
    for epoch, levels in enumerate([{0}, {0, 1}, {0, 1}, {0, 1, 2}]):
        lines = [line for when, update in whole if when == epoch for line in update]
        assert sorted(line for line in lines if line >= 3) == [n for n in range(3, 21) if n % 3 in levels]
        assert {line for line in lines if line < 3} == levels
    assert all(sum(line < 3 for line in update) == 2 for _, update in whole)

    drawn.clear()
    crashes.append(7)  # in the second epoch, two steps after a checkpoint
    with pytest.raises(ZeroDivisionError):
        tiny.run(recipe, tmp_path / "broken")
    tiny.run(recipe, tmp_path / "broken")
    assert drawn == whole[:7] + whole[5:]
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_difficulty_that_no_row_has_is_pointed_out(sampler_for, caplog):
    with caplog.at_level(logging.WARNING):
        sampler_for([("", "easy"), ("", "hard")], {"curriculum": STAGES}, epochs=6)
    assert "no row is medium" in caplog.text
