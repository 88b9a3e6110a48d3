from benchmarks.gpu import tour_rows
from tests.devices.tour import COMMANDS


def test_a_crash_and_a_wrong_loss_each_fail_their_row():
    fine = dict.fromkeys(COMMANDS, "ok") | {"label": None, "first loss": 2.0}
    found = {"a": fine, "b": fine | {"first loss": 2.1}, "c": fine | {"eval": "Traceback\n  ...\nTypeError: float64\n"}}
    assert list(tour_rows(found, dict.fromkeys(found, fine))) == [
        ("a", True, "every command ran; first loss +0.00% from the CPU's"),
        ("b", False, "every command ran; first loss +5.00% from the CPU's"),
        ("c", False, "eval: TypeError: float64"),
    ]
