import json
import os
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import stillhouse
from stillhouse import InputError
from stillhouse.models.rna.config import TOKENS
from stillhouse.tasks.masked.masking import Puzzle
from stillhouse.tasks.masked.teachers import as_codons
from stillhouse.teachers.model import TeacherModel
from tests import tiny, tiny_rna
from tests.tiny_rna import encoded, make_task

needs_multimolecule = pytest.mark.skipif(not find_spec("multimolecule"), reason="multimolecule is not installed")


def save_ernie(folder):
    from multimolecule import ErnieRnaConfig, ErnieRnaForMaskedLM, RnaTokenizer

    torch.manual_seed(1)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = ErnieRnaForMaskedLM(ErnieRnaConfig(**shape, initializer_range=0.3))
    torch.nn.init.normal_(model.lm_head.bias)
    return tiny.save(folder, model, RnaTokenizer())


@pytest.fixture(params=[tiny_rna.save_encoder, pytest.param(save_ernie, marks=needs_multimolecule)])
def foreign(request, tmp_path):
    """A teacher with another vocabulary than ours."""
    return request.param(tmp_path / "teacher")


def as_text(batch, mask):
    rows = [[TOKENS[token] for token in row if token > 2] for row in batch.inputs["input_ids"].tolist()]
    return ["".join(row).replace("<mask>", mask) for row in rows]


def test_the_teacher_reads_its_own_tokens_and_is_compared_by_name(foreign, tmp_path, monkeypatch):
    rows, seen, inputs = tiny_rna.sequences(6), [], TeacherModel.inputs
    monkeypatch.setattr(TeacherModel, "inputs", lambda self, batch: seen.append(inputs(self, batch)) or seen[-1])
    student, data = tiny_rna.save(tmp_path / "student"), tiny_rna.write_fasta(tmp_path / "rows.fa", rows)
    metrics = stillhouse.evaluate(student, data, {"teacher.name": foreign})

    masked, words = make_task(), AutoTokenizer.from_pretrained(foreign)
    batch = masked.collate(encoded(masked, *sorted(rows, key=len, reverse=True)), None)
    theirs = dict(words(as_text(batch, words.mask_token), padding=True, return_tensors="pt"))
    theirs.pop("token_type_ids", None)
    assert (theirs["input_ids"] == words.mask_token_id).sum() > 10
    torch.testing.assert_close(seen[-1], theirs)

    names = [words.pad_token, words.cls_token, words.sep_token, words.unk_token, words.mask_token, *"ACGUN"]
    logits = AutoModelForMaskedLM.from_pretrained(foreign)(**theirs).logits[..., words.convert_tokens_to_ids(names)]
    log_p = logits.flatten(0, 1)[batch.positions].double().log_softmax(-1)
    log_q = tiny_rna.model()(**batch.inputs).logits.flatten(0, 1)[batch.positions].double().log_softmax(-1)
    assert metrics["forward_kl"] == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), rel=1e-5)
    assert metrics["agreement"] == pytest.approx((log_p.argmax(-1) == log_q.argmax(-1)).double().mean().item())


def test_a_foreign_teacher_teaches(foreign, tmp_path):
    recipe = tiny_rna.recipe(tmp_path) | {"teacher.name": foreign, "loss.ce": 0, "loss.hidden": 0.5}
    recipe |= {"data.validation": tiny_rna.write_fasta(tmp_path / "validation.fa", tiny_rna.sequences(8, seed=1))}
    result = tiny.run(recipe, tmp_path / "run", train__max_steps=15, train__best_by="forward_kl")
    for name in ("forward_kl", "hidden"):
        assert result.after["validation"][name] < 0.7 * result.before["validation"][name]


def test_a_foreign_model_is_a_student_too(foreign, tmp_path):
    recipe = tiny_rna.recipe(tmp_path) | {"model.name": foreign, "model.config": {}}
    result = tiny.run(recipe, tmp_path / "run", teacher__name=tiny_rna.save(tmp_path / "ours"), train__max_steps=8)
    assert tiny.metrics(tmp_path / "run")[-1]["distill"] < tiny.metrics(tmp_path / "run")[0]["distill"]
    assert stillhouse.predict(result.model, "acgt<mask>")[0] in {"ACGU" + base for base in "ACGU"}


