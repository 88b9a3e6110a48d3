import json
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from tests import tiny
from tests.tasks.vision import tiny_vision


def own_processor(name):
    if "qwen" in name:
        return tiny_vision.qwen()[1]
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = processor.image_processor.do_resize = False
    return processor


def own_inputs(processor, row, folder):
    """The row as transformers alone would give it to the model, with labels on the replies."""
    names = row.get("images", [row["image"]] if "image" in row else [])
    turns = [turn["value"].removeprefix("<image>\n") for turn in row.get("conversations", [])]
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": text}]}
        for n, text in enumerate(turns or [row["question"], row["answer"]])
    ]
    messages[0]["content"][:0] = [{"type": "image"}] * len(names)
    images = [[Image.open(folder / name) for name in names]] if names else None

    def encoded(count, prompt):
        text = processor.apply_chat_template(messages[:count], add_generation_prompt=prompt)
        return processor(text=[text], images=images, return_tensors="pt")

    inputs = encoded(len(messages), False)
    labels = torch.full_like(inputs["input_ids"], -100)
    for turn in range(1, len(messages), 2):  # both templates put a line break after the end-of-turn token
        reply = slice(encoded(turn, True)["input_ids"].shape[1], encoded(turn + 1, False)["input_ids"].shape[1] - 1)
        labels[:, reply] = inputs["input_ids"][:, reply]
    return inputs, labels, encoded(len(messages) - 1, True)


def own_loss(network, processor, rows, folder, weights=(1, 1, 1, 1)):
    total = count = 0
    for row, weight in zip(rows, weights, strict=False):
        inputs, labels, _ = own_inputs(processor, row, folder)
        total = total + weight * network(**inputs, labels=labels).loss * (labels >= 0).sum()
        count += (labels >= 0).sum()
    return total / count


def is_tower(name):
    return "visual." in name or "vision_model." in name


@pytest.mark.parametrize("micro", [4, 1])
def test_loss_and_gradient_are_the_models_own(model, recipe, rows, tmp_path, micro):
    result = tiny.run(recipe, tmp_path / "run", model__name=model, train__micro_batch_size=micro)
    network = AutoModelForImageTextToText.from_pretrained(model)
    loss = own_loss(network, own_processor(model), rows, tmp_path)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for name, p in network.named_parameters() if not is_tower(name)])
    assert tiny.curve(result.output) == pytest.approx([loss.item(), norm.item()], rel=2e-5)

    before, after = network.state_dict(), AutoModelForImageTextToText.from_pretrained(result.model).state_dict()
    assert {name for name in before if torch.equal(before[name], after[name])} == set(filter(is_tower, before))
    assert "torchvision" not in sys.modules


def test_a_changed_image_changes_the_loss_and_is_another_run(model, recipe, tmp_path):
    first = tiny.run(recipe, tmp_path / "first", model__name=model)
    tiny_vision.noise(tmp_path / "0.png", seed=99)
    second = tiny.run(recipe, tmp_path / "second", model__name=model)
    assert abs(tiny.curve(first.output)[0] - tiny.curve(second.output)[0]) > 1e-4
    with pytest.raises(InputError, match=r"data\.train has other examples"):
        tiny.run(recipe, tmp_path / "first", model__name=model)


def test_data_that_moved_is_the_same_run(recipe, tmp_path, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    tiny.run(recipe, output)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "data")
    assert tiny.run(recipe, output, data__train=str(moved / "train.jsonl"), train__epochs=2).steps == 2


def test_the_tower_trains_when_nothing_is_frozen(model, recipe, tmp_path):
    tiny.run(recipe, tmp_path / "run", model__name=model, model__freeze=[], train__gradient_checkpointing=True)
    moments = {name: one for name, one in tiny.last_tensors(tmp_path / "run").items() if name.startswith("exp_avg/")}
    assert any(one.any() for name, one in moments.items() if is_tower(name) and "patch_embed" in name)


def test_each_example_of_a_pass_has_its_tasks_weight_and_figures(smol, recipe, rows, tmp_path):
    labelled = [row | {"task": task} for row, task in zip(rows, "abba", strict=True)]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "tasks.jsonl", labelled), "train.micro_batch_size": 4}
    tiny.run(recipe, tmp_path / "run", data__tasks={"a": {"weight": 3}, "b": {"weight": 0.5}})
    network, processor = AutoModelForImageTextToText.from_pretrained(smol), own_processor(smol)
    (metrics,) = tiny.metrics(tmp_path / "run")
    assert metrics["loss"] == pytest.approx(own_loss(network, processor, rows, tmp_path, (3, 0.5, 0.5, 3)).item())
    for task, own in {"a": rows[::3], "b": rows[1:3]}.items():
        assert metrics["tasks"][task]["ce"] == pytest.approx(own_loss(network, processor, own, tmp_path).item())


