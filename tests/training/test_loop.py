import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_with_min_lr_schedule_with_warmup

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.config.schema import Optim
from stillhouse.losses.objective import Objective
from stillhouse.training.schedule import learning_rate
from tests import tiny

UNEVEN = [{"question": f"q{n}", "answer": "x" * n} for n in (1, 2, 7, 30)]


def own_loss(model, rows):
    """The mean loss over the replies, from the model's own forward pass and labels."""
    words, total, count = tiny.tokenizer(), 0, 0
    for row in rows:
        prompt = words(f"<|im_start|>user\n{row['question']}<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
        reply = words(row["answer"] + "<|im_end|>")["input_ids"]
        labels = torch.tensor([[-100] * len(prompt) + reply])
        total = total + model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss * len(reply)
        count += len(reply)
    return total / count


@pytest.mark.parametrize("micro", [4, 2, 1])
def test_updates_equal_a_plain_loop_however_they_are_split(recipe, tmp_path, student, micro):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "uneven.jsonl", UNEVEN), "optim.warmup": 0}
    recipe |= {"optim.schedule": "constant", "optim.weight_decay": 0.1, "train.epochs": 3}
    result = tiny.run(recipe, tmp_path / "run", train__micro_batch_size=micro)

    model, expected = AutoModelForCausalLM.from_pretrained(student), []
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    for _ in range(3):
        loss = own_loss(model, UNEVEN)
        loss.backward()
        expected += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    assert expected[1] > 1  # so clipping took part
    assert tiny.curve(result.output) == pytest.approx(expected, rel=2e-5)
    saved = AutoModelForCausalLM.from_pretrained(result.model)
    assert own_loss(saved, UNEVEN).item() == pytest.approx(own_loss(model, UNEVEN).item(), rel=1e-4)


def test_the_short_last_update_is_kept(recipe, tmp_path):
    rows = tiny.write_rows(tmp_path / "equal.jsonl", tiny.sums(1) * 7)
    tiny.run(recipe, tmp_path / "run", data__train=rows, train__batch_size=3, optim__lr=0)
    rows = tiny.metrics(tmp_path / "run")
    assert [row["tokens"] for row in rows] == [6, 6, 2]
    assert tiny.curve(tmp_path / "run") == pytest.approx([rows[0]["loss"], rows[0]["grad_norm"]] * 3, rel=1e-5)


@pytest.mark.parametrize("micro", [1, 3, 11])
def test_validation_equals_training_on_the_same_rows(recipe, tmp_path, micro):
    recipe |= {"data.validation": recipe["data.train"], "train.batch_size": 11, "optim.lr": 0}
    tiny.run(recipe, tmp_path / "run", train__micro_batch_size=micro)
    (trained,), scored = tiny.metrics(tmp_path / "run"), tiny.metrics(tmp_path / "run", "validation")
    assert [(row["step"], row["examples"], row["tokens"]) for row in scored] == [
        (n, 11, trained["tokens"]) for n in (0, 1)
    ]
    assert [row["loss"] for row in scored] == pytest.approx([trained["loss"]] * 2, rel=1e-6)


def test_dropout_is_off_in_validation_and_back_afterwards(recipe, tmp_path):
    recipe |= {"data.validation": recipe["data.train"], "train.batch_size": 11, "optim.lr": 0, "train.epochs": 3}
    tiny.run(recipe, tmp_path / "run", model__config={"attention_dropout": 0.5})
    scored = {row["loss"] for row in tiny.metrics(tmp_path / "run", "validation")}
    assert len(scored) == 1
    assert len({round(loss, 4) for loss in [*scored, *tiny.curve(tmp_path / "run")[::2]]}) == 4


def poison(monkeypatch, when):
    calls, loss = [], Objective.loss

    def poisoned(self, *arguments):
        value, sums = loss(self, *arguments)
        calls.append(self.training)
        return value * (math.nan if self.training and when(sum(calls)) else 1), sums

    monkeypatch.setattr(Objective, "loss", poisoned)


def test_a_non_finite_update_is_skipped_and_counted(recipe, tmp_path, monkeypatch):
    tiny.run(recipe, tmp_path / "clean")
    poison(monkeypatch, lambda call: call == 2)
    tiny.run(recipe, tmp_path / "run")
    rows = tiny.metrics(tmp_path / "run")
    assert [(row["step"], row["skipped"]) for row in rows] == [(1, 0), (2, 1), (3, 1)]
    assert [row["lr"] for row in rows] == [row["lr"] for row in tiny.metrics(tmp_path / "clean")]
    assert all(tensor.isfinite().all() for tensor in tiny.last_tensors(tmp_path / "run").values())


