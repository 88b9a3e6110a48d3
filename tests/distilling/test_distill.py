"""`distill` from end to end on tiny models."""

import json
from pathlib import Path

import pytest
from transformers import pipeline
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError, Interrupted
from stillhouse.cli import app
from stillhouse.commands.distill import judging
from stillhouse.commands.distill import student as learning
from stillhouse.commands.distill import teacher as teaching
from tests import tiny, tiny_rna
from tests.labelling.test_text import read
from tests.served.mock import asked, closed_port, serving
from tests.tasks.heads import tiny_heads

QUICK = {"train.max_steps": 2, "engine.device": "cpu"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_heads.save_encoder(tmp_path_factory.mktemp("bert"))


def topic_of(text):
    return next(topic for topic, words in tiny_heads.TOPICS.items() if {*words} & {*text.split()})


def test_a_classifier_ships_and_a_stop_at_any_stage_repeats_no_work(bert, tmp_path, monkeypatch):
    done = []

    def stopping(module, name):
        """Each call is first stopped, as by a signal."""
        work, stopped = getattr(module, name), set()

        def call(*arguments, **options):
            key = name, str(options.get("output") or options.get("predictions") or arguments[0]["output"])
            if key not in stopped:
                stopped.add(key)
                raise Interrupted("stopped", 2)
            done.append(key)
            return work(*arguments, **options)

        monkeypatch.setattr(module, name, call)

    for module, names in {teaching: ["train", "label"], learning: ["shrink", "train"], judging: ["evaluate"]}.items():
        for name in names:
            stopping(module, name)
    rows, inputs = tiny_heads.classes(150), [text for text, _ in tiny_heads.texts(60, seed=1)]
    test = tiny_heads.classes(90, seed=2)
    arguments = {"output": tmp_path / "job", "size": 0.8, "keep": 0.7, "inputs": inputs, "test": test}
    verdict = None
    while verdict is None:
        try:
            verdict = stillhouse.distill(bert, rows, {"train.max_steps": 30}, **arguments)
        except Interrupted:
            continue
    assert len(done) == len({*done}) == 10  # the teacher's two, shrink, three trials, two runs and their scores
    assert (verdict["verdict"], verdict["passed"], verdict["metric"]) == ("ship", True, "accuracy")
    assert verdict["parameters"] <= 0.8 * verdict["teacher_parameters"]
    assert verdict["baseline_score"] == pytest.approx(1 / 3) and verdict["undistilled_score"] is not None

    for model, name in {verdict["model"]: "score", str(tmp_path / "job/teacher/model"): "teacher_score"}.items():
        said = pipeline("text-classification", model)([row["text"] for row in test])
        right = sum(one["label"] == row["label"] for one, row in zip(said, test, strict=True))
        assert verdict[name] == pytest.approx(right / len(test))
    seen = {
        row["text"] for name in ("given", "inputs", "validation") for row in read(tmp_path / f"job/rows/{name}.jsonl")
    }
    assert not seen & {row["text"] for row in test}
    assert stillhouse.predict(tmp_path / "job", "we saw a cat") == ["animal"]
    with pytest.raises(InputError, match=r"--size: '0.8', now '0.5'"):
        stillhouse.distill(bert, rows, {"train.max_steps": 30}, **arguments | {"size": 0.5})


def test_a_damaged_student_is_not_yet_and_a_served_teacher_never_sees_an_answer(student, tmp_path):
    rows = [{"prompt": text, "completion": topic} for text, topic in tiny_heads.texts(40)]
    inputs = [text for text, _ in tiny_heads.texts(12, seed=1)]
    with serving(lambda body: topic_of(asked(body).rpartition("\n")[2])) as server:
        keys = QUICK | {"teacher.url": server.url, "teacher.prompt": "Name the topic.", "optim.lr": 0}
        arguments = {"output": tmp_path / "job", "student": student, "test": rows, "max_new_tokens": 8}
        verdict = stillhouse.distill("big", inputs, keys, **arguments)
        paid = len(server.requests)
        assert stillhouse.distill("big", inputs, keys, **arguments) == verdict and len(server.requests) == paid
    assert (verdict["verdict"], verdict["passed"], verdict["teacher_score"]) == ("not yet", False, 1)
    assert verdict["kept"] == 0 and "--inputs" in verdict["remedy"]
    assert all(len(body["messages"]) == 1 for body in server.requests)
    assert "Name the topic" not in (tmp_path / "job/labelled/inputs.jsonl").read_text()


def test_a_served_teacher_names_the_classes_for_a_classifier(bert, tmp_path):
    texts = [text for text, _ in tiny_heads.texts(200)]
    with serving(lambda body: topic_of(asked(body).rpartition("\n")[2])) as server:
        keys, choices = {"teacher.url": server.url, "optim.lr": 3e-3}, list(tiny_heads.TOPICS)
        verdict = stillhouse.distill("big", texts, keys, output=tmp_path / "job", student=bert, choices=choices)
    assert (verdict["against"], verdict["metric"], verdict["teacher_score"]) == ("teacher", "accuracy", 1)
    assert verdict["score"] == verdict["kept"] > 0.9


def test_a_wrong_address_shows_before_any_training(teacher, student, tmp_path):
    with closed_port() as url:
        with pytest.raises(InputError, match=r"^teacher\.url: cannot connect"):
            stillhouse.distill("big", tiny.sums(10), {"teacher.url": url}, output=tmp_path / "a", student=student)
        with pytest.raises(InputError, match=r"^--judge-url: cannot connect"):
            stillhouse.distill(teacher, tiny.sums(10), output=tmp_path / "b", judge="j", judge_url=url)
    assert not list(tmp_path.glob("*/student"))


def test_ten_rows_are_too_few_to_tell(teacher, tmp_path):
    data = tiny.write_rows(tmp_path / "ten.jsonl", tiny.sums(10))
    words = ["distill", teacher, data, "--output", str(tmp_path / "job"), "--size", "0.8", "--max-new-tokens", "4"]
    words += ["--prompt", "Add.", "train.max_steps=2"]
    assert json.loads(CliRunner().invoke(app, [*words, "--plan", "--json"]).stdout)["rows"]["test"] == 2
    assert not (tmp_path / "job").exists()
    shown = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    assert "Too few rows to tell." in shown and "Student, not distilled" in shown
    assert json.loads((tmp_path / "job/verdict.json").read_text())["passed"] is False


def test_an_embedding_model_from_bare_sentences_and_an_rna_model(bert, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny_heads.pairs(12))
    keys = {"model.name": bert, "model.head": "embed", "data.train": pairs, "data.validation_share": 0}
    model = tiny.run(QUICK | keys, tmp_path / "teacher").model
    texts = [text for text, _ in tiny_heads.texts(60)]
    verdict = stillhouse.distill(model, texts, QUICK, output=tmp_path / "a", size=0.9)
    assert (verdict["metric"], verdict["against"]) == ("spearman", "teacher") and verdict["score"] > 0.9

    data = tiny_rna.write_fasta(Path(tmp_path / "rows.fa"), tiny_rna.sequences(20))
    keys = QUICK | {"model.config": tiny_rna.SHAPE}
    verdict = stillhouse.distill(
        tiny_rna.save(tmp_path / "rna"), data, keys, output=tmp_path / "b", student="rna-small"
    )
    assert (verdict["metric"], verdict["rows"]) == ("accuracy", 4)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"student": "x/y", "size": 0.5}, "Remove one"),
        ({"optim.rate": 1}, {}, "Unknown key"),
        ({"data.train": "x"}, {}, "the argument DATA"),
        ({"data.columns.prompt": "query"}, {}, "no column 'query'"),
        ({"loss.divergence": "kl"}, {}, "not one of"),
        ({}, {"examples": "missing.jsonl"}, "--examples: no such file"),
        ({}, {"size": "big"}, "--size"),
        ({}, {"keep": 97}, "--keep"),
        ({}, {"format": "onnx"}, "not for a text model"),
        ({"model.head": "classify"}, {}, "no training row has an answer"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(teacher, tmp_path, keys, options, message):
    with pytest.raises(InputError, match=message):
        stillhouse.distill(teacher, [f"question {n}" for n in range(9)], keys, output=tmp_path / "job", **options)
    assert not (tmp_path / "job").exists()


def test_a_served_teachers_key_does_not_go_to_the_judge(student, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "teachers-key")
    with serving(lambda _: "ok") as big, serving(lambda _: "tie") as judge:
        options = {"student": student, "max_new_tokens": 2, "judge": "j", "judge_url": judge.url}
        stillhouse.distill("big", tiny.sums(10), QUICK | {"teacher.url": big.url}, output=tmp_path / "job", **options)
    assert (big.api_keys, judge.api_keys) == ({"teachers-key"}, {"none"})
