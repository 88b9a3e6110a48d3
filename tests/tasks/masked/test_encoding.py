import json

import numpy as np
import pytest
import torch

import stillhouse
from stillhouse import InputError
from stillhouse.commands import train as train_command
from stillhouse.data.records import Problem
from stillhouse.engines import World
from stillhouse.training.build import indexed, resolve_run
from stillhouse.training.loader import BatchLoader
from tests import tiny, tiny_rna
from tests.tiny_rna import encoded, make_task

UTR5, CDS, UTR3 = "CCCCCGG", "AUGAAACCCGGGUAA", "UUUAC"
MRNA = UTR5 + CDS + UTR3


def letters(masked, example):
    return masked.tokenizer.decode(example.tokens[1:-1].tolist()).replace("<eos>", "|")


def test_case_dna_letters_and_gaps_give_the_same_ids_and_group():
    examples = encoded(make_task(), "ACGU", "acgu", "ACGT", "a-c.g t\r")
    assert {(tuple(example.tokens), example.group) for example in examples} == {((1, 5, 6, 7, 8, 2), examples[0].group)}


def test_ambiguity_codes_read_as_n_and_are_never_targets():
    masked = make_task()
    (example,) = encoded(masked, text := "ARYSWKMBDHVNrx-C")
    assert example.tokens.tolist() == masked.tokenizer(text)["input_ids"]
    assert letters(masked, example) == "A" + "N" * 13 + "C"
    assert np.flatnonzero(example.supervised).tolist() == [1, 15]


def test_a_bad_letter_is_listed_with_its_record_and_position(tmp_path):
    recipe = tiny_rna.recipe(tmp_path)
    tiny_rna.write_fasta(tmp_path / "train.fasta", ["AC?U", *tiny_rna.sequences(5)])
    tiny.run(recipe, tmp_path / "run")
    row = json.loads((tmp_path / "run" / "skipped.jsonl").read_text())
    assert (row["file"], row["line"]) == (recipe["data.train"], 1)
    assert row["reason"] == "'?' at position 3 is not a base, an IUPAC code or a gap (record 'row0')"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("NNNN", "no known base"),
        ("--", "is empty"),
        ("AC\u212aG", "position 3"),  # the Kelvin sign, which Unicode folds to k
        ({"utr5": "NA", "cds": CDS}, "missing value"),
        ({"sequence": 7}, "is not text"),
        ({"bases": "ACGU"}, "data.columns.sequence"),
    ],
)
def test_unusable_rows_say_why(row, reason):
    (problem,) = encoded(make_task(), row)
    assert reason in problem.reason


def test_a_csv_column_and_fasta_named_txt_give_the_same_run(tmp_path):
    recipe, rows = tiny_rna.recipe(tmp_path), tiny_rna.sequences(11)
    (tmp_path / "rows.csv").write_text("name,UTR\n" + "".join(f"x,{row.lower()}\n" for row in rows))
    tiny.run(recipe, tmp_path / "csv", data__train=str(tmp_path / "rows.csv"), data__columns={"sequence": "UTR"})
    tiny.run(recipe, tmp_path / "txt", data__train=tiny_rna.write_fasta(tmp_path / "rows.txt", rows))
    tiny.assert_same_run(tmp_path / "csv", tmp_path / "txt")


def test_a_long_sequence_is_tiled_without_loss_or_overlap():
    masked, (row,) = make_task(data__max_length=12), tiny_rna.sequences(1, 31, 31)
    examples = encoded(masked, row)
    assert [len(example.tokens) for example in examples] == [9, 10, 10, 10]
    assert "".join(letters(masked, example) for example in examples) == row
    assert len({example.group for example in examples}) == 1
    (problem,) = encoded(make_task(data__max_length=12, data__overlong="skip"), row)
    assert problem.reason == "it has 33 tokens, over data.max_length=12"


def test_a_crop_moves_with_the_epoch_and_is_fixed_in_validation():
    masked, (row,) = make_task(data__max_length=12, masked__windows="crop"), tiny_rna.sequences(1, 14, 14)
    example, listed = encoded(masked, row)
    assert listed.cut
    crops = {masked.tokenizer.decode(masked.masker(example, epoch).truth.tolist()) for epoch in range(60)}
    assert crops == {f"<cls>{row[start : start + 10]}<eos>" for start in range(5)}
    assert masked.masker(example, None).truth.tolist() == masked.masker(example, None).truth.tolist()


@pytest.mark.parametrize(
    "row",
    [
        {"sequence": MRNA, "cds_start": "8", "cds_end": "22"},
        {"sequence": MRNA, "cds_start": 8.0, "cds_end": 22},
        {"sequence": MRNA, "id": "ENST1|GENE|27|UTR5:1-7|CDS:8-22|UTR3:23-27|"},
        {"sequence": MRNA, "id": "x", "description": "cds=8..22"},
        {"utr5": UTR5, "cds": CDS, "utr3": UTR3},
        {"sequence": MRNA, "utr5": UTR5, "cds": CDS, "utr3": UTR3},
        {"sequence": MRNA, "cds": CDS.lower()},
    ],
)
def test_codon_windows_lie_on_both_sides_of_the_start_and_stop(row):
    masked = make_task(masked__windows="codons", masked__flank=6)
    assert letters(masked, encoded(masked, row)[0]) == "CCCCGG|AUGAAA|GGGUAA|UUUAC"