def test_a_run_of_non_finite_updates_stops_with_advice(recipe, tmp_path, monkeypatch):
    poison(monkeypatch, lambda call: True)
    with pytest.raises(StillhouseError, match=r"in a row.*optim\.lr"):
        tiny.run(recipe, tmp_path / "run")
    assert not (tmp_path / "run" / "model").exists()


def test_empty_or_nan_validation_is_an_error(recipe, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(InputError, match=r"data\.validation.*no rows"):
        tiny.run(recipe, tmp_path / "run", data__validation=str(tmp_path / "empty.jsonl"))
    model = tiny.causal_lm(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[tiny.tokenizer()("Z")["input_ids"]] = math.nan
    rows = tiny.write_rows(tmp_path / "nan.jsonl", [{"question": "Z", "answer": "Z"}])
    with pytest.raises(StillhouseError, match="loss on 'validation' is nan"):
        tiny.run(recipe, tmp_path / "run", model__name=tiny.save(tmp_path / "nan", model), data__validation=rows)
    assert not (tmp_path / "run" / "model").exists()


def test_the_first_set_picks_the_best_model_and_patience_stops(recipe, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"question": "?", "answer": "ZYXWVUTSRQ" * 20}])
    recipe |= {"data.validation": {"other": other, "seen": recipe["data.train"]}, "optim.schedule": "constant"}
    result = tiny.run(recipe, tmp_path / "run", train__max_steps=50, train__eval_every=2, train__patience=3)
    losses = {row["step"]: row["loss"] for row in tiny.metrics(result.output, "validation") if row["set"] == "other"}
    assert list(losses) == list(range(0, result.steps + 1, 2))
    assert result.best_step == min(list(losses)[1:], key=losses.get) == result.steps - 6
    assert stillhouse.evaluate(result.model, other)["loss"] == pytest.approx(losses[result.best_step], rel=1e-4)
    assert result.after["seen"]["loss"] < result.before["seen"]["loss"]


def test_a_set_that_got_worse_is_named(recipe, tmp_path, caplog):
    other = tiny.write_rows(tmp_path / "other.jsonl", [{"question": "?", "answer": "ZYXWVUTSRQ" * 20}])
    recipe["data.validation"] = {"seen": recipe["data.train"], "other": other}
    tiny.run(recipe, tmp_path / "run", train__epochs=5)
    assert "made 'other' worse" in caplog.text
    assert "made 'seen' worse" not in caplog.text


def test_validation_comes_at_each_epoch_and_the_end(recipe, tmp_path, validation):
    tiny.run(recipe, tmp_path / "run", data__validation=validation, train__epochs=2.5)
    assert [row["step"] for row in tiny.metrics(tmp_path / "run", "validation")] == [0, 3, 6, 8]


