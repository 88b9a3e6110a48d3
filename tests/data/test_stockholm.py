import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.data.sources import open_source

ALIGNMENTS = """# STOCKHOLM 1.0
#=GF AC   RF00001
#=GF AU   Müller
#=GS a/1-7 DE first
a/1-7        GG-A
#=GR a/1-7 SS <<..
b            GG.a
#=GC SS_cons <<..

a/1-7        AACC
b            --CC
//
# STOCKHOLM 1.0
#=GF ID hairpin
b ACGU
c AC
d AC~U
//
"""


def read(path, text):
    path.write_bytes(text.encode("latin-1"))
    return list(open_source(str(path), "data.train").records())


def test_blocks_are_joined_gaps_are_dropped_and_each_alignment_is_a_family(tmp_path):
    *first, short, last = read(tmp_path / "Rfam.seed", ALIGNMENTS)
    assert [(row.line, *row.fields.values()) for row in (*first, last)] == [
        (5, "a/1-7", "RF00001", "GGAAACC"),
        (7, "b", "RF00001", "GGaCC"),
        (15, "b", "hairpin", "ACGU"),
        (17, "d", "hairpin", "ACU"),
    ]
    assert (short.line, short.reason) == (16, "'c' has 2 columns, and its alignment has 4")


@pytest.mark.parametrize(("text", "cause"), [(ALIGNMENTS[:-3], "17: .* cut short"), (">a\nACGU\n", "1: this is not")])
def test_a_file_that_is_cut_short_or_another_format_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.sto", text)


def test_whole_families_are_held_out(tmp_path):
    read(tmp_path / "a.sto", ALIGNMENTS)
    keys = {"model.name": "rna-small", "data.train": str(tmp_path / "a.sto"), "output": str(tmp_path / "run")}
    data = stillhouse.check(keys | {"data.group_by": "family", "data.validation_share": 0.25})["data"]
    assert (data["train"]["examples"], data["validation"]["held_out"]["examples"]) == (2, 2)
