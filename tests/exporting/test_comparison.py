import pytest

from stillhouse.exporting.comparison import Mismatch, Output, require_same

TRAINED = Output("abc", [1, 2, 3], [-0.1, -0.7, -0.2], margins=[2.0, 0.001, 1.5])


@pytest.mark.parametrize(
    ("exported", "message"),
    [
        (Output("xbc", [9, 2, 3], [-0.1, -0.7, -0.2]), "'xbc'\nand not\n  'abc'"),
        (Output("ab", [1, 2], [-0.1, -0.7]), "it writes"),
        (Output("abcd", [1, 2, 3, 4], [-0.1, -0.7, -0.2, 0]), "it writes"),
        (Output("a b c", [1, 2, 3], [-0.1, -0.7, -0.2]), "it writes"),
        (Output("abc", [1, 2, 3], [-0.1, -0.7, -0.5]), "off by 0.3"),
        (Output("abc", [1, 2, 3], [-0.1, float("nan"), -0.2]), "off by"),
        (Output("abc", [1, 2, 3], [-1.5]), "off by 0.5"),
    ],
)
def test_differences_are_mismatches(exported, message):
    with pytest.raises(Mismatch, match=message):
        require_same("runtime", [TRAINED], [exported])


def test_a_tie_is_no_mismatch_and_is_not_counted_as_the_same():
    exported = [Output("axy", [1, 8, 9], [-0.11, -0.7, -3.0]), Output("abc", [1, 2, 3], [-1.0])]
    metrics = require_same("runtime", [TRAINED] * 2, exported)
    assert metrics == {"samples": 2, "identical": 1, "difference": pytest.approx(0.01)}
