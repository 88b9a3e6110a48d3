"""A sequence that is longer than its teacher's limit."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

import stillhouse
from stillhouse.models.rna.config import TOKENS
from stillhouse.tasks.masked.teachers import in_windows
from tests import tiny, tiny_rna
from tests.tiny_rna import encoded, make_task


@pytest.mark.parametrize(("limit", "opening", "closing"), [(3, 1, 1), (10, 1, 1), (11, 2, 0), (64, 0, 1)])
def test_each_token_is_read_with_context_on_both_sides(limit, opening, closing):
    rows = [np.arange(length) + 1000 * length for length in range(3, 150)]
    windows, places = in_windows(rows, limit, opening, closing)
    table = np.stack([np.pad(window, (0, limit - len(window))) for window in windows])
    margin = (limit - opening - closing) // 8
    for row, own in zip(rows, places, strict=True):
        assert table.flatten()[own].tolist() == row.tolist()
        for step in (-margin, margin):
            inner = np.arange(opening + margin, len(row) - closing - margin)
            assert table.flatten()[own[inner] + step].tolist() == row[inner + step].tolist()
        assert len(set(own // limit)) == 1 or len(row) > limit


@pytest.mark.parametrize("kind", ["bert", "ours"])
def test_the_divergence_is_from_the_teacher_on_each_window_alone(tmp_path, kind):
    if kind == "bert":
        teacher, names = tiny_rna.save_encoder(tmp_path / "teacher"), ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
        table = torch.tensor([tiny_rna.FOREIGN.index(name) for name in (*names, *"ACGUN")])
    else:
        teacher, table = tiny_rna.save(tmp_path / "teacher", 1, max_position_embeddings=64), torch.arange(len(TOKENS))
    rows = [*tiny_rna.sequences(1, 100, 100), *tiny_rna.sequences(1, 30, 30, seed=1)]
    student, data = tiny_rna.save(tmp_path / "student"), tiny_rna.write_fasta(tmp_path / "rows.fa", rows)
    metrics = stillhouse.evaluate(student, data, {"teacher.name": teacher, "data.max_length": 102})

    masked, model, divergences = make_task(), AutoModelForMaskedLM.from_pretrained(teacher), []
    for example in encoded(masked, *rows):
        batch = masked.collate([example], None)
        log_q = tiny_rna.model()(**batch.inputs).logits[0].log_softmax(-1)
        for place in batch.positions.tolist():
            shift = 38 * (place > 50)  # the windows are bases 1 to 62 and 39 to 100
            kept = [0, *range(1 + shift, min(63 + shift, example.size - 1)), example.size - 1]
            extra = {"selected": batch.inputs["selected"][:, kept]} if kind == "ours" else {}
            log_p = model(table[batch.inputs["input_ids"][:, kept]], **extra).logits[0, place - shift, table]
            divergences.append((log_p.softmax(-1) * (log_p.log_softmax(-1) - log_q[place])).sum().item())
    assert metrics["examples"] == 2
    assert metrics["forward_kl"] == pytest.approx(np.mean(divergences), rel=1e-4)


@pytest.mark.parametrize("teachers", [["bert"], ["mrna2vec.pt"], ["bert", "mrna2vec.pt"]], ids=" and ".join)
def test_four_windows_of_300_bases_are_taught(tmp_path, teachers):
    tiny_rna.save_encoder(tmp_path / "bert", max_position_embeddings=1026)
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    rows = [{"sequence": one, "cds_start": 301, "cds_end": 1200} for one in tiny_rna.sequences(2, 1500, 1500)]
    recipe = tiny_rna.recipe(tmp_path, num_hidden_layers=1) | {"masked.windows": "codons", "loss.hidden": 1}
    recipe["data.train"] = tiny.write_rows(tmp_path / "mrna.jsonl", rows)
    named = [{"name": str(tmp_path / name)} for name in teachers]
    result = tiny.run(recipe | ({"teachers": named} if named[1:] else {"teacher": named[0]}), tmp_path / "run")
    (step,) = tiny.metrics(result.output)
    assert "max_length: 1205" in (result.output / "recipe.yaml").read_text()
    assert step["tokens"] == 360 and step["hidden"] > 0 and ("distill" in step) == ("bert" in teachers)


def test_each_codon_of_a_long_sequence_is_matched_with_its_own_state(tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    masked = make_task(teacher__name=tmp_path / "mrna2vec.pt", data__max_length=1205)
    batch = masked.collate(encoded(masked, *tiny_rna.sequences(1, 1203, 1203), "AUGGCC"), 0)
    codons = ["".join(TOKENS[n] for n in three) for three in batch.inputs["input_ids"].flatten()[batch.pooled].tolist()]
    ids = [4 if "<" in codon else 5 + int(codon.translate(str.maketrans("AUCG", "0123")), 4) for codon in codons]
    theirs = batch.teacher_inputs["input_ids"]
    assert theirs.shape == (5, 128) and len(ids) == 403
    assert theirs.flatten()[batch.teacher_state_positions].tolist() == ids
