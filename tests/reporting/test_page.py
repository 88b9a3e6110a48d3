import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from huggingface_hub import ModelCard

import stillhouse
from stillhouse import InputError
from stillhouse.credentials import scrubber
from stillhouse.reporting.card import carry_card, write_card
from stillhouse.reporting.privacy import without_secrets
from stillhouse.reporting.record import read_findings, read_run, write_findings
from stillhouse.reporting.verdict import warnings
from tests import tiny
from tests.reporting.pages import MARKUP, TOKEN, Page, findings


@pytest.fixture
def copy(masked_run, tmp_path):
    return shutil.copytree(masked_run, tmp_path / "a" / masked_run.name)


def edit_metrics(run, change):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    tiny.write_rows(run / "metrics.jsonl", map(change, rows))


def test_the_verdict_has_the_metrics_figures_and_names_the_set_that_got_worse(text_run):
    page, rows = Page(text_run / "report.html"), tiny.metrics(text_run, "validation")
    best = min((row for row in rows if row["set"] == "sums" and row["step"]), key=lambda row: row["loss"])
    for label, row in (("Student before", rows[0]), ("Student after", best)):
        assert page.row(label)["Loss"] == f"{row['loss']:.3f}"
        assert page.row(label)["Token accuracy"] == f"{row['accuracy']:.1%}"
    assert page.row("Teacher")["Loss"] == f"{rows[0]['teacher_loss']:.3f}"
    old, new = (row["loss"] for row in rows if row["set"] != "sums" and row["step"] in (0, best["step"]))
    assert f"Training made “<b>$other$” worse: loss went from {old:.3f} to {new:.3f}." in page.text
    assert page.text.count("Training made") == 1


@pytest.mark.parametrize(("loss", "warned"), [(1.31, True), (1.29, False)])
def test_a_model_that_does_not_beat_a_trivial_guess_is_named(copy, loss, warned):
    edit_metrics(copy, lambda row: row | {"baseline_loss": 1.3, "loss": loss if row["step"] else 2.0})
    sentence = "On “validation” the model does not beat a trivial guess: its loss is 1.310, and the guess has 1.300."
    assert warnings(read_run(copy)) == [sentence] * warned


def test_it_has_every_curve_the_skipped_rows_and_the_recipe(text_run):
    page = Page(text_run / "report.html")
    titles = ("Cross-entropy term", "Distillation term", "TAID's t", "Learning rate", "Gradient norm", "by task")
    assert [title for title in (*titles, "Loss on sums", "sums: task odd") if title not in page.text] == []
    assert any(row[0].endswith("train.jsonl, line 21") and "no known layout" in row[1] for row in page.rows)
    assert ["loss.divergence", "taid"] in page.rows and ["optim.clip", "1.0"] in page.rows


def test_text_stays_text_and_tokens_stay_out(text_run):
    page = Page(text_run / "report.html")
    assert f"{MARKUP} [hidden] né 猫" in page.text and TOKEN not in page.text
    assert [file for file in text_run.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()] == []
    assert "script" not in {tag for tag, _ in page.tags}
    links = [value for _, named in page.tags for name, value in named.items() if name.endswith(("src", "href"))]
    assert links and all(link.startswith(("#", "data:")) for link in links)


def test_a_token_at_the_start_of_a_line_stays_out_of_the_reports_data(tmp_path):
    write_findings(tmp_path, {"samples": {"set": [{"input": [[f"key:\n{TOKEN}", ""]], "line": 3}]}})
    assert read_findings(tmp_path)["samples"] == {"set": [{"input": [["key:\n[hidden]", ""]], "line": 3}]}