@pytest.mark.parametrize("micro", [4, 1])
def test_weighted_per_example_a_yes_counts_as_much_as_a_description(smol, recipe, rows, tmp_path, micro):
    rows = [rows[0] | {"answer": "y", "task": "a"}, rows[1] | {"answer": "x" * 97, "task": "b"}]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "tasks.jsonl", rows), "train.micro_batch_size": micro}
    network, processor = AutoModelForImageTextToText.from_pretrained(smol), own_processor(smol)
    short, long = (own_loss(network, processor, [row], tmp_path) for row in rows)
    tasks = {"a": {"weight": 3, "weight_per": "example"}, "b": {"weight_per": "example"}}
    tiny.run(recipe, tmp_path / "both", data__tasks=tasks)
    (loss := (3 * short + long) / 2).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for name, p in network.named_parameters() if not is_tower(name)])
    assert tiny.curve(tmp_path / "both") == pytest.approx([loss.item(), norm.item()], rel=2e-5)

    tiny.run(recipe, tmp_path / "one", data__tasks=tasks | {"b": {}})
    (metrics,) = tiny.metrics(tmp_path / "one")
    tokens = metrics["tasks"]["b"]["tokens"] / metrics["tokens"]
    assert metrics["loss"] == pytest.approx((3 * short / 2 + tokens * long).item(), rel=2e-5) and tokens > 0.97


def test_stage_b_goes_on_from_stage_as_adapter(model, recipe, rows, tmp_path):
    recipe |= {"model.name": model, "train.epochs": 3}
    first = tiny.run(recipe, tmp_path / "a", lora__rank=2)
    assert not any(map(is_tower, load_file(first.model / "adapter_model.safetensors")))
    second = tiny.run(recipe, tmp_path / "b", model__adapter=str(first.output), train__gradient_checkpointing=True)
    adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(model), first.model)
    start, *_, end = (row["loss"] for row in tiny.metrics(second.output))
    assert start == pytest.approx(own_loss(adapted, own_processor(model), rows, tmp_path).item(), rel=1e-5)
    assert end < start < tiny.curve(first.output)[0]


@pytest.mark.parametrize("kind", ["smol", "qwen"])
def test_distillation_gives_the_teacher_its_own_pixels(kind, request, recipe, rows, tmp_path):
    student = request.getfixturevalue(kind)
    parts = tiny_vision.qwen(width=64) if kind == "qwen" else tiny_vision.smolvlm(width=48, mean=0.2)
    teacher = tiny_vision.save(tmp_path / f"{kind}-teacher", *parts, seed=1)
    tiny.run(recipe, tmp_path / "run", model__name=student, teacher__name=teacher, loss__ce=0)
    sides = []
    for name in (student, teacher):
        network = AutoModelForImageTextToText.from_pretrained(name)
        processor = parts[1] if kind == "qwen" else AutoProcessor.from_pretrained(name)
        processor.image_processor.do_image_splitting, processor.image_processor.do_resize = False, kind == "qwen"
        encoded = [own_inputs(processor, row, tmp_path) for row in rows]
        logits = torch.cat([network(**inputs).logits[0, :-1][labels[0, 1:] >= 0] for inputs, labels, _ in encoded])
        sides.append(logits[:, : len(processor.tokenizer)].double().log_softmax(-1))
    expected = (sides[1].exp() * (sides[1] - sides[0])).sum(-1).mean()
    assert tiny.curve(tmp_path / "run")[0] == pytest.approx(expected.item(), rel=1e-5)


def test_a_teacher_that_cuts_images_otherwise_is_refused(recipe, tmp_path):
    teacher = tiny_vision.save(tmp_path / "teacher", *tiny_vision.smolvlm(side=48))
    with pytest.raises(InputError, match="7 tokens to the student, and 12 other tokens"):
        tiny.run(recipe, tmp_path / "run", teacher__name=teacher)


def test_answers_in_a_padded_batch_are_the_models_own(model, rows, tmp_path):
    vision = tiny_vision.make_task(model, vision__max_new_tokens=5)
    network, processor = vision.load(vision.student, torch.float32), own_processor(model)
    answers = vision.generate(network, tiny_vision.encode(vision, tmp_path, *rows))
    words = processor.tokenizer
    for row, answer in zip(rows, answers, strict=True):
        prompt = own_inputs(processor, row, tmp_path)[2]
        options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        own = network.generate(**prompt, suppress_tokens=[network.config.image_token_id], **options)
        tokens = own.sequences[0, prompt["input_ids"].shape[1] :].tolist()
        assert (
            answer.text == words.decode([t for t in tokens if t not in network.generation_config.eos_token_id]).strip()
        )
        chances = own.logits[next(n for n, token in enumerate(tokens) if words.decode([token]).strip())][0].softmax(-1)
        yes, no = (chances[words.convert_tokens_to_ids(list(letters))].sum().item() for letters in ("yY", "nN"))
        assert answer.yes == pytest.approx(yes / (yes + no), abs=1e-5)


