"""mRNA2vec in `eval` and `predict`, and ERNIE-RNA's original file."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import stillhouse
from stillhouse import InputError
from stillhouse.evaluating.states import RIDGE, Regression
from tests import tiny, tiny_rna


def codon_ids(text):
    digits = text.translate(str.maketrans("AUCG", "0123"))
    return [5 + int(digits[start : start + 3], 4) for start in range(0, len(text) - 2, 3)]


def test_embeddings_are_mean_states_of_the_codons_in_frame(tmp_path, caplog):
    encoder, file = tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt"), tmp_path / "out.npz"
    (long,) = tiny_rna.sequences(1, 600, 600)
    (tmp_path / "rows.txt").write_text(f">framed CDS:3-11\nGGAUGCCCUAAG\n>long\n{long}\n")
    stillhouse.predict(tmp_path / "mrna2vec.pt", [str(tmp_path / "rows.txt"), "atgccctaa"], {"masked.embeddings": file})

    def states(ids):
        return encoder(torch.tensor([[0, *ids, 3]])).last_hidden_state[0, 1:-1]

    short, ids = states(codon_ids("AUGCCCUAA")).mean(0), codon_ids(long)
    joined = torch.cat([states(ids[:126])[:100], states(ids[74:])[26:]]).mean(0)
    with np.load(file) as saved:
        assert saved["ids"].tolist() == ["framed", "long", "atgccctaa"]
        torch.testing.assert_close(torch.from_numpy(saved["embeddings"]), torch.stack([short, joined, short]))
    assert "2 rows give no coding region" in caplog.text
    with pytest.raises(InputError, match="Input 1: it has no whole codon"):
        stillhouse.predict(tmp_path / "mrna2vec.pt", "AU", {"masked.embeddings": file})


def test_mrna2vec_as_the_model_says_what_it_can_do(tmp_path):
    tiny_rna.save_mrna2vec(file := tmp_path / "mrna2vec.pt")
    recipe = tiny_rna.recipe(tmp_path) | {"model.name": str(file), "model.config": {}}
    for use in (
        lambda: stillhouse.predict(file, "AUG"),
        lambda: stillhouse.evaluate(file, recipe["data.train"]),
        lambda: tiny.run(recipe, tmp_path / "run"),
    ):
        with pytest.raises(InputError, match=r"no token head.*masked\.embeddings.*teacher\.name"):
            use()


def test_eval_finds_more_of_the_teachers_states_in_its_student(tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "mrna2vec.pt")
    teacher = {"teacher.name": str(tmp_path / "mrna2vec.pt")}
    untrained = tiny_rna.save(tmp_path / "untrained")
    recipe = tiny_rna.recipe(tmp_path) | teacher | {"model.name": untrained, "model.config": {}, "loss.ce": 0}
    trained = tiny.run(recipe, tmp_path / "run", train__max_steps=40, train__batch_size=11).model
    data = tiny_rna.write_fasta(tmp_path / "other.fa", tiny_rna.sequences(150, seed=1))
    before, after = (stillhouse.evaluate(model, data, teacher) for model in (untrained, trained))
    assert before["hidden_r2"] < after["hidden_r2"] < 1 and after["hidden"] < before["hidden"]
    assert after["baseline_hidden_r2"] == before["baseline_hidden_r2"] > 0.3
    assert "forward_kl" not in after
    with pytest.raises(InputError, match="Give more"):
        stillhouse.evaluate(trained, tiny_rna.write_fasta(tmp_path / "one.fa", ["AUGCCCUAA"]), teacher)


def test_the_regression_is_scikit_learns_scored_on_the_other_half():
    random = np.random.default_rng(0)
    features = random.normal(3, 2, (2, 30, 5))
    targets = features @ random.normal(size=(5, 4)) + random.normal(1, 1, (2, 30, 4))
    ours, fitted, plain = Regression(5, 4), [], []
    for half, (x, y) in enumerate(zip(features, targets, strict=True)):
        ours.add(half, torch.tensor(x), torch.tensor(y))
        fitted.append(Ridge(RIDGE * 30 * x.var(0).mean()).fit(x, y).predict(features[1 - half]) - targets[1 - half])
        plain.append(y.mean(0) - targets[1 - half])
    assert ours.errors() == pytest.approx((np.square(fitted).mean(), np.square(plain).mean()))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("key", ["teacher.name", "model.name"])
def test_ernie_rnas_original_checkpoint_names_the_port(tmp_path, zipped, key):
    names = ("encoder.sentence_encoder.embed_tokens.weight", "encoder.twod_proj.linear1.weight")
    content = {"args": Namespace(arch="rna_twod_mlm"), "model": {name: torch.zeros(2, 2) for name in names}}
    torch.save(content, file := tmp_path / "ERNIE-RNA_pretrain.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"original checkpoint.*multimolecule/ernierna"):
        tiny.run(tiny_rna.recipe(tmp_path) | {key: str(file)}, tmp_path / "run")
