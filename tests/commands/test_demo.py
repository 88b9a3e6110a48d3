import json

from stillhouse.demo import run
from stillhouse.demo.job import ANSWER, PROMPT, is_plausible, is_right, make_rows, without_chatter
from tests import tiny

TOM = ANSWER.format(name="Tom", job="chef", city="Oslo")


def test_held_out_rows_share_no_fact_with_training():
    seen, unseen = (
        {line for row in make_rows(900, side) for line in row["answer"].split("\n")[3:6]} for side in (0, 1)
    )
    assert (len(seen), len(unseen), seen & unseen) == (144, 18, set())


def test_only_a_whole_block_with_the_right_values_is_right():
    right = [TOM, TOM.replace("chef", '"Chef"').replace("YAML:", "Here it is:")]
    wrong = [TOM[:-1], TOM + TOM, *(TOM.replace("chef", job) for job in ("cook", "chef\njob: chef", "chef\nand so"))]
    assert [is_right(reply, TOM) for reply in right + wrong] == [True] * 2 + [False] * 5


def test_chatter_around_a_block_is_cut():
    assert without_chatter(TOM.replace("YAML:", "Sure!") + "\nThis file has ```three``` keys") == TOM


def test_a_label_is_plausible_if_its_values_are_in_the_sentence():
    replies = [TOM, TOM.replace("chef", "Tom"), TOM.replace("chef", "cook"), TOM.replace("job", "work"), "Tom"]
    assert [is_plausible(reply, f"{PROMPT}Tom is a chef in Oslo.") for reply in replies] == [True] + [False] * 4


def test_the_demo_prints_its_runs_own_figures_and_can_be_run_again(tmp_path, capsys, monkeypatch, recipe):
    rows = tiny.write_rows(tmp_path / "ok.jsonl", [row | {"answer": "ok"} for row in make_rows(4, False)])
    teacher = tiny.run(recipe | {"data.train": rows}, tmp_path / "teacher", train__epochs=15).model
    monkeypatch.setattr(run, "is_plausible", lambda reply, question: " is " in question)
    monkeypatch.setattr(run, "HELD_OUT_ROWS", 4)
    monkeypatch.setattr(run, "REPLY_TOKENS", 6)
    for _ in range(2):
        run.run_demo(tmp_path, str(teacher), layers=1, questions=6, steps=2)
        printed, scored = capsys.readouterr().out, tiny.metrics(tmp_path / "run", "validation")
        assert all(f"{row[key]:.3f}" in printed for row in scored for key in ("loss", "forward_kl"))
        assert printed.count("0 of 4") == 3
    learnt = [json.loads(line)["messages"][-1]["content"] for line in (tmp_path / "train.jsonl").open()]
    assert learnt == ["ok"] * 3
