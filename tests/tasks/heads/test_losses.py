"""Each head's loss and gradient norm, against an independent answer, and over micro-batches and ranks."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from stillhouse import InputError
from stillhouse.models.embedding import Embedding, write_embedding
from tests import tiny
from tests.ranks import assert_engines_agree
from tests.tasks.heads import tiny_heads
from tests.tasks.heads.tiny_heads import TOPICS, named, save_encoder

CLASSES, TAGS = list(TOPICS), ["O", *(f"B-{topic}" for topic in TOPICS)]
ONE_STEP = {"train.max_steps": 1, "train.batch_size": 7, "optim.lr": 0}


def assert_first_step(result, model, loss):
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    assert tiny.curve(result.output) == pytest.approx([loss.item(), norm.item()], rel=2e-4)


def encoded(folder, *texts, **options):
    return AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt", **options)


def loaded(result, auto_class=AutoModelForSequenceClassification):
    """At a learning rate of 0, the saved model is the one of the first step."""
    return auto_class.from_pretrained(result.model).eval()


@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_a_classifiers_loss_is_the_models_own(run, bert, student, causal, micro):
    rows = tiny_heads.classes(7)
    keys = {"model.name": student if causal else bert, "head.init": "random", "train.micro_batch_size": micro}
    model = loaded(result := run(rows, **ONE_STEP | keys))
    labels = torch.tensor([CLASSES.index(row["label"]) for row in rows])
    assert_first_step(result, model, model(**encoded(result.model, [row["text"] for row in rows]), labels=labels).loss)


def test_checkpointing_and_padding_change_nothing(run):
    keys = ONE_STEP | {"train.max_steps": 2, "head.init": "random"}  # a fitted head would magnify the rounding
    plain = run(tiny_heads.classes(14), "plain", **keys, model__attention="sdpa")
    unpadded = run(tiny_heads.classes(14), **keys, train__gradient_checkpointing=True)
    assert tiny.curve(unpadded.output) == pytest.approx(tiny.curve(plain.output), rel=2e-4)


def test_several_labels_loss_is_the_models_own(run):
    rows = tiny_heads.label_sets(7)
    model = loaded(result := run(rows, **ONE_STEP, head__init="random", train__micro_batch_size=3))
    labels = torch.tensor([[float(name in row["labels"]) for name in model.config.label2id] for row in rows])
    assert_first_step(result, model, model(**encoded(result.model, [row["text"] for row in rows]), labels=labels).loss)


def test_a_regressors_loss_is_the_models_own_on_standardised_pairs(run):
    rows = tiny_heads.pairs(7)
    model = loaded(result := run(rows, **ONE_STEP, head__init="random", train__micro_batch_size=3))
    scores = torch.tensor([row["score"] for row in rows])
    mean, std = scores.mean(), scores.std(correction=0)
    model.classifier.weight.data /= std
    model.classifier.bias.data = (model.classifier.bias.data - mean) / std
    inputs = encoded(result.model, *([row[name] for row in rows] for name in ("sentence1", "sentence2")))
    assert_first_step(result, model, model(**inputs, labels=(scores - mean) / std).loss)


def test_a_taggers_loss_is_the_models_own_on_first_pieces(run):
    rows = tiny_heads.tags(7)
    result = run(rows, **ONE_STEP, head__init="random", train__micro_batch_size=3)
    model = loaded(result, AutoModelForTokenClassification)
    inputs = encoded(result.model, [row["tokens"] for row in rows], is_split_into_words=True)
    labels = torch.full_like(inputs["input_ids"], -100)
    for number, row in enumerate(rows):
        for word, tag in enumerate(row["tags"]):
            labels[number, inputs.word_to_tokens(number, word).start] = model.config.label2id[tag]
    assert_first_step(result, model, model(**inputs, labels=labels).loss)


def test_focal_loss_class_weights_and_a_teacher_with_another_tokenizer_and_order(run, student, tmp_path):
    """The last three rows have no label, and get the divergence alone."""
    folder = save_encoder(tmp_path / "teacher", AutoModelForSequenceClassification, **named(CLASSES[::-1]))
    rows = tiny_heads.classes(7)
    rows[4:] = [{"text": row["text"]} for row in rows[4:]]
    keys = {"model.name": student, "teacher.name": folder, "head.labels": CLASSES, "head.init": "random"}
    keys |= {"loss.focal": 2, "loss.class_weights": {"colour": 3}, "loss.temperature": 2}
    model, texts = loaded(result := run(rows, **ONE_STEP | keys)), [row["text"] for row in rows]
    logits = model(**encoded(result.model, texts)).logits
    teacher_logits = AutoModelForSequenceClassification.from_pretrained(folder)(
        **encoded(folder, texts)
    ).logits.detach()
    q = logits.softmax(-1)[range(4), [0, 1, 2, 0]]
    focal = -(torch.tensor([1, 3, 1, 1]) * (1 - q) ** 2 * q.log()).sum()
    kl = functional.kl_div((logits / 2).log_softmax(-1), (teacher_logits.flip(1) / 2).softmax(-1), reduction="sum")
    assert_first_step(result, model, (focal + 4 * kl) / 7)


def test_probabilities_in_a_row_are_its_target_unless_its_label_was_corrected(run):
    rows = tiny_heads.classes(7)
    rows[0]["probabilities"] = rows[1]["probabilities"] = {"animal": 0.7, "place": 0.3}
    model = loaded(result := run(rows, **ONE_STEP, head__init="random"))
    targets = torch.eye(3)[[0, 1, 2, 0, 1, 2, 0]]
    targets[0] = torch.tensor([0.7, 0, 0.3])
    logits = model(**encoded(result.model, [row["text"] for row in rows])).logits
    assert_first_step(result, model, functional.cross_entropy(logits, targets))


def vectors(model, folder, texts):
    inputs = encoded(folder, texts)
    mask = inputs["attention_mask"][..., None]
    return functional.normalize((model(**inputs).last_hidden_state * mask).sum(1))


def embedder(folder, **changes):
    save_encoder(folder, AutoModel, seed=1, **changes)
    write_embedding(Embedding(), 32, folder)
    return str(folder)


@pytest.mark.parametrize("micro", [None, 2])
def test_the_contrastive_loss_has_the_whole_updates_negatives(run, micro):
    """The first two queries share their passage, which is then no negative for either."""
    rows = tiny_heads.queries(7)
    rows[1]["passage"] = rows[0]["passage"]
    model = loaded(result := run(rows, **ONE_STEP, train__micro_batch_size=micro), AutoModel)
    queries, passages = (vectors(model, result.model, [row[name] for row in rows]) for name in ("query", "passage"))
    copies = torch.zeros(7, 7)
    copies[0, 1] = copies[1, 0] = -torch.inf
    assert_first_step(result, model, functional.cross_entropy(20 * queries @ passages.T + copies, torch.arange(7)))


def test_scored_pairs_follow_their_scores_and_their_teacher(run, tmp_path):
    rows, folder = tiny_heads.pairs(7), embedder(tmp_path / "teacher")
    model = loaded(result := run(rows, **ONE_STEP, teacher__name=folder, train__micro_batch_size=3), AutoModel)
    texts = [row[name] for name in ("sentence1", "sentence2") for row in rows]
    ours, theirs = vectors(model, folder, texts), vectors(AutoModel.from_pretrained(folder), folder, texts).detach()
    cosines, teacher_cosines = ((one[:7] * one[7:]).sum(1) for one in (ours, theirs))
    model.projection = torch.nn.Linear(32, 32)
    model.projection.weight.data, model.projection.bias.data = torch.eye(32), torch.zeros(32)
    matching = functional.mse_loss(model.projection(32**0.5 * ours), 32**0.5 * theirs)
    scores = torch.tensor([float(row["score"] > 1) for row in rows])
    assert_first_step(
        result, model, functional.mse_loss(cosines, scores) + functional.mse_loss(cosines, teacher_cosines) + matching
    )


@pytest.mark.parametrize(
    ("rows", "teacher", "engines"),
    [
        (tiny_heads.classes, (AutoModelForSequenceClassification, named(CLASSES)), ["ddp", "zero3"]),
        (tiny_heads.label_sets, None, ["ddp"]),
        (tiny_heads.numbers, (AutoModelForSequenceClassification, {"num_labels": 1}), ["fsdp"]),
        (tiny_heads.tags, (AutoModelForTokenClassification, named(TAGS)), ["zero2"]),
        (tiny_heads.queries, embedder, ["ddp", "fsdp"]),
    ],
)
def test_two_ranks_follow_one_process(bert, tmp_path, rows, teacher, engines):
    """The last update has one row, so one rank has none."""
    recipe = {"model.name": bert, "data.train": tiny.write_rows(tmp_path / "train.jsonl", rows(13))}
    recipe |= {"train.batch_size": 6, "train.epochs": 1, "train.micro_batch_size": 2, "engine.device": "cpu"}
    recipe |= {"data.validation_share": 0, "optim.lr": 1e-3}
    if teacher is embedder:
        recipe["teacher.name"] = embedder(tmp_path / "teacher", hidden_size=48)
    else:
        recipe["head.init"] = "random"
        if teacher:
            recipe["teacher.name"] = save_encoder(tmp_path / "teacher", teacher[0], seed=1, **teacher[1])
    assert_engines_agree(recipe, tmp_path, engines, tolerance=1e-4)


def test_a_term_of_another_kind_of_model_is_refused(recipe, tmp_path):
    for name in ("mse", "mse_distill", "bce", "binary_distill", "soft_ce", "cosine", "contrastive_distill"):
        with pytest.raises(InputError, match=rf"loss\.terms\.{name} is for model\.head"):
            tiny.run(recipe | {"loss.terms": {name: 1}}, tmp_path / "run")
    data = tiny.write_rows(tmp_path / "classes.jsonl", tiny_heads.classes(9))
    keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert"), "data.train": data, "loss.terms": {"bce": 1}}
    with pytest.raises(InputError, match="terms are ce"):
        tiny.run(keys, tmp_path / "run")
