"""From rows to a model that transformers loads, and the commands that use it."""

import json
import logging

import numpy as np
import pytest
import torch
import yaml
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import stillhouse
from stillhouse import InputError
from stillhouse.commands.use import predictions
from stillhouse.models.embedding import Embedding, write_embedding
from stillhouse.tasks.heads.holdout import stratified
from stillhouse.tasks.text.predicting import Decoding
from tests import tiny
from tests.tasks.heads import tiny_heads
from tests.tasks.heads.tiny_heads import classes, named, save_encoder

LEARNS = {"train.epochs": 12, "train.batch_size": 16, "optim.lr": 5e-3, "train.eval_every": 100}
BRIEFLY = {"train.max_steps": 2, "train.batch_size": 4}
UNTRAINED = {"train.max_steps": 1, "optim.lr": 0}


def fields(model, *inputs):
    return [answer.fields for _, answer in predictions(model, inputs, [], 1, Decoding())]


def recipe_of(result):
    return yaml.safe_load((result.output / "recipe.yaml").read_text())


def test_a_classifier_from_a_csv_file_with_its_own_column_names(run, tmp_path, caplog, reports):
    caplog.set_level(logging.INFO)
    for name, rows in {"train": classes(120), "test": [*classes(14, 1), {"text": "<b>cat", "label": "place"}]}.items():
        lines = [f"{row['text']};{row['label']}" for row in rows]
        (tmp_path / f"{name}.csv").write_text("\n".join(["Utterance;Intent", *lines]))
    result = run(tmp_path / "train.csv", **LEARNS, data__validation=str(tmp_path / "test.csv"))
    assert "model.head=classify" in caplog.text

    scores = stillhouse.evaluate(result.output, tmp_path / "test.csv")
    assert scores["accuracy"] == result.after["validation"]["accuracy"] == 14 / 15
    assert scores["baseline_accuracy"] == 5 / 15 and scores["confusion"]["place"] == {"animal": 1, "place": 4}
    assert [(one["line"], one["reference"]) for one in scores["mistakes"]] == [(16, "place")]

    theirs = pipeline("text-classification", str(result.model), top_k=None)(["we saw Rome"])[0]
    assert stillhouse.predict(result.output, "we saw Rome") == [theirs[0]["label"]] == ["place"]
    ours = fields(result.output, "we saw Rome")[0]["probabilities"]
    assert ours == pytest.approx({one["label"]: one["score"] for one in theirs}, rel=1e-3)
    assert stillhouse.predict(result.output, str(tmp_path / "test.csv"))[:3] == ["animal", "colour", "place"]

    page = (result.output / "report.html").read_text()
    assert "Confusion matrix" in page and "&lt;b&gt;cat" in page and "<b>cat" not in page and "lacks" not in page
    assert "pipeline_tag: text-classification" in (result.model / "README.md").read_text()