def test_schedules():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    theirs = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 4, 20, min_lr_rate=0.1).lr_lambdas[0]
    ours = [learning_rate(Optim(lr=2, warmup=0.2), step, 20) for step in range(1, 21)]
    assert ours == pytest.approx([0.5, 1, 1.5, 2, *(2 * theirs(done) for done in range(4, 20))])
    assert [learning_rate(Optim(lr=3, warmup=1, schedule="linear"), step, 4) for step in (1, 2, 3, 4)] == pytest.approx(
        [3, 3, 2, 1]
    )


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4}])
def test_gradient_checkpointing_changes_nothing(recipe, tmp_path, teacher, lora):
    recipe |= lora | {"teacher.name": teacher, "loss.hidden": 1.0, "loss.hidden_layers": [[1, 2], [2, 3]]}
    tiny.run(recipe, tmp_path / "plain")
    tiny.run(recipe, tmp_path / "run", train__gradient_checkpointing=True)
    assert tiny.curve(tmp_path / "run") == pytest.approx(tiny.curve(tmp_path / "plain"), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_follows_fp32(recipe, tmp_path, teacher, precision, device):
    recipe |= {"teacher.name": teacher, "optim.lr": 1e-3}
    tiny.run(recipe, tmp_path / "plain")
    tiny.run(recipe, tmp_path / "run", engine__precision=precision, engine__device=device)
    assert tiny.curve(tmp_path / "run") == pytest.approx(tiny.curve(tmp_path / "plain"), rel=0.03)
    assert tiny.curve(tmp_path / "run") != tiny.curve(tmp_path / "plain")
    assert {tensor.dtype for tensor in tiny.last_tensors(tmp_path / "run").values()} == {torch.float32}


def test_a_bf16_checkpoint_trains_in_fp32_on_a_cpu(recipe, tmp_path):
    half = tiny.save(tmp_path / "half", tiny.causal_lm().bfloat16())
    full = tiny.save(tmp_path / "full", tiny.causal_lm().bfloat16().float())
    for name, model in {"a": half, "b": full}.items():
        tiny.run(recipe, tmp_path / name, model__name=model, teacher__name=model, lora__rank=2)
    assert tiny.curve(tmp_path / "a") == tiny.curve(tmp_path / "b")


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_an_overfitted_model_stops_though_pad_is_its_end_token(recipe, tmp_path, template):
    model = tiny.save(tmp_path / "base", words=tiny.tokenizer(template))
    rows = tiny.write_rows(tmp_path / "one.jsonl", [{"question": "Hi", "answer": "yes"}])
    result = tiny.run(recipe, tmp_path / "run", model__name=model, data__train=rows, train__max_steps=40)
    assert stillhouse.predict(result.output, "Hi") == ["yes"]
    words, plain = AutoTokenizer.from_pretrained(result.model), AutoModelForCausalLM.from_pretrained(result.model)
    prompt = words.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert words.decode(plain.generate(**prompt, max_new_tokens=20)[0]).endswith("\nyes<|im_end|>")


def test_lora_is_loaded_by_peft_and_goes_on_from_an_adapter(recipe, tmp_path, validation):
    recipe["data.validation"] = validation
    first = tiny.run(recipe, tmp_path / "first", lora__rank=4)
    loss = first.after["validation"]["loss"]
    assert loss < first.before["validation"]["loss"]
    theirs = own_loss(AutoPeftModelForCausalLM.from_pretrained(first.model), tiny.sums(5, start=20))
    assert theirs.item() == pytest.approx(loss, rel=1e-5)
    for name, source in {
        "second": {"model.adapter": str(first.model)},
        "third": {"model.name": str(first.output)},
    }.items():
        second = tiny.run(recipe | source, tmp_path / name)
        assert second.before["validation"]["loss"] == pytest.approx(loss, rel=1e-6)
        assert stillhouse.evaluate(second.model, validation)["loss"] < loss
        assert all("lora_" in name for name in tiny.last_tensors(second.output))


def test_pretraining_from_random_weights_of_a_changed_shape(recipe, tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"line {n} of the book\n" for n in range(100)))
    recipe |= {"model.init": "random", "model.config": {"hidden_size": 16, "num_hidden_layers": 1}}
    recipe |= {"data.train": str(tmp_path / "book.txt"), "data.max_length": 32, "data.validation_share": None}
    result = tiny.run(recipe, tmp_path / "run", train__epochs=2)
    assert result.before["held_out"]["loss"] == pytest.approx(math.log(259), rel=0.05)
    assert result.after["held_out"]["loss"] < 3
    assert AutoTokenizer.from_pretrained(result.model).chat_template is None  # so `predict` continues its input
    config = AutoModelForCausalLM.from_pretrained(result.model).config
    assert (config.hidden_size, config.head_dim, config.num_hidden_layers) == (16, 4, 1)


def test_each_example_has_its_own_tasks_weight_and_figures(recipe, tmp_path, student):
    tasks = {
        name: {"train": tiny.write_rows(tmp_path / f"{name}.jsonl", rows), "weight": weight}
        for name, rows, weight in [("short", UNEVEN[:2], 3.0), ("long", UNEVEN[2:], 0.5)]
    }
    tiny.run(recipe, tmp_path / "run", data__train=None, data__tasks=tasks)
    (row,), model = tiny.metrics(tmp_path / "run"), AutoModelForCausalLM.from_pretrained(student)
    short, long = own_loss(model, UNEVEN[:2]).item(), own_loss(model, UNEVEN[2:]).item()
    assert [row["tasks"][name]["ce"] for name in tasks] == pytest.approx([short, long], rel=1e-5)
    assert row["loss"] == pytest.approx((3 * 5 * short + 0.5 * 39 * long) / 44, rel=1e-5)
