"""Labelled rows as people have them."""

import pytest

from stillhouse import InputError
from stillhouse.data.readers import conll
from stillhouse.data.records import Problem, UnusableRow
from stillhouse.tasks.heads import cells, words
from stillhouse.tasks.heads.columns import Table
from stillhouse.tasks.heads.sources import class_folders

TEXTS = [f"a sentence with the number {n} in it" for n in range(12)]
NAMES, AMOUNTS = ["cat", "dog", "eel"] * 4, [f"{n / 7:.2f}" for n in range(12)]


def table(medium="text", **columns):
    return Table([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], "f.csv", medium)


@pytest.mark.parametrize(
    ("columns", "head", "inputs", "labels"),
    [
        ({"text": TEXTS, "category": NAMES}, "classify", ("text",), ("category",)),
        ({"utterance": TEXTS, "intent": NAMES, "id": TEXTS}, "classify", ("utterance",), ("intent",)),
        ({"kind": NAMES, "anfrage": TEXTS}, "classify", ("anfrage",), ("kind",)),
        ({"text": TEXTS, "label": [*range(12)]}, "classify", ("text",), ("label",)),
        ({"text": TEXTS, "label": [0, 1, 2] * 4, "label_text": NAMES}, "classify", ("text",), ("label_text",)),
        ({"text": TEXTS, "labels": [["a", "b"]] * 12}, "classify", ("text",), ("labels",)),
        ({"premise": TEXTS, "hypothesis": TEXTS, "label": NAMES}, "classify", ("premise", "hypothesis"), ("label",)),
        ({"utr": TEXTS, "rl": AMOUNTS}, "regress", ("utr",), ("rl",)),
        ({"text": TEXTS, "label": [*AMOUNTS[1:], "n/a"]}, "regress", ("text",), ("label",)),
        ({"text1": TEXTS, "text2": TEXTS, "score": AMOUNTS}, "regress", ("text1", "text2"), ("score",)),
        ({"tokens": [["a"]], "ner_tags": [[0]], "pos_tags": [[3]], "tags": [["O"]]}, "tag", ("tokens",), ("tags",)),
        ({"text": ["Ann"], "label": [[[0, 3, "PER"]]]}, "tag", ("text",), ("label",)),
        ({"family": ["t"], "sequence": ["ACGU"], "structure": ["(..)"]}, "tag", ("sequence",), ("structure",)),
    ],
)
def test_the_columns_and_the_head_follow_from_the_rows(columns, head, inputs, labels):
    rows = table(**columns)
    assert rows.is_labelled() and rows.head(embeds=False) == head
    assert (rows.columns(head).inputs, rows.columns(head).labels) == (inputs, labels)


def test_an_embedding_model_stays_one_on_pairs():
    assert table(sentence1=TEXTS, sentence2=TEXTS, score=AMOUNTS).head(embeds=True) == "embed"
    rows = table(question=TEXTS, passage=TEXTS, title=NAMES)
    assert rows.head(embeds=False) == "embed"
    assert rows.columns("embed").retrieval and rows.columns("embed").unread == ("title",)


@pytest.mark.parametrize(
    ("columns", "setting"),
    [
        ({"text": TEXTS, "intent": NAMES, "category": NAMES}, "data.columns.label=category"),
        ({"review": TEXTS, "comment": TEXTS, "label": NAMES}, "data.columns.text=review"),
        ({"text": TEXTS, "rating": [1, 3, 5] * 4}, "model.head=regress"),
        ({"text": TEXTS, "score": ["1,5", "2,25"] * 6}, "decimal comma"),
        ({"text": TEXTS, "rude": [0, 1] * 6, "spam": ["1", "0"] * 6}, "head.labels=rude,spam"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused_with_the_setting(columns, setting):
    with pytest.raises(InputError, match=setting):
        table(**columns).head(embeds=False)


@pytest.mark.parametrize(
    ("columns", "doubted"),
    [
        ({"text": TEXTS, "url": TEXTS, "score": AMOUNTS, "language": NAMES}, ["score"]),
        ({"text": TEXTS, "source": NAMES}, ["source"]),
        ({"prompt": TEXTS, "completion": NAMES, "label": [True] * 12}, []),
        ({"text": TEXTS, "tags": [["news"]] * 12, "url": TEXTS}, []),
    ],
)
def test_a_language_models_rows_are_left_to_it(columns, doubted):
    assert not table(**columns).is_labelled()
    assert table(**columns).possible_labels() == doubted


def test_a_class_is_the_same_in_every_format():
    assert {cells.class_name(cell) for cell in (7, 7.0, " 7", "7.0")} == {"7"}
    assert {cells.class_name(cell) for cell in (True, "TRUE")} == {"true"}
    assert [cells.class_name(cell) for cell in ("007", "NA", "1.5")] == ["007", "NA", "1.5"]


@pytest.mark.parametrize(
    "spans",
    [
        [[0, 7, "PER"], [16, 20, "LOC"]],
        "[(16, 20, 'LOC'), (0, 7, 'PER')]",
        [{"start": 0, "end": 7, "labels": ["PER"]}, {"start_offset": 16, "end_offset": 20, "label": "LOC"}],
    ],
)
def test_spans_become_tags(spans):
    text = "Ann Lee went to Rome."
    places, tags = words.tagged(text, spans, letters=False)
    assert [text[start:end] for start, end in places] == ["Ann", "Lee", "went", "to", "Rome", "."]
    assert tags == ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ([[0, 7, "A"], [4, 7, "B"]], "overlaps"),
        ([[0, 70, "A"]], "not inside"),
        ([{"start": 1, "end": 4, "label": "A", "text": "Ann"}], "not its text"),
        ("O O O", "2 tokens and 3 tags"),
    ],
)
def test_tags_that_do_not_fit_are_unusable(cell, reason):
    with pytest.raises(UnusableRow, match=reason):
        words.tagged("Ann Lee", cell, letters=False)


def test_words_keep_their_vowel_signs_and_han_characters_stand_alone():
    text = "काम, 北京x"
    assert [text[start:end] for start, end in words.split(text)] == ["काम", ",", "北", "京", "x"]


def test_conll_in_its_dialects(tmp_path):
    (path := tmp_path / "a.conll").write_text(
        "-DOCSTART- -X- O\n\nEU NNP B-ORG\nsays VBZ O\n\n"
        "#tag\tO\n#\tO\n\t\n"
        "# O\n1 O\n\n"
        "# sent_id = 1\n1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_\n1\tde\tde\tADP\t_\t_\t_\t_\t_\t_\n\n"
        "a\tO\nb\n"
    )
    *rows, problem = conll.read(path)
    assert [(row.line, row.fields["tokens"], row.fields["tags"]) for row in rows] == [
        (3, ["EU", "says"], ["B-ORG", "O"]),
        (6, ["#tag", "#"], ["O", "O"]),
        (9, ["#", "1"], ["O", "O"]),
        (13, ["de"], ["ADP"]),
    ]
    assert isinstance(problem, Problem) and problem.line == 17


def test_a_folder_for_each_class(tmp_path):
    for name in ("train/good/1.txt", "train/bad/deep/2.txt", "train/bad/3.pdf", "train/.DS_Store", "val/good/4.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[-5])
    problem, *rows = class_folders(str(tmp_path), "data.train", "train", "text").records()
    assert problem.file.endswith("3.pdf")
    assert [row.fields for row in rows] == [{"text": "2", "label": "bad"}, {"text": "1", "label": "good"}]
    assert len(class_folders(str(tmp_path), "data.validation", "validation", "text").files) == 1