def test_codon_windows_never_show_a_base_twice_and_fill_the_default_length():
    masked = make_task(masked__windows="codons", masked__flank=12)
    assert letters(masked, encoded(masked, {"cds": CDS})[0]) == "|AUGAAACCCGGG|UAA|"
    (example,) = encoded(
        make_task(masked__windows="codons"), {"utr5": "C" * 400, "cds": "AUG" * 300, "utr3": "U" * 400}
    )
    assert len(example.tokens) == 1205


@pytest.mark.parametrize(
    ("region", "reason"),
    [
        ({}, "needs its coding region"),
        ({"cds_start": 7, "cds_end": 22}, "count from 1"),
        ({"cds": "AUGCCC"}, "exactly once"),
        ({"cds_start": 8, "cds_end": 99}, "within its 27 bases"),
        ({"cds_start": 8, "cds_end": "NA"}, "whole numbers"),
    ],
)
def test_a_wrong_coding_region_is_listed(region, reason):
    (problem,) = encoded(make_task(masked__windows="codons"), {"sequence": MRNA} | region)
    assert isinstance(problem, Problem) and reason in problem.reason


def sequences_in(examples):
    return {examples[number].tokens.tobytes() for number in range(len(examples))}


def test_duplicates_never_cross_a_split(tmp_path):
    rows = tiny_rna.sequences(40)
    copies = [row.lower().replace("u", "t") for row in rows]
    keys = {"data__max_length": 18, "data__train": tiny_rna.write_fasta(tmp_path / "train.fa", rows + copies)}
    with indexed(resolve_run(make_task(**keys).recipe)) as splits:
        splits.hold_out(0.3)
        assert len(splits.validation["held_out"]) > 20
        assert not sequences_in(splits.train) & sequences_in(splits.validation["held_out"])
    keys["data__validation"] = tiny_rna.write_fasta(tmp_path / "validation.fa", rows[:5])
    with indexed(resolve_run(make_task(**keys).recipe)) as splits:
        assert len(splits.train) == len(splits.stores["data.train"]) - 2 * len(splits.validation["validation"])
        assert not sequences_in(splits.train) & sequences_in(splits.validation["validation"])


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"lora.rank": 4}, "no weights yet"),
        ({"teacher.name": "rna-small"}, "has no weights"),
        ({"teacher.name": "absent.pt"}, "there is no file"),
        ({"model.config.pairing": False}, "Did you mean pairing_bias"),
        ({"model.config.hidden_size": 36}, "even multiple"),
        ({"model.config.use_experts": "yes"}, "use_experts"),
        ({"data.max_length": 2000}, "takes 1205"),
        ({"data.max_length": 2}, "leaves no room"),
        ({"masked.flank": 30}, "masked.windows=codons"),
        ({"masked.windows": "codons", "data.max_length": 1024}, "254 or less"),
        ({"masked.embeddings": "out.npz"}, "is for `predict`"),
        ({"model.config.num_experts": 8}, "use_experts=true"),
        ({"loss.balance": 0.1}, "no experts"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, changes, advice):
    with pytest.raises(InputError, match=advice):
        stillhouse.train(tiny_rna.recipe(tmp_path) | {"output": str(tmp_path / "run")}, changes)


def test_a_region_without_its_start_codon_is_not_taken_for_one_counted_from_zero():
    masked = make_task(masked__windows="codons")
    (example,) = encoded(masked, {"id": "x|CDS:1-12|", "sequence": "GAUGCCAAAUAAGG"})
    assert letters(masked, example) == "|GAUGCCAAAUAA||GG"


def test_a_named_column_wins_over_one_called_sequence():
    masked = make_task(data__columns={"text": "mutant"})
    assert letters(masked, encoded(masked, {"sequence": "AAAA", "text": "GGGG"})[0]) == "GGGG"


@pytest.mark.parametrize("keys", [{"data.group_by": "family"}, {"masked.windows": "codons", "masked.flank": 6}])
def test_copies_in_other_groups_do_not_cross_a_held_out_split(tmp_path, monkeypatch, keys):
    rows = [
        {"sequence": "CCC" + row, "family": f"{number}-{end}", "id": f"CDS:1-{end}"}
        for number, row in enumerate(tiny_rna.sequences(20, 20, 20))
        for end in (9, 15)
    ]
    seen, assemble = [], train_command.assemble
    monkeypatch.setattr(
        train_command, "assemble", lambda *given, **more: seen.append(given[2]) or assemble(*given, **more)
    )
    recipe = tiny_rna.recipe(tmp_path) | keys | {"data.train": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    tiny.run(recipe, tmp_path / "run", data__validation_share=0.2, train__max_steps=1)
    sides = (seen[0].train, seen[0].validation["held_out"])
    trained, held = ({rows[line - 1]["sequence"] for line in side.column("line").tolist()} for side in sides)
    assert trained and len(held) > 4 and not trained & held


def test_passes_hold_like_lengths_however_many_tokens_they_may_have():
    masked = make_task(train__micro_batch_tokens=100_000)
    sizes = [1000, *[60] * 20, *[300] * 4, 280]
    (passes,) = BatchLoader(masked.recipe, World(torch.device("cpu")), masked, [""]).split(sizes)
    assert sum(len(numbers) * sizes[numbers[0]] for numbers in passes) <= 1.25 * sum(sizes) and len(passes) == 3
