"""No field or file that changes what the data means is dropped without the user's knowing."""

import logging
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.config.loading import load_recipe
from stillhouse.data.sources import open_source
from stillhouse.data.splits import check_usable
from stillhouse.training.build import indexed, resolve_run
from tests import tiny
from tests.tasks.speech import whisper

WORDS, END = tiny.tokenizer(), "<|im_end|>"
PLAIN = ["Black.", "Three.", "Dry.", "Tuesday."]
PAIR = {"prompt": "2+2?", "completion": "4"}


@pytest.fixture
def read(student, tmp_path, caplog):
    """The training set's replies, and all the listed rows."""
    caplog.set_level(logging.INFO)

    def index(data, resumed=(), **keys):
        path = tiny.write_rows(tmp_path / "rows.jsonl", data) if isinstance(data, list) else str(tiny.CASES / data)
        keys = {f"data.{key.replace('__', '.')}": value for key, value in keys.items()}
        recipe = load_recipe({"model.name": student, "data.train": path, "cache.enabled": False} | keys)
        with indexed(resolve_run(recipe), resumed) as splits:
            check_usable(splits, recipe.data.max_unusable, None)
            chosen = splits.validation.get("validation", splits.train)
            examples = [chosen[number] for number in range(len(chosen))]
            replies = [WORDS.decode(one.tokens[one.supervised]).removesuffix(END) for one in examples]
            return replies, list(splits.problems())

    return index


def turns(**flags):
    first, last = ({"role": "assistant", "content": text} for text in "54")
    return {"messages": [{"role": "user", "content": "2+2?"}, first | flags, {"role": "user", "content": "No."}, last]}


def test_a_reply_that_is_switched_off_is_context(read):
    assert read("chats/turn-flags.jsonl") == (["4"] * 3, [])
    spellings = [{"loss_mask": 0}, {"masked": True}, {"train_on_turn": "false"}, {"do_not_train": 1}]
    assert read([turns(**flags) for flags in spellings]) == (["4"] * 4, [])
    assert read([turns(loss=True, index=0, skip=False)])[0] == [f"5{END}4"]


@pytest.mark.parametrize("flags", [{"grade": 0}, {"counted": False}, {"mask": True}, {"loss_weight": 0.5}])
def test_a_switch_on_a_reply_that_is_unclear_is_refused_by_name(read, flags):
    with pytest.raises(InputError, match=f"'{next(iter(flags))}'"):
        read([turns(**flags)])


def test_a_row_that_is_marked_as_bad_is_left_out_and_listed(read):
    replies, (problem,) = read("chats/row-weight.jsonl")
    assert (replies, problem.line) == (["5"], 1) and "'weight'" in problem.reason
    marks = [{"is_correct": "False"}, {"rejected": True}, {"sample_weight": 0.0}, {"keep": "no"}, {"rejected": "22"}]
    replies, problems = read([PAIR | mark for mark in marks])
    assert (replies, [problem.line for problem in problems]) == (["4"], [1, 2, 3, 4])


def test_a_false_label_may_be_a_class_so_many_of_them_stop_the_run(read):
    with pytest.raises(InputError, match=r"data.ignore=label"):
        read("chats/liked-and-disliked.jsonl")
    assert read("chats/liked-and-disliked.jsonl", max_unusable=0.5)[0] == ["4"]
    assert read("chats/liked-and-disliked.jsonl", ignore="label")[0] == ["4", "22"]


def test_other_unread_columns_are_named(read, caplog):
    assert read([PAIR | {"source": "x", "reviewed": False}])[0] == ["4"]
    assert "not read: source, reviewed" in caplog.text and "The column 'reviewed' is not read" in caplog.text


def test_a_split_column_is_obeyed(read, tmp_path):
    replies, problems = read("chats/split-column.jsonl")
    assert (replies, [problem.line for problem in problems]) == (PLAIN[:2], [3, 4])
    assert read("chats/split-column.jsonl", validation=str(tiny.CASES / "chats/split-column.jsonl"))[0] == ["Dry."]
    rows = [{"prompt": "?", "completion": name, "data_subset": name} for name in ("TRAIN", "test_hard", "algebra")]
    assert read(rows)[0] == ["TRAIN", "algebra"]
    assert read(rows, validation=str(tmp_path / "rows.jsonl"))[0] == ["test_hard", "algebra"]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("images/colour.jsonl", "image"),
        ([PAIR | {"clip": ["a.mp3"]}], "clip"),
        ([{"text": "A dog.", "image": "17"}], "image"),
        ([turns(images=["a.png"])], "images"),
    ],
)
def test_a_text_model_refuses_rows_with_media(read, data, name):
    with pytest.raises(InputError, match=f"'{name}'"):
        read(data)


@pytest.mark.parametrize(
    ("data", "name"),
    [("chats/text-and-label.jsonl", "label"), ([{"id": 1, "text": "Hi", "category": "a"}], "category")],
)
def test_a_language_model_does_not_drop_labels_unasked(read, data, name):
    with pytest.raises(InputError, match=f"drop their '{name}'.*data.columns"):
        read(data, columns={})
    assert read(data, mode="pretrain") == read(data, resumed=["a run that has begun"])
    assert read(data, columns={"prompt": "text", "completion": name})[0][0] in ("negative", "a")


@pytest.mark.parametrize(
    "name",
    [
        *("files/json-cells.parquet", "files/json-messages.parquet", "files/hash-header.csv", "files/shards"),
        *(f"files/packed/plain.{suffix}" for suffix in ("jsonl.bz2", "jsonl.xz", "jsonl.zst", "xlsx")),
        "chats/problem-answer.jsonl",
    ],
)
def test_other_formats_and_layouts_give_the_plain_rows(read, name):
    assert read(name) == (PLAIN, [])


