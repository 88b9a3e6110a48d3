import json

from stillhouse.demo.job import is_right, make_rows
from stillhouse.demo.run import run_demo
from tests import tiny


def test_held_out_rows_share_no_fact_with_training():
    seen, unseen = ({v for row in make_rows(300, side) for v in json.loads(row["answer"]).values()} for side in (0, 1))
    assert (len(seen), len(unseen), seen & unseen) == (42, 18, set())


def test_only_whole_valid_json_is_right():
    replies = ['{"job":"Chef"}', '{"job": "chef",}', '{"job": "chef", "job": "chef"}', 'JSON: {"job": "chef"}']
    assert [is_right(reply, '{"job": "chef"}') for reply in replies] == [True, False, False, False]


def test_the_demo_prints_its_runs_own_figures(tmp_path, capsys, student, teacher):
    run_demo(tmp_path, teacher, student, rows=8)
    printed, scored = capsys.readouterr().out, tiny.metrics(tmp_path / "run", "validation")
    assert all(f"{row[key]:.3f}" in printed for row in scored for key in ("loss", "forward_kl"))
    assert printed.count("0 of 16") == 3
