import numpy as np
import pytest
import torch

import stillhouse
from stillhouse import InputError
from stillhouse.models.rna.tokenizer import rna_tokenizer
from stillhouse.tasks.masked import prediction
from tests import tiny_rna

WORDS = rna_tokenizer(64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_rna.save(tmp_path_factory.mktemp("model"))


def plain(text):
    return tiny_rna.model()(**WORDS(text, return_tensors="pt"), output_hidden_states=True)


def test_masks_are_filled_with_the_likeliest_base(folder):
    first, second = ("ACGU"[base] for base in plain("GG<mask>AUN<mask>").logits[0, [3, 7], 5:9].argmax(-1))
    assert stillhouse.predict(folder, ["GG<mask>AUN<mask>", "gg[MASK]a-tr<MASK>"]) == [f"GG{first}AUN{second}"] * 2
    (long,) = stillhouse.predict(folder, "CCCCCCCGG<mask>AUN<mask>", {"data.max_length": 9})
    assert long == f"CCCCCCCGG{first}AUN{second}"


def test_a_score_is_the_mean_log_probability_of_each_base_masked_in_turn(folder, monkeypatch):
    monkeypatch.setattr(prediction, "PASS_TOKENS", 30)
    text, places = "GGACNUUAC", [0, 1, 2, 3, 5, 6, 7, 8]
    rows = [plain(f"{text[:n]}<mask>{text[n + 1 :]}").logits[0, n + 1].log_softmax(-1) for n in places]
    expected = np.mean([row[WORDS.convert_tokens_to_ids(text[n])].item() for row, n in zip(rows, places, strict=True)])
    assert float(stillhouse.predict(folder, text)[0]) == pytest.approx(expected, abs=1e-4)


def test_a_file_gives_a_named_line_for_each_record(folder, tmp_path):
    rows = ["ACGUAC", "AC<mask>U"]
    score, filled = stillhouse.predict(folder, rows)
    assert stillhouse.predict(folder, tiny_rna.write_fasta(tmp_path / "x.fa", rows)) == [
        f"row0\t{score}\nrow1\t{filled}"
    ]


def test_embeddings_are_mean_final_states_over_all_windows(folder, tmp_path):
    rows, file = ["ACGUAC", "GGGAAACCCUUU"], tmp_path / "out.npz"
    inputs = [tiny_rna.write_fasta(tmp_path / "x.fa", rows), "acgtac"]
    reports = stillhouse.predict(folder, inputs, {"masked.embeddings": file, "data.max_length": 8})
    assert reports == [f"{file}: rows 0 to 1", f"{file}: rows 2 to 2"]
    short, left, right = (plain(row).hidden_states[-1][0, 1:-1].mean(0) for row in ("ACGUAC", "GGGAAA", "CCCUUU"))
    with np.load(file) as saved:
        assert saved["ids"].tolist() == ["row0", "row1", "acgtac"]
        torch.testing.assert_close(
            torch.from_numpy(saved["embeddings"]), torch.stack([short, (left + right) / 2, short])
        )


def test_bad_inputs_are_named(folder, tmp_path):
    cases = {
        r"Input 2: '\?' at position 3": ["ACGU", "AC?U"],
        r"Input 1: its sequence is empty": [""],
        r"x\.fa, line 3: 'E' at position 2 .*'row1'": [tiny_rna.write_fasta(tmp_path / "x.fa", ["ACGU", "MEEP"])],
        r"Input 1: no such file": [str(tmp_path / "absent.fasta")],
    }
    for advice, inputs in cases.items():
        with pytest.raises(InputError, match=advice):
            stillhouse.predict(folder, inputs)
    with pytest.raises(InputError, match="folder that exists"):
        stillhouse.predict(folder, "ACGU", {"masked.embeddings": tmp_path / "absent" / "out.npz"})
    with pytest.raises(InputError, match="has no weights"):
        stillhouse.predict("rna-small", "ACGU")


def test_a_named_column_is_the_one_scored_and_a_mistyped_one_is_refused(folder, tmp_path):
    (tmp_path / "x.csv").write_text("id,sequence,mutant\na,AAAAAA,GGGGGG\n")
    expected = [f"a\t{stillhouse.predict(folder, 'GGGGGG', {'masked.windows': 'codons'})[0]}"]
    assert stillhouse.predict(folder, str(tmp_path / "x.csv"), {"data.columns.text": "mutant"}) == expected
    assert stillhouse.predict(folder, str(tmp_path), {"data.columns.sequence": "mutant"}) == expected
    with pytest.raises(InputError, match="no column 'mutnat'"):
        stillhouse.predict(folder, str(tmp_path / "x.csv"), {"data.columns.sequence": "mutnat"})


def test_a_bad_last_record_is_found_before_any_is_scored(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction.Predictor, "_score", None)
    with pytest.raises(InputError, match="no known token"):
        stillhouse.predict(folder, tiny_rna.write_fasta(tmp_path / "x.fa", ["ACGU", "NNNN"]))