@pytest.fixture(scope="module")
def colours(smol, tmp_path_factory):
    """A model that has learnt two tasks which only their prompts tell apart, and which only the image answers."""
    folder, rows = tmp_path_factory.mktemp("colours"), []
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 48), colour).save(folder / f"{colour}.png")
        rows += [
            {"image": f"{colour}.png", "answer": colour, "task": "name"},
            {"image": f"{colour}.png", "answer": "yes" if colour == "red" else "no", "task": "warm"},
        ]
    data = tiny.write_rows(folder / "rows.jsonl", rows)
    recipe = {"model.name": smol, "data.train": data, "data.validation": data, "train.best_by": "f1", "optim.lr": 1e-2}
    recipe |= {"data.tasks": {"name": {"prompt": "Name it."}, "warm": {"prompt": "Warm?"}}, "train.eval_every": 100}
    recipe |= {"vision.max_frames": 2, "vision.max_pixels": 2048, "vision.max_new_tokens": 8, "train.max_steps": 70}
    return folder, tiny.run(recipe, folder / "run")


def test_validation_and_eval_generate_and_score_each_task(colours):
    folder, result = colours
    assert result.before["validation"]["accuracy"] == 0
    metrics = stillhouse.evaluate(result.output, folder / "rows.jsonl")
    assert metrics["loss"] == pytest.approx(result.after["validation"]["loss"], rel=1e-4)  # so the prompts were kept
    assert [metrics[name] for name in ("accuracy", "majority_accuracy", "f1", "examples")] == [1, 0.5, 1, 4]
    name, warm = metrics["tasks"]["name"], metrics["tasks"]["warm"]
    assert name["confusion"] == {"blue": {"blue": 1, "red": 0}, "red": {"blue": 0, "red": 1}}
    assert (name["score"], name["examples"], warm["score"], warm["average_precision"]) == ("class", 2, "yes_no", 1)
    json.dumps(metrics)

    swapped = [{"image": "red.png", "answer": "blue"}, {"image": "blue.png", "answer": "red"}]
    metrics = stillhouse.evaluate(result.output, tiny.write_rows(folder / "swapped.jsonl", swapped), ["data.task=name"])
    assert metrics["confusion"] == {"blue": {"blue": 0, "red": 1}, "red": {"blue": 1, "red": 0}}


def test_predict_takes_files_questions_and_manifests(colours):
    folder, result = colours
    red, blue = str(folder / "red.png"), str(folder / "blue.png")
    assert stillhouse.predict(result.output, [red, blue], ["data.task=name"]) == ["red", "blue"]
    assert stillhouse.predict(result.output, [red, blue, "Warm?"]) == ["yes", "no"]
    asked = [
        {"image": "blue.png", "task": "name"},
        {"image": "red.png", "messages": [{"role": "user", "content": "Warm?"}]},
    ]
    assert stillhouse.predict(result.output, tiny.write_rows(folder / "asked.jsonl", asked)) == ["blue", "yes"]
    unasked = tiny.write_rows(folder / "unasked.jsonl", [{"image": "red.png", "caption": "x"}, {"image": "blue.png"}])
    assert stillhouse.predict(result.output, [unasked, "Warm?"]) == ["yes", "no"]
    for inputs, cause in {
        (str(folder / "rde.png"), "Warm?"): "no such file",
        (red, "Is", "it"): "one question",
    }.items():
        with pytest.raises(InputError, match=cause):
            stillhouse.predict(result.output, inputs)


def test_predict_names_the_input_of_each_answer(colours, monkeypatch):
    folder, result = colours
    monkeypatch.chdir(folder)
    tiny.write_rows("two.jsonl", [{"image": "blue.png"}, {"image": "red.png"}])
    words = ["predict", str(result.output), "Warm?", "red.png", "two.jsonl", "blue.png", "--json"]
    printed = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    found = [(row["input"], row["output"]) for row in map(json.loads, printed.splitlines())]
    assert found == [("red.png", "yes"), ("two.jsonl:1", "no"), ("two.jsonl:2", "yes"), ("blue.png", "no")]
    with pytest.raises(InputError, match="Use --max-new-tokens"):
        stillhouse.predict(result.output, "red.png", ["vision.max_new_tokens=2"])


def test_predict_keeps_the_budget_of_training(colours, monkeypatch):
    folder, result = colours
    shown, load = [], stillhouse.tasks.vision.encoding.load
    monkeypatch.setattr("stillhouse.tasks.vision.encoding.load", lambda *given: shown.append(load(*given)) or shown[-1])
    tiny_vision.counting_video(folder / "clip.mp4")
    (folder / "frames").mkdir()
    for number in (2, 9, 10):
        Image.new("RGB", (128, 64), (5 * number,) * 3).save(folder / "frames" / f"{number}.png")
    assert len(stillhouse.predict(result.output, [folder / "clip.mp4", folder / "frames"], max_new_tokens=1)) == 2
    assert [[tiny_vision.number_of(one) for one in pictures] for pictures in shown] == [[0, 49], [2, 10]]
    assert shown[1][0].size == (64, 32)


def test_a_best_by_that_the_answers_do_not_give_is_refused_before_training(recipe, tmp_path):
    with pytest.raises(InputError, match="give no f1"):
        tiny.run(recipe, tmp_path / "run", data__validation=recipe["data.train"], train__best_by="f1")
    assert not tiny.metrics(tmp_path / "run")
