import json

import numpy as np
import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.data.records import UnusableRow
from stillhouse.tasks.heads.dot_brackets import read_pairs
from stillhouse.tasks.heads.pairs import pair_scores
from tests import tiny, tiny_rna

RNA = {"model.name": "rna-small", "model.config": tiny_rna.SHAPE | {"helix_flank": 2}, "engine.device": "cpu"}


def hairpins(count, seed):
    """A stem of G and C, at any place among As."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        stem, (before, after) = "".join(random.choice(list("GC"), 5)), random.integers(0, 8, 2)
        sequence = "A" * before + stem + "AAAA" + stem[::-1].translate(str.maketrans("GC", "CG")) + "A" * after
        rows.append({"sequence": sequence, "structure": "." * before + "(((((....)))))" + "." * after})
    return rows


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = {"data.train": tiny.write_rows(folder / "train.jsonl", hairpins(48, 0))}
    data["data.validation"] = tiny.write_rows(folder / "validation.jsonl", hairpins(16, 1))
    return tiny.run(RNA | data, folder / "run", train__max_steps=15, train__eval_every=15, optim__lr=1e-2)


def test_dot_brackets_train_a_base_pair_model(trained):
    before, after = trained.before["validation"], trained.after["validation"]
    assert after["f1"] > 0.95 > 0.5 > after["baseline_f1"] and after["loss"] < 0.3 * before["loss"]
    (answer,) = stillhouse.predict(trained.model, "aaggcgcaaaagcgccaaaaa")
    assert answer == "..(((((....)))))....."
    assert [pair[:2] for pair in answer.fields["pairs"]] == [[3, 16], [4, 15], [5, 14], [6, 13], [7, 12]]
    assert stillhouse.predict(trained.model, ["A", "GGNNC"]) == [".", "....."]


def test_eval_counts_pairs_that_the_model_cannot_give(trained, tmp_path, caplog):
    sequence = "AAGGCGCAAAAGCGCCAAAAA"
    structures = ["..(((((....)))))..... (-9.1)", "..(((((.[[.)))))..]].", "..(((((....))))).....", "((((", "()"]
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"sequence": sequence, "structure": one} for one in structures])
    metrics = stillhouse.evaluate(trained.model, data, {"data.max_unusable": 0.5}, predictions=tmp_path / "out.jsonl")
    assert (metrics["precision"], metrics["skipped"]) == (1, 2)
    assert (metrics["recall"], metrics["f1"]) == pytest.approx(((2 + 5 / 7) / 3, (2 + 10 / 12) / 3))
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["scores"]["f1"] for row in rows] == pytest.approx([1, 10 / 12, 1])
    assert "pseudoknots" in caplog.text and "never closed" in caplog.text and "21 bases" in caplog.text


def test_padding_changes_no_answer(trained):
    sequences = tiny_rna.sequences(4, 20, 60)
    model = stillhouse.load(trained.model)
    for together, sequence in zip(model(sequences), sequences, strict=True):
        np.testing.assert_allclose(together.fields["pairs"], model(sequence).fields["pairs"], atol=2e-4)


def test_a_long_sequence_is_refused_and_never_cut(trained):
    with pytest.raises(InputError, match="needs the whole sequence"):
        stillhouse.predict(trained.model, "GC" * 20, {"data.max_length": 30})


def test_its_labels_train_an_adapter_on_a_pretrained_model(trained, tmp_path):
    rows = hairpins(16, 2)
    unlabelled = tiny_rna.write_fasta(tmp_path / "new.fa", [row["sequence"] for row in rows])
    stillhouse.label(trained.model, unlabelled, output=tmp_path / "labelled.jsonl")
    recipe = {"model.name": tiny_rna.save(tmp_path / "base"), "data.train": str(tmp_path / "labelled.jsonl")}
    keys = {"lora.rank": 2, "data.validation_share": 0, "train.max_steps": 12, "optim.lr": 1e-2}
    result = tiny.run(recipe | keys | {"engine.device": "cpu"}, tmp_path / "run")
    assert stillhouse.evaluate(result.model, tiny.write_rows(tmp_path / "true.jsonl", rows))["f1"] > 0.95


def test_it_exports_and_shrinks(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    data = tiny.write_rows(tmp_path / "rows.jsonl", hairpins(24, 3))
    stillhouse.export(trained.output, format="onnx", output=tmp_path / "onnx", data=data)
    stillhouse.shrink(trained.model, data=data, output=tmp_path / "small", size=0.8)
    assert stillhouse.evaluate(tmp_path / "small", data)["f1"] > 0.9


def test_what_cannot_work_is_refused(trained, bert, tmp_path):
    recipe = RNA | {"data.train": tiny.write_rows(tmp_path / "rows.jsonl", hairpins(4, 0))}
    unpaired = tiny.write_rows(tmp_path / "dots.jsonl", [{"sequence": "ACGU", "structure": "...."}])
    cases = {
        "takes no teacher": {"teacher.name": str(trained.model)},
        "needs rna-small": {"model.name": bert, "model.config": {}, "model.head": "pairs"},
        "loss.focal": {"loss.focal": 2},
        "No training row has a base pair": {"data.train": unpaired},
        "data.columns.structure=NAME": {"data.train": tiny_rna.recipe(tmp_path)["data.train"], "model.head": "pairs"},
    }
    for advice, keys in cases.items():
        with pytest.raises(InputError, match=advice):
            tiny.run(recipe | keys, tmp_path / "run")


def test_each_kind_of_bracket_pairs_with_its_own():
    assert read_pairs("(<A.,)>a") == [(0, 5), (1, 6), (2, 7)]
    for structure, reason in {"(.))": "position 4 .* closes nothing", "(?)": "neither", "<.": "never closed"}.items():
        with pytest.raises(UnusableRow, match=reason):
            read_pairs(structure)
    assert pair_scores([(0, 9), (1, 8), (2, 7)], [(0, 9), (1, 7)]) == pytest.approx((1 / 2, 1 / 3, 2 / 5))
    assert [pair_scores([], guess)[2] for guess in ([], [(0, 9)])] == [1, 0]