def test_secrets_are_known_by_shape_by_key_and_by_environment(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    assert scrubber()("a 0123456789abcdef s3://me:pw@bucket") == "a [hidden] s3://[hidden]@bucket"
    settings = {"engine.deepspeed_config.comet.api_key": "abc", "text.max_new_tokens": 8, "model.name": "sk-model"}
    assert without_secrets(settings) == settings | {"engine.deepspeed_config.comet.api_key": "[hidden]"}


def test_runs_are_compared(masked_run, copy, tmp_path, monkeypatch):
    recipe = yaml.safe_load((copy / "recipe.yaml").read_text())
    recipe["optim"]["lr"] = 0.5
    (copy / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    edit_metrics(copy, lambda row: row | {"loss": 9.0} if row["step"] else row)
    monkeypatch.chdir(tmp_path)
    assert stillhouse.report([masked_run, copy]) == tmp_path / "comparison.html"
    page, name = Page(tmp_path / "comparison.html"), f"{tmp_path.name}/a/filled"
    assert page.row(name)["Loss"] == "9.000" and f"{name}: Training made" in page.text
    assert sum(row[0].startswith("Before") for row in page.rows) == 2  # once for the set, and once for speed
    assert ["optim.lr", "0.01", "0.5"] in page.rows


def test_the_command_writes_the_same_page_without_torch(copy):
    before = (copy / "report.html").read_bytes()
    (copy / "report.html").unlink()
    program = "import sys; sys.modules['torch'] = None; from stillhouse.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "report", copy], capture_output=True, text=True)
    assert done.stdout == f"{copy / 'report.html'}\n", done.stderr
    assert (copy / "report.html").read_bytes() == before


def test_a_long_run_in_progress_keeps_its_page_small_and_its_spike(copy):
    shutil.rmtree(copy / "model")
    (copy / "report.json").write_text(json.dumps(findings(copy) | {"finished": False, "steps": 30_000}))
    losses = {777: 400.0, 778: None}
    rows = [{"step": step, "split": "train", "loss": losses.get(step, 1 / step)} for step in range(1, 20_001)]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 200')
    page = Page(stillhouse.report(copy))
    assert (
        "has not finished: it is at step 20,000 of 30,000" in page.text
        and "400" in page.text.split("Training loss")[1][:60]
    )
    assert (copy / "report.html").stat().st_size < 100_000


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run.json", None, "is not a run"),
        ("recipe.yaml", None, "has not begun"),
        ("run.json", '{"version": 99}', "later stillhouse"),
        ("report.json", '{"version": 99}', "later stillhouse"),
        ("report.json", "[", "report.json is damaged"),
        ("report.json", '{"version": 1, "models": 3}', "not as a run writes it"),
        ("metrics.jsonl", '{"step": 1, "split": "train"}\n[]\n', "line 2 is damaged"),
        ("report.html", "<p>mine</p>", "would be lost"),
    ],
)
def test_bad_input_is_named(copy, file, content, message):
    (copy / file).unlink() if content is None else (copy / file).write_text(content)
    with pytest.raises(InputError, match=message):
        stillhouse.report(copy)


def test_the_output_must_be_an_html_file(copy):
    with pytest.raises(InputError, match="not the name of an HTML file"):
        stillhouse.report(copy, copy / "model")


def test_the_card_has_base_teacher_data_and_scores_and_no_local_path(text_run, vision_run, student, teacher):
    card = ModelCard.load(text_run / "model" / "README.md")
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    after = Page(text_run / "report.html").row("Student after")["Loss"]
    names = [os.path.basename(path) for path in (student, teacher)]  # noqa: PTH119
    for part in (
        f"| Base | {names[0]} |",
        f"| Teacher | {names[1]} |",
        "train.jsonl |",
        f"| Student after | {after} |",
    ):
        assert part in card.text
    assert "“\\<b\\>$other$” worse" in card.text and str(text_run.parents[1]) not in card.content
    assert ModelCard.load(vision_run / "model" / "README.md").data.library_name == "peft"


def test_an_export_takes_over_our_card_and_no_other(vision_run, tmp_path):
    (tmp_path / "theirs.md").write_text("---\nlicense: mit\n---\n# Theirs\n")
    carry_card(tmp_path / "theirs.md", tmp_path, "gguf")
    assert not (tmp_path / "README.md").exists()
    carry_card(vision_run / "model" / "README.md", tmp_path, "merged")
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "transformers" and "# seen\n\nA model trained" in card.text
    assert "| Teacher | wide |" in card.text and "A LoRA adapter" not in card.text


def test_the_card_links_to_what_is_on_the_hub(copy):
    run = read_run(copy)
    run.recipe = run.recipe.updated(
        {"model.name": "owner/base", "model.init": "pretrained", "data.train": "owner/rows"}
    )
    write_card(run, copy / "model")
    header = ModelCard.load(copy / "model" / "README.md").data
    assert (header.base_model, header.datasets) == ("owner/base", ["owner/rows"])


@pytest.mark.parametrize(("ours", "warned"), [(0.36, True), (0.34, False)])
def test_a_student_that_loops_is_named_whatever_its_loss(copy, ours, warned):
    findings = {"version": 1, "modality": "text"}
    (copy / "report.json").write_text(json.dumps(findings))
    edit_metrics(
        copy, lambda row: row | {"loss": 1 / (1 + row["step"]), "repetition": ours, "reference_repetition": 0.05}
    )
    assert ["The model loops" in text for text in warnings(read_run(copy))] == [True] * warned


def test_without_generated_scores_the_samples_show_a_loop(copy):
    looping, varied = "it is the same as " * 3 + "that one, and no other", "one two three four five six"
    step = read_run(copy).step
    models = {"after": {"outputs": {"validation": [[[looping, ""]]]}, "step": step}}
    findings = {"version": 1, "modality": "text", "samples": {"validation": [{"reference": [[varied, ""]]}]}}
    (copy / "report.json").write_text(json.dumps(findings | {"models": models}))
    assert "41% of the word 4-grams in its samples are repeats, against 0%" in warnings(read_run(copy))[0]
