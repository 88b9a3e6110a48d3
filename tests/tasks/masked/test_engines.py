import pytest

from tests import tiny_rna
from tests.ranks import assert_engines_agree


@pytest.mark.parametrize("teacher", ["bert", "mrna2vec.pt"])
def test_the_expert_model_follows_one_process_under_every_engine(tmp_path, teacher):
    """The epoch's last update has one row, so one rank has none. The shortest row leaves experts unused."""
    (tiny_rna.save_encoder if teacher == "bert" else tiny_rna.save_mrna2vec)(tmp_path / teacher)
    recipe = tiny_rna.recipe(tmp_path, use_experts=True, num_experts=8)
    tiny_rna.write_fasta(tmp_path / "train.fasta", ["A", *tiny_rna.sequences(8)])
    recipe |= {"teacher.name": str(tmp_path / teacher), "loss.hidden": 0.5, "train.micro_batch_size": 1}
    recipe |= {"data.validation": tiny_rna.write_fasta(tmp_path / "validation.fa", tiny_rna.sequences(3, seed=1))}
    assert_engines_agree(recipe | {"optim.lr": 1e-3}, tmp_path)
