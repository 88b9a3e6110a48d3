"""Taggers' decoding, against a search of all sequences that seqeval's strict schemes accept."""

import itertools

import numpy as np
import pytest
from seqeval import scheme as strict

from stillhouse.commands.use import predictions
from stillhouse.config.loading import load_recipe
from stillhouse.tasks.heads.viterbi import TagScheme
from stillhouse.tasks.text.predicting import Decoding
from tests.tasks.heads import tiny_heads


def classes(letters):
    return ["O", *(f"{letter}-{kind}" for letter in letters for kind in "xy")]


def is_whole(tags, scheme):
    entities = strict.Tokens(list(tags), scheme).entities
    return sum(one.end - one.start for one in entities) == sum(tag != "O" for tag in tags)


@pytest.mark.parametrize(("letters", "scheme"), [("BI", strict.IOB2), ("BIES", strict.IOBES), ("BILU", strict.BILOU)])
def test_it_finds_the_likeliest_of_the_sequences_that_spell_whole_entities(letters, scheme):
    names, random = classes(letters), np.random.default_rng(0)
    paths = [(*path, 0) for path in itertools.product(range(len(names)), repeat=3)]
    paths = np.array([path for path in paths if is_whole([names[number] for number in path], scheme)])
    for _ in range(30):
        log_probs = random.normal(size=(4, len(names)))
        log_probs[-1, 1:] = -100  # a text may end inside an entity, as a part of a long one does
        assert TagScheme(names).decode(log_probs, True) == paths[log_probs[range(4), paths].sum(1).argmax()].tolist()


def test_only_a_later_part_of_a_text_may_begin_inside_an_entity():
    log_probs = np.log([[0.1, 0.2, 0.1, 0.5, 0.1]])
    assert [TagScheme(classes("BI")).decode(log_probs, begins) for begins in (True, False)] == [[1], [3]]


@pytest.mark.parametrize(("old", "new", "is_on"), [("", "", True), ("B-", "I-", False), ("B-", "", False)])
def test_it_is_the_default_where_the_rows_begin_each_entity(run, old, new, is_on):
    rows = [row | {"tags": [tag.replace(old, new) for tag in row["tags"]]} for row in tiny_heads.tags(16)]
    output = run(rows, train__max_steps=1).output
    assert load_recipe(output / "recipe.yaml").head.viterbi is is_on


def test_a_saved_tagger_decodes_as_it_was_validated(run):
    rows = [{"tokens": ["we", "saw", "the", "cat"], "tags": ["O", "B-a", "I-a", "B-b"]}] * 2
    rows += [{"tokens": ["red", "cat"], "tags": ["B-b", "I-b"]}] * 2
    model, text = run(rows, train__max_steps=1, optim__lr=0, head__init="random").output, "we saw a cat near Oslo " * 3

    def tags(*keys):
        [(_, answer)] = predictions(model, [text], keys, 1, Decoding())
        return answer.fields["tags"]

    assert is_whole(tags(), strict.IOB2)
    assert not is_whole(tags("head.viterbi=false"), strict.IOB2)