def test_the_remaining_files(read):
    columns = {"prompt": "What was asked?", "completion": "What did we reply?"}
    assert read("files/question-header.csv", columns=columns) == (PLAIN, [])
    assert read("files/hash-header-words.csv") == (["black", "white", "green", "blue"], [])
    assert read("chats/value-parts.jsonl") == (["Black."], [])
    for name, line, targets in [("short-row.tsv", 3, 55), ("one-bad-byte.jsonl", 6, 118)]:
        replies, (problem,) = read(f"files/{name}")
        assert (len(replies), problem.line, len("".join(replies).encode()) + 9) == (9, line, targets)


def test_structured_answers_and_other_pairs(read):
    rows = [{"text": "a", "output": {"k": ["é"]}}, {"query": "a", "solution": [{"type": "output_text", "text": "b"}]}]
    assert read(rows) == (['{"k": ["é"]}', "b"], [])


def test_arrows_json_type_inside_a_struct(tmp_path):
    cells = pa.array(['"x"', '{"a": null}', "{"], pa.json_())
    pq.write_table(pa.table({"turn": pa.StructArray.from_arrays([cells], ["content"])}), tmp_path / "a.parquet")
    first, second, bad = open_source(str(tmp_path / "a.parquet"), "data.train").records()
    assert [first.fields["turn"], second.fields["turn"]] == [{"content": "x"}, {"content": {"a": None}}]
    assert bad.line == 3 and "JSON" in bad.reason


def test_a_fold_under_a_sequence_is_not_read_as_bases(tmp_path):
    records = open_source(str(tiny.CASES / "files/vienna.fasta"), "data.train").records()
    assert [len(record.fields["sequence"]) for record in records] == [13] * 4
    (tmp_path / "a.dbn").write_text(">a\nGGAA\nACC\n([..\n.)]\n>b\nAC.G\n..\n")
    records = open_source(str(tmp_path / "a.dbn"), "data.train").records()
    assert [record.fields["sequence"] for record in records] == ["GGAAACC", "AC.G.."]


def test_a_folder_loses_no_file_in_silence(read, tmp_path, caplog):
    with pytest.raises(InputError, match=r"blood-test/rows.jsonl would be left out"):
        read("files/topics")
    folder = shutil.copytree(tiny.CASES / "files/shards", tmp_path / "shards")
    for name in ("part-1.jsonl.md5", "notes.pdf", "cover.png"):
        (folder / name).touch()
    assert read(folder)[0] == PLAIN and "2 files" in caplog.text and "notes.pdf" in caplog.text
    (folder / "part-3.lz4").touch()
    with pytest.raises(InputError, match=r"part-3.lz4 seems to be a part"):
        read(folder)


def test_messages_name_the_right_remedy(read, tmp_path):
    with pytest.raises(InputError, match=r"no column 'qestion'. Did you mean 'question'"):
        read(tiny.sums(3), columns={"prompt": "qestion", "completion": "answer"})
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"q": "a", "b": "c"}])
    with pytest.raises(InputError, match=r"no column 'a' for data.columns.completion"):
        read([{"q": "a", "a": "b"}], columns={"prompt": "q", "completion": "a"}, validation=other)
    with pytest.raises(InputError, match=r"Raise data.max_length") as raised:
        read([PAIR, PAIR | {"prompt": "x" * 99}], max_length=50)
    assert "max_unusable" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "columns", "listed"),
    [
        ("a.csv", "Nr.;Q (1);A [2]\n1;a;x\n2;b;y\n", {"prompt": "Q (1)", "completion": "A [2]"}, []),
        ("a.csv", "Texts,,Notes,\nprompt,completion,weight,id\na,x,1E+00,1\nb,z,0.00,2\nc,y,1,3\n", {}, [4]),
        ("a.tsv", "#\tprompt\tcompletion\n1\ta\tx\n2\tb\ty\n", {}, []),
        ("a.tsv", 'prompt\tcompletion\n"a\tx\nb\tc\td\ne"\ty\n', {}, [3]),
        ("a.csv", "prompt,completion\né,x\nb,\udcff\nc,y\n", {}, [3]),
        ("a.json", '[{"prompt": "é", "output": "x"},\n{"text": "\udcff"},\n{"prompt": "c", "output": "y"}]', {}, [2]),
    ],
)
def test_odd_headers_and_one_bad_row_cost_no_other_row(read, tmp_path, name, content, columns, listed):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    replies, problems = read(tmp_path / name, columns=columns, max_unusable=0.5)
    assert (replies, [problem.line for problem in problems]) == (["x", "y"], listed)


def test_a_speech_model_on_text_asks_for_a_language_model(tmp_path):
    with pytest.raises(InputError, match="choose a language model") as raised:
        stillhouse.evaluate(whisper.save(tmp_path), tiny.CASES / "plain.jsonl")
    assert "data.columns" not in str(raised.value) and "data.validation" not in str(raised.value)


def test_an_rna_model_reads_viennas_sequences(tmp_path):
    keys = {"model.name": "rna-small", "data.train": str(tiny.CASES / "files/vienna.fasta"), "data.validation_share": 0}
    with indexed(resolve_run(load_recipe(keys))) as splits:
        assert splits.train.column("tokens").tolist() == [15] * 4


def test_a_split_column_is_obeyed_though_its_first_cell_is_empty(read, tmp_path):
    rows = [{"prompt": "?", "completion": name or "none", "split": name} for name in ("", "train", "dev")]
    assert read(rows, validation=str(tmp_path / "rows.jsonl"))[0] == ["none", "dev"]