def test_a_model_agrees_with_itself(tmp_path):
    folder, data = tiny_rna.save(tmp_path / "model"), tiny_rna.write_fasta(tmp_path / "x.fa", tiny_rna.sequences(20))
    metrics = stillhouse.evaluate(folder, data, {"teacher.name": folder})
    assert (metrics["agreement"], metrics["forward_kl"]) == (1, 0)


def test_a_text_teacher_with_the_same_weights_and_another_order_of_tokens_agrees(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat"]
    student = tiny_rna.save_encoder(tmp_path / "student", words, letters=False)
    model = AutoModelForMaskedLM.from_pretrained(student)
    for weight in {model.get_input_embeddings().weight, model.cls.predictions.bias, model.cls.predictions.decoder.bias}:
        weight.data = weight.data.flip(0)
    teacher = tiny.save(tmp_path / "teacher", model, tiny_rna.bert_tokenizer(words[::-1], letters=False))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "the cat sat " * count} for count in range(1, 9)])
    metrics = stillhouse.evaluate(student, data, {"teacher.name": teacher})
    assert (metrics["agreement"], metrics["forward_kl"]) == pytest.approx((1, 0), abs=1e-6)


def test_windows_keep_within_the_teachers_limit(tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    limits = {
        tiny_rna.save_encoder(tmp_path / "bert", max_position_embeddings=1026): 1022,
        tmp_path / "mrna2vec.pt": 378,
    }
    for teacher, bases in limits.items():
        masked = make_task(teacher__name=teacher)
        assert [len(encoded(masked, "A" * length)) for length in (bases, bases + 1)] == [1, 2]
    masked = make_task(teacher__name=tmp_path / "mrna2vec.pt", masked__windows="codons", masked__flank=92)
    batch = masked.collate(encoded(masked, {"utr5": "C" * 99, "cds": "AUG" * 99, "utr3": "U" * 99}), 0)
    assert batch.teacher_inputs["input_ids"].shape[1] <= 128


def test_a_protein_model_cannot_teach_rna(tmp_path):
    teacher = tiny_rna.save_encoder(tmp_path / "protein", [*tiny_rna.FOREIGN, *"LEFPQ"])
    with pytest.raises(InputError, match="two models of one alphabet"):
        make_task(teacher__name=teacher)


@pytest.mark.skipif(find_spec("multimolecule") is not None, reason="multimolecule is installed")
def test_without_multimolecule_ernie_rna_gets_advice(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "ernierna"}))
    with pytest.raises(InputError, match=r"AGPL.*pip install multimolecule"):
        make_task(teacher__name=tmp_path)


def test_mrna2vec_reads_codons_in_frame_with_its_own_mask_token():
    masked = make_task()
    rows = [("GAUGC<mask>CANAUUUG", [1]), ("AAA<eos>CGGG", [0, 1])]
    shown = [(masked.tokenizer(text, return_tensors="np")["input_ids"][0], frames) for text, frames in rows]
    inputs, ours, theirs = as_codons([Puzzle(ids, ids, ids < 0, frames) for ids, frames in shown], masked.alphabet)
    # [CLS] 0, [PAD] 1, [UNK] 2, [SEP] 3, [MASK] 4; AUG is 5 + 0 + 4 + 3, UUU 5 + 16 + 4 + 1, AAA 5 and GGG 68.
    assert inputs["input_ids"].tolist() == [[0, 12, 4, 2, 26, 3], [0, 5, 3, 68, 3, 1]]
    assert inputs["attention_mask"].sum(1).tolist() == [6, 5]
    assert ours.tolist() == [[2, 3, 4], [5, 6, 7], [8, 9, 10], [11, 12, 13], [17, 18, 19], [22, 23, 24]]
    assert theirs.tolist() == [1, 2, 3, 4, 7, 9]