def test_a_sentence_encoder_is_classified_by_its_mean_and_starts_from_a_regression(run, tmp_path):
    folder = save_encoder(tmp_path / "encoder", AutoModel)
    write_embedding(Embedding(), 32, tmp_path / "encoder")
    validation = tiny.write_rows(tmp_path / "validation.jsonl", classes(90))
    result = run(classes(90), model__name=folder, data__validation=validation, train__max_steps=1, optim__lr=0)
    assert result.before["validation"]["accuracy"] > 0.9

    inputs = AutoTokenizer.from_pretrained(folder)(["a cat", "we saw the red Rome"], padding=True, return_tensors="pt")
    means = (AutoModel.from_pretrained(folder)(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
    firsts = AutoModelForSequenceClassification.from_pretrained(result.model).bert(**inputs)[0][:, 0]
    assert torch.cosine_similarity(means, firsts).min() > 0.999


def test_a_class_without_rows_is_known_by_its_name(run, tmp_path):
    folder = save_encoder(tmp_path / "encoder", AutoModel)
    write_embedding(Embedding(), 32, tmp_path / "encoder")
    rows = [{"text": text, "label": text[2:]} for text in ("a cat", "a dog")]
    result = run(rows, model__name=folder, head__labels=["cat", "dog", "red_Rome"], **UNTRAINED)
    assert stillhouse.predict(result.output, ["a cat", "red Rome"]) == ["cat", "red_Rome"]


def test_a_regressor_answers_in_the_labels_own_units(run, student, tmp_path):
    validation = tiny.write_rows(tmp_path / "validation.jsonl", rows := tiny_heads.numbers(12, 1))
    result = run(tiny_heads.numbers(180), **LEARNS, data__validation=validation, train__best_by="rmse")
    scores = stillhouse.evaluate(result.output, validation)
    assert scores["rmse"] < 0.3 * scores["baseline_rmse"]
    assert [scores["rmse"], scores["loss"]] == pytest.approx(
        [result.after["validation"][k] for k in ("rmse", "loss")], 1e-3
    )
    found = pipeline("text-classification", str(result.model))([row["text"] for row in rows])
    errors = [one["score"] - row["score"] for one, row in zip(found, rows, strict=True)]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(scores["rmse"], rel=1e-3)

    later = run(rows, "later", model__name=str(result.model), data__validation=validation, **BRIEFLY)
    assert later.before["validation"]["rmse"] == pytest.approx(scores["rmse"], rel=1e-3)
    causal = run(rows, "causal", model__name=student, data__validation=validation, lora__rank=2, **BRIEFLY)
    assert stillhouse.evaluate(causal.output, validation)["rmse"] == pytest.approx(
        causal.after["validation"]["rmse"], 1e-3
    )


def test_a_tagger_from_conll_finds_entities_in_a_text_over_its_limit(run, tmp_path):
    lines = ["\n".join(map("\t".join, zip(*row.values(), strict=True))) for row in tiny_heads.tags(48)]
    (data := tmp_path / "train.conll").write_text("\n\n".join(lines))
    result = run(data, **LEARNS, data__max_length=12)
    assert stillhouse.evaluate(result.output, data)["f1"] == 1
    assert stillhouse.predict(result.output, "we saw Rome") == ["we saw [Rome](place)"]
    theirs = pipeline("token-classification", str(result.model), aggregation_strategy="first")("we saw Rome")
    assert [(one["entity_group"], one["start"], one["end"]) for one in theirs] == [("place", 7, 11)]
    entities = fields(result.output, "we saw a cat near the  Oslo " * 4)[0]["entities"]
    assert [(one["start"], one["text"]) for one in entities][-2:] == [(93, "cat"), (107, "Oslo")]


def test_several_labels_as_lists_cells_or_columns_are_the_same(run):
    rows, names = tiny_heads.label_sets(12), ["animal", "colour", "near", "place"]
    joined = [{"text": row["text"], "labels": "|".join(row["labels"])} for row in rows]
    flags = [{"text": row["text"]} | {name: int(name in row["labels"]) for name in names} for row in rows]
    curves = [
        tiny.curve(run(rows, "lists", **BRIEFLY).output),
        tiny.curve(run(joined, "cells", head__separator="|", **BRIEFLY).output),
        tiny.curve(run(flags, "columns", model__head="classify", head__labels=names, **BRIEFLY).output),
    ]
    assert curves[0] == curves[1] == curves[2]
    with pytest.raises(InputError, match=r"head\.separator='\|'"):
        run([*joined, {"text": "near", "labels": "near"}], "unsaid")


@pytest.mark.parametrize("rows", [tiny_heads.pairs, tiny_heads.queries])
def test_an_embedding_model_loads_in_sentence_transformers(run, tmp_path, rows):
    library = pytest.importorskip("sentence_transformers")
    validation = tiny.write_rows(tmp_path / "validation.jsonl", rows(30))
    result = run(rows(30), **LEARNS, model__head="embed", data__validation=validation)
    metric = recipe_of(result)["train"]["best_by"]
    assert metric == {tiny_heads.pairs: "spearman", tiny_heads.queries: "ndcg_10"}[rows]
    scores = stillhouse.evaluate(result.output, validation)
    assert scores[metric] > max(result.before["validation"][metric], scores[f"baseline_{metric}"])
    texts = ["a cat", "we saw the red Rome"]
    ours = np.array([one["embedding"] for one in fields(result.output, *texts)])
    assert ours == pytest.approx(library.SentenceTransformer(str(result.model)).encode(texts), abs=1e-5)


def test_lora_trains_the_head_too_and_peft_loads_it(run, tmp_path):
    validation = tiny.write_rows(tmp_path / "validation.jsonl", classes(9))
    result = run(classes(9), lora__rank=2, data__validation=validation, **BRIEFLY)
    assert stillhouse.evaluate(result.output, validation)["loss"] == pytest.approx(result.after["validation"]["loss"])
    model = AutoPeftModelForSequenceClassification.from_pretrained(result.model, num_labels=3).eval()
    theirs = model(**AutoTokenizer.from_pretrained(result.model)("a cat", return_tensors="pt")).logits.softmax(-1)[0]
    ours = fields(result.output, "a cat")[0]["probabilities"]
    assert [ours[name] for name in tiny_heads.TOPICS] == pytest.approx(theirs.tolist(), rel=1e-3)
    stillhouse.export(result.output, format="merged", output=tmp_path / "merged")
    assert fields(tmp_path / "merged", "a cat")[0]["probabilities"] == pytest.approx(ours, rel=1e-3)


def test_a_student_learns_from_unlabelled_lines_through_the_cache_or_from_written_labels(run, student, tmp_path):
    teacher = run(classes(90), "teacher", **LEARNS)
    (lines := tmp_path / "lines.txt").write_text("\n".join(row["text"] for row in classes(90, 2)))
    test = tiny.write_rows(tmp_path / "test.jsonl", classes(30, 1))
    keys = {"model.name": student, "teacher.name": str(teacher.model)}
    keys["data.train"] = [tiny.write_rows(tmp_path / "seed.jsonl", classes(3)), str(lines)]
    first = run(classes(3), "first", **keys | BRIEFLY)
    again = run(classes(3), "again", **keys | BRIEFLY, cache__enabled=False)
    assert tiny.curve(first.output) == pytest.approx(tiny.curve(again.output), rel=1e-3)
    alone = run(lines, "alone", teacher__name=str(teacher.model), **LEARNS, data__validation_share=0.1)
    assert "accuracy" not in alone.after["held_out"] and stillhouse.evaluate(alone.output, test)["accuracy"] > 0.9

    assert stillhouse.label(teacher.output, lines, output=tmp_path / "labelled.jsonl")["kept"] == 90
    row = json.loads((tmp_path / "labelled.jsonl").read_text().splitlines()[0])
    assert row["label"] == "animal" and sum(row["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    assert stillhouse.evaluate(run(tmp_path / "labelled.jsonl", **LEARNS).output, test)["accuracy"] > 0.9


def test_a_resumed_run_is_the_unbroken_one(run):
    keys = {"train.batch_size": 4, "optim.schedule": "constant", "optim.warmup": 0}
    keys |= {"model.config.hidden_dropout_prob": 0.1}
    whole = run(tiny_heads.numbers(10), "whole", train__max_steps=4, **keys)
    part = run(tiny_heads.numbers(10), train__max_steps=2, **keys)
    stillhouse.train(part.output / "recipe.yaml", {"train.max_steps": 4})
    tiny.assert_same_run(whole.output, part.output)


def test_a_language_run_on_labelled_rows_stays_one(run):
    first = run(classes(8), model__head="language", **BRIEFLY)
    recipe = recipe_of(first)
    del recipe["model"]["head"], recipe["head"]  # as it was stored before there were heads
    (first.output / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert run(classes(8), train__max_steps=3, train__batch_size=4).steps == 3
    pretrained = run(classes(8), "pretrained", data__mode="pretrain", **BRIEFLY)
    for result in (first, pretrained):
        assert json.loads((result.model / "config.json").read_text())["architectures"] == ["BertForMaskedLM"]


def test_odd_labels_are_reported(run, tmp_path, caplog):
    rows = [*classes(9), {"text": "a dog", "label": "animl"}, {"text": "A  dog", "label": "animal"}, {"text": "of"}]
    validation = tiny.write_rows(tmp_path / "validation.jsonl", [*classes(3, 1), {"text": "a", "label": "new"}])
    result = run(rows, data__validation=validation, **BRIEFLY)
    for words in (
        "Only one training row has the label 'animl'",
        "two different labels",
        "'new', which the model lacks",
    ):
        assert words in caplog.text
    assert "1 rows without a label" in caplog.text
    assert result.after["validation"]["per_class"]["new"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}


def test_the_settings_and_the_held_out_rows_follow_from_the_data(run, caplog):
    few = run(classes(15), "few", data__validation_share=None, train__max_steps=1)
    assert not few.after and "too few labelled rows" in caplog.text
    result = run(classes(300), data__validation_share=None, train__max_steps=1)
    assert "are held out, so their scores are rough" in caplog.text
    supports = [one["support"] for one in result.after["held_out"]["per_class"].values()]
    assert len(supports) == 3 and max(supports) <= 7
    recipe = recipe_of(result)
    assert (recipe["train"]["batch_size"], recipe["train"]["best_by"], recipe["optim"]["lr"]) == (16, "accuracy", 1e-3)


def test_holding_out_takes_each_class_alike_and_never_its_last_row():
    strata = np.repeat([0, 1, 2, -1], [80, 20, 1, 50])
    held = stratified(np.random.default_rng(0).permutation(151), strata, 0.2)
    assert [held[strata == kind].sum() for kind in (0, 1, 2, -1)] == [16, 4, 0, 0]


def test_numbers_count_into_the_names_of_the_model(run, tmp_path):
    folder = save_encoder(tmp_path / "named", AutoModelForSequenceClassification, **named(["z", "y", "x"]))
    rows = [{"text": row["text"], "label": number % 3} for number, row in enumerate(classes(6))]
    result = run(rows, model__name=folder, train__max_steps=1, optim__lr=0)
    assert recipe_of(result)["head"]["labels"] == ["z", "y", "x"]
    assert fields(result.output, "a cat") == fields(folder, "a cat")


def test_numbers_take_the_names_that_datasets_stored(run, tmp_path):
    library = pytest.importorskip("datasets")
    rows = [{"text": row["text"], "label": number % 3} for number, row in enumerate(classes(6))]
    table = library.Dataset.from_list(rows).cast_column("label", library.ClassLabel(names=["z", "y", "x"]))
    table.to_parquet(tmp_path / "classes.parquet")
    result = run(tmp_path / "classes.parquet", train__max_steps=1)
    assert recipe_of(result)["head"]["labels"] == ["z", "y", "x"]
    assert stillhouse.train(result.output / "recipe.yaml", {"train.max_steps": 2}).steps == 2

    tags = library.List(library.ClassLabel(names=["O", "B-place"]))
    table = library.Dataset.from_list([{"tokens": ["saw", "Rome"], "ner_tags": [0, 1]}] * 2)
    table.cast_column("ner_tags", tags).save_to_disk(tmp_path / "tags")
    assert recipe_of(run(tmp_path / "tags", "tagger", train__max_steps=1))["head"]["labels"] == ["O", "B-place"]


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "modernbert"])
def test_other_encoders_classify_by_their_mean_in_transformers_too(run, tmp_path, kind):
    own = {"distilbert": {"hidden_dim": 48}, "modernbert": {"cls_token_id": 2, "sep_token_id": 3}}.get(kind, {})
    folder = save_encoder(tmp_path / kind, kind=kind, bos_token_id=2, eos_token_id=3, **own)
    validation = tiny.write_rows(tmp_path / "validation.jsonl", rows := classes(30))
    result = run(rows, model__name=folder, head__pooling="mean", data__validation=validation, **UNTRAINED)
    found = pipeline("text-classification", str(result.model))([row["text"] for row in rows])
    right = [one["label"] == row["label"] for one, row in zip(found, rows, strict=True)]
    assert np.mean(right) == result.after["validation"]["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"text": "a cat"}] * 3, {"model.head": "classify"}, "has no labels"),
        (classes(9)[::3], {}, "Add rows of another class"),
        (classes(6), {"loss.class_weights": {"anmal": 2}}, "no class 'anmal'"),
        (classes(6), {"head.labels": ["animal", "place"]}, "lacks the label 'colour'"),
        (classes(6), {"head.mean": 3}, "does not apply to a classifier"),
        (classes(6), {"teacher.name": "bert"}, "is not a classifier"),
        (classes(6), {"model.head": "regress"}, "not a finite number"),
    ],
)
def test_refusals(run, bert, rows, keys, message):
    with pytest.raises(InputError, match=message):
        run(rows, **{key: bert if value == "bert" else value for key, value in keys.items()})


def test_check_shows_the_labels(bert, tmp_path):
    data = tiny.write_rows(tmp_path / "train.jsonl", classes(12))
    found = stillhouse.check({"model.name": bert, "data.train": data, "output": str(tmp_path / "run")})
    assert found["examples"][0]["spans"][-1]["text"] in tiny_heads.TOPICS


def test_without_dropout_a_run_equals_one_whose_rates_are_zero_and_its_model_keeps_them(run):
    def trained(output, rate, **keys):
        rates = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
        return run(classes(12), output, model__config=rates, **BRIEFLY, **keys)

    off, zero, on = trained("off", 0.3, model__dropout=False), trained("zero", 0.0), trained("on", 0.3)
    assert tiny.curve(off.output) == tiny.curve(zero.output) != tiny.curve(on.output)
    assert json.loads((off.model / "config.json").read_text())["hidden_dropout_prob"] == 0.3