@pytest.mark.parametrize("windows", ["tile", "crop", "codons"])
def test_the_reading_frame_follows_the_coding_region_in_every_window(tmp_path, windows):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    masked = make_task(
        teacher__name=tmp_path / "mrna2vec.pt", data__max_length=37, masked__windows=windows, masked__flank=8
    )
    examples = [one for one in encoded(masked, {"utr5": "UG", "cds": "AUG" * 30}) if hasattr(one, "tokens")]
    for epoch in range(5):
        codons = masked.collate(examples, epoch).teacher_inputs["input_ids"]
        assert (codons[codons > 4] == 12).float().mean() > 0.7  # AUG, but for the random replacements


def test_the_hidden_loss_is_the_error_of_pooled_codons(tmp_path):
    encoder = tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt", width=32)  # equal widths: the projection starts as 1
    recipe = tiny_rna.recipe(tmp_path) | {"model.name": tiny_rna.save(tmp_path / "student"), "model.config": {}}
    tiny.run(recipe, tmp_path / "run", teacher__name=str(tmp_path / "mrna2vec.pt"), train__batch_size=11)
    masked, student, errors, masks = make_task(), tiny_rna.model(), [], 0
    for example in encoded(masked, *tiny_rna.sequences(11)):
        batch = masked.collate([example], 0)
        text = as_text(batch, "?")[0]
        codons = [text[start : start + 3] for start in range(0, len(text) - 2, 3)]
        ids = [4 if "?" in codon else 5 + int(codon.translate(str.maketrans("AUCG", "0123")), 4) for codon in codons]
        masks += ids.count(4)
        theirs = encoder(torch.tensor([[0, *ids, 3]])).last_hidden_state[0, 1:-1]
        ours = student.model(**batch.inputs).last_hidden_state[0, 1 : 1 + 3 * len(ids)].view(-1, 3, 32).mean(1)
        errors.append((ours - theirs).square().mean(-1))
    (row,) = tiny.metrics(tmp_path / "run")
    assert masks > 10 and "distill" not in row
    assert row["hidden"] == pytest.approx(torch.cat(errors).mean().item(), rel=1e-5)
    assert row["loss"] == pytest.approx(row["ce"] + row["hidden"])


def test_a_teacher_of_mrna2vecs_shape_teaches(tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt", width=256, layers=4)
    recipe = tiny_rna.recipe(tmp_path) | {"teacher.name": str(tmp_path / "mrna2vec.pt"), "train.best_by": "hidden"}
    recipe |= {"data.validation": tiny_rna.write_fasta(tmp_path / "validation.fa", tiny_rna.sequences(8, seed=1))}
    result = tiny.run(recipe, tmp_path / "run", train__max_steps=15)
    assert result.after["validation"]["hidden"] < 0.7 * result.before["validation"]["hidden"]
    assert "forward_kl" not in result.after["validation"]
    assert stillhouse.train(tmp_path / "run" / "recipe.yaml").steps == 15
    with pytest.raises(InputError, match="hidden states only"):
        tiny.run(recipe, tmp_path / "other", loss__distill=1)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_with_code_or_other_content_is_refused(tmp_path):
    file = tmp_path / "teacher.pt"
    weights = tiny_rna.save_mrna2vec(file).state_dict()
    whole, lacking = file.read_bytes(), {name: one for name, one in weights.items() if "final" not in name}
    for content in ({"encoder": MakesAFolder(tmp_path / "ran")}, [1], {"encoder": lacking}, whole[:999], b"", b"text"):
        file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
        with pytest.raises(InputError, match="is not an mRNA2vec checkpoint"):
            tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "run", teacher__name=str(file))
    assert not (tmp_path / "ran").exists()


def test_a_teacher_with_a_lower_limit_leaves_the_students_scores_as_they_are(tmp_path):
    tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "run", train__max_steps=1)
    data = tiny_rna.write_fasta(tmp_path / "long.fa", tiny_rna.sequences(1, 100, 100))
    beside = stillhouse.evaluate(tmp_path / "run", data, {"teacher.name": tiny_rna.save_encoder(tmp_path / "bert")})
    assert (beside["examples"], beside["loss"]) == (1, stillhouse.evaluate(tmp_path / "run", data)["loss"])


def test_rows_without_a_reading_frame_are_counted(tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    masked = make_task(teacher__name=tmp_path / "mrna2vec.pt")
    encoded(masked, "ACGUACGU", {"cds": "AUGUAA"})
    assert masked.notices()[0].startswith("1 rows give no coding region")
