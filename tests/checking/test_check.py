"""`check` against what `train` then does, and against data whose faults are known."""

import json
import logging
from pathlib import Path

import pytest
from filelock import FileLock
from tokenizers import models
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.caching.shards import RECORD_BYTES
from stillhouse.caching.store import HEADER_BYTES
from stillhouse.checking import estimates, trial
from stillhouse.cli import app
from tests import ranks, tiny, tiny_rna
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision


def check(recipe, output, examples=2, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return stillhouse.check(recipe | {"output": str(output)} | changes, examples=examples)


def marked(example):
    return "".join(f"[{span['text']}]" if span["trained"] else span["text"] for span in example["spans"])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def printed(recipe, output, *words, charset="utf-8"):
    keys = [f"{key}={json.dumps(value)}" for key, value in recipe.items()]
    result = CliRunner(charset).invoke(app, ["check", *keys, f"output={output}", *words], catch_exceptions=False)
    return result.stdout


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A recipe for each of the other modalities."""
    folder = tmp_path_factory.mktemp("others")
    image = tiny_vision.noise(folder / "a.png")
    rows = [{"image": image, "question": "What?", "answer": "a car"}] * 2
    shared = {"data.validation_share": 0, "train.batch_size": 4, "engine.device": "cpu"}
    return {
        "speech": shared
        | {
            "model.name": whisper.save(folder / "whisper"),
            "data.train": whisper.manifest(folder),
            "data.language": "de",
        },
        "vision": shared
        | {
            "model.name": tiny_vision.save(folder / "smol", *tiny_vision.smolvlm()),
            "data.train": tiny.write_rows(folder / "pictures.jsonl", rows),
            "vision.max_new_tokens": 4,
        },
        "masked": tiny_rna.recipe(folder),
    }


@pytest.mark.parametrize("task", ["text", "speech", "vision", "masked"])
def test_it_foretells_the_run_and_leaves_nothing(task, recipe, others, tmp_path):
    recipe = others.get(task, recipe)
    recipe = recipe | {"data.validation": recipe["data.train"], "data.validation_share": None, "train.epochs": 2.5}
    output, before = tmp_path / "runs" / "run", contents(tmp_path)
    found = check(recipe, output)
    assert contents(tmp_path) == before
    assert found == json.loads(json.dumps(found)) and found["data"]["modality"] == task

    tiny.run(recipe, output)
    steps, validations = tiny.metrics(output), tiny.metrics(output, "validation")
    assert all(found["trial"]["first_update"][key] == steps[0][key] for key in ("loss", "grad_norm", "tokens"))
    assert (found["estimates"]["steps"], found["estimates"]["validations"]) == (len(steps), len(validations))
    foretold = found["data"]["validation"]["validation"]
    assert foretold["trained_tokens"] == pytest.approx(validations[0]["tokens"], rel=0.15 * (task == "masked"))
    assert foretold["overlap"] == {"identical": foretold["examples"], "related": 0}
    saved = sum(tensor.nbytes for tensor in tiny.last_tensors(output).values())
    assert found["estimates"]["checkpoint_gb"] == saved / 1e9


def test_the_trained_tokens_of_a_chat_are_its_replies(recipe, tmp_path):
    turns = zip(["user", "assistant"] * 2, ["né 猫", "🙂 ok", "more", "no"], strict=True)
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    [example] = check(recipe, tmp_path / "run", data__train=tiny.write_rows(tmp_path / "a.jsonl", rows))["examples"]
    assert marked(example) == (
        "<|im_start|>user\nné 猫<|im_end|>\n<|im_start|>assistant\n[🙂 ok<|im_end|>]\n"
        "<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n[no<|im_end|>]"
    )


def test_the_trained_tokens_of_the_other_modalities(others, tmp_path):
    heard, seen, read = (check(others[name], tmp_path / "run", 7) for name in ("speech", "vision", "masked"))
    first = next(example for example in heard["examples"] if example["line"] == 3)
    assert marked(first) == "<|startoftranscript|>[<|de|><|transcribe|><|notimestamps|> cd e<|endoftext|>]"
    assert first["media"] == ["tones/2.wav"]
    assert heard["data"]["train"]["audio_seconds"] == pytest.approx(
        {"min": 0.3, "median": 0.6, "p95": 0.9, "max": 0.9, "total": 4.2}
    )

    assert "<image>*4<" in marked(seen["examples"][0])
    assert marked(seen["examples"][0]).endswith("Assistant:[ a car<end_of_utterance>]")
    assert (seen["data"]["train"]["images"]["total"], seen["data"]["train"]["repeats"]) == (2, 1)

    for example in read["examples"]:
        sequence = tiny_rna.sequences(11)[example["line"] // 2]
        assert sequence in "".join(span["text"] for span in example["spans"])
        hidden = sum(len(span["text"]) for span in example["spans"] if span["trained"])
        assert hidden == example["trained_tokens"] == pytest.approx(0.15 * len(sequence), abs=1)


def test_every_task_has_an_example(recipe, validation, tmp_path):
    tasks = {"data.tasks.rare.train": validation, "data.tasks.rare.share": 0.01}
    found = check(recipe | tasks, tmp_path / "run", 1)
    assert [example["task"] for example in found["examples"]] == ["", "rare"]
    assert found["data"]["train"]["tasks"] == {"rare": 5}


@pytest.fixture
def faulty(recipe, tmp_path):
    """Of the validation rows, one is a copy and one has a training row's question."""
    odd = [{"question": "q" * 90, "answer": "a"}, {"question": "\x1b[2J[red]", "answer": "é" * 90}, {"what": 1}]
    again = [tiny.sums(2)[1], tiny.sums(1)[0] | {"answer": "none"}, *tiny.sums(1, start=30)]
    return recipe | {
        "data.train": tiny.write_rows(tmp_path / "faulty.jsonl", tiny.sums(9) + odd),
        "data.validation": tiny.write_rows(tmp_path / "again.jsonl", again),
        "data.validation_share": None,
        "data.max_length": 50,
    }


def test_skipped_and_cut_rows_are_those_of_the_run(faulty, tmp_path):
    found = check(faulty, tmp_path / "run")
    tiny.run(faulty, tmp_path / "run")
    source = found["data"]["sources"]["data.train"]
    for fate, lines in {"skipped": [10, 12], "cut": [11]}.items():
        assert [row["line"] for row in source[fate]] == lines
        assert source[fate] == list(map(json.loads, (tmp_path / "run" / f"{fate}.jsonl").read_text().splitlines()))
    chats = [f"user\n{row['question']}\nassistant\n{row['answer']}" for row in tiny.sums(9)]
    lengths = sorted([*(len(chat) + 4 for chat in chats), 50])  # a token for each byte, and four special ones
    spread = {"min": lengths[0], "median": lengths[4], "p95": 50, "max": 50, "total": sum(lengths)}
    assert found["data"]["train"]["length"] == spread
    assert found["data"]["validation"]["validation"]["overlap"] == {"identical": 1, "related": 1}
    assert any("again.jsonl, line 1, a copy of" in text and "jsonl, line 2." in text for text in found["warnings"])
    assert not any("skipped.jsonl" in text for text in found["warnings"])


def test_a_recording_under_another_name_is_a_copy(others, tmp_path):
    whisper.write(tmp_path / "other.wav", whisper.tone(200, 0.3))
    whisper.write(tmp_path / "new.wav", whisper.tone(900, 0.3))
    rows = tiny.write_rows(tmp_path / "v.jsonl", [{"audio": name, "text": "a"} for name in ("other.wav", "new.wav")])
    found = check(others["speech"], tmp_path / "run", data__validation=rows, data__validation_share=None)
    assert found["data"]["validation"]["validation"]["overlap"] == {"identical": 1, "related": 0}


@pytest.mark.parametrize(("charset", "expected"), [("utf-8", "⟦éé"), ("ascii", r"[[\xe9\xe9")])
def test_the_text_is_legible_without_colour_and_data_cannot_steer_the_terminal(charset, expected, faulty, tmp_path):
    text = printed(faulty | {"lora.rank": 2}, tmp_path / "run", "--examples", "99", charset=charset)
    assert expected in text and r"\x1b[2J[red]" in text and "\x1b" not in text
    assert "faulty.jsonl, line 10: " in text and "1 of its examples" in text
    assert "model.layers.*.mlp.{gate_proj,up_proj,down_proj} x 2" in text


def test_json_is_one_object(recipe, tmp_path):
    found = json.loads(printed(recipe, tmp_path / "run", "--json", "--seed", "5", "--examples", "0"))
    assert list(found) == ["data", "examples", "vocabularies", "weights", "trial", "estimates", "warnings"]
    assert found["examples"] == []


def test_vocabularies(recipe, tmp_path):
    words = tiny.tokenizer(swap=("a", "b"), extra=["zz"])
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm(vocab_size=264), words)
    text = printed(recipe | {"teacher.name": teacher}, tmp_path / "run")
    assert "has 259 tokens and the teacher 260. They share 259, of which 2 have other ids" in text
    assert "Only the teacher's: zz\n" in text and "Only the student's" not in text


def test_unrelated_tokenizers(recipe, tmp_path):
    """The teacher has one token for "ok", so the student's "k" begins within it."""
    words = tiny.tokenizer(extra=["ok"])
    words.backend_tokenizer.model = models.BPE(words.get_vocab(), [("o", "k")])
    recipe["teacher.name"] = tiny.save(tmp_path / "teacher", tiny.causal_lm(vocab_size=260), words)
    recipe["model.name"] = tiny.save(tmp_path / "student", tiny.causal_lm(vocab_size=260), tiny.tokenizer(extra=["zz"]))
    replies = "".join(row["answer"] + "$" for row in tiny.sums(11))
    share = 1 - replies.count("ok") / len(replies)
    assert f"{share:.1%} of the trained tokens begin" in printed(recipe, tmp_path / "run")


def test_what_lora_reaches_and_what_the_data_does_not(others, recipe, tmp_path):
    found = check(recipe, tmp_path / "run", lora__rank=2, lora__targets=["q_proj", "1.mlp.up_proj"])
    assert found["weights"]["lora"] == {"model.layers.*.self_attn.q_proj": 2, "model.layers.*.mlp.up_proj": 1}
    assert sum(found["weights"]["without_lora"].values()) == 2 * 7 + 1 - 3
    assert found["weights"]["trained"] == 2 * (2 * (32 + 32) + (32 + 48))
    assert not found["warnings"]

    blind = others["vision"] | {"data.train": recipe["data.train"], "lora.rank": 2, "model.freeze": []}
    assert any("such as model.vision_model" in text for text in check(blind, tmp_path / "run")["warnings"])


def test_the_heaviest_update_is_tried_once_adam_has_its_state(recipe, tmp_path, monkeypatch):
    rows = [*tiny.sums(60), {"question": "long", "answer": "a" * 200}]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "train.micro_batch_size": 1}
    tried, update = [], trial.update

    def watched(trainer, sampler, state):
        tried.append((state.position + 1, bool(trainer.engine.optimizer.state)))
        return update(trainer, sampler, state)

    monkeypatch.setattr(trial, "update", watched)
    heaviest = check(recipe, tmp_path / "run")["trial"]["heaviest_step"]
    tiny.run(recipe, tmp_path / "run")
    assert heaviest == max(tiny.metrics(tmp_path / "run"), key=lambda row: row["tokens"])["step"]
    assert tried[:2] == [(1, False), (heaviest, True)]


def test_time_is_the_pace_of_the_trial_over_the_whole_plan(recipe, tmp_path, monkeypatch):
    """On a clock by which a token takes a second."""
    update = trial.update

    def timed(trainer, sampler, state):
        tokens = sum(trainer.splits.train[number].size for number in sampler[state.position])
        return update(trainer, sampler, state) | {"seconds": tokens}

    monkeypatch.setattr(trial, "update", timed)
    found = check(recipe, tmp_path / "run", train__epochs=40)
    assert found["trial"]["updates"] == 2
    assert found["estimates"]["seconds"] == pytest.approx(40 * found["data"]["train"]["tokens"])


@pytest.mark.parametrize("task", ["text", "vision"])
def test_the_cache_is_sized_and_the_trial_does_not_fill_it(task, recipe, others, teacher, tmp_path):
    recipe = others.get(task, recipe | {"teacher.name": teacher}) | {"cache.dir": str(tmp_path / "cache")}
    first, again = (check(recipe, tmp_path / "run")["estimates"]["cache"] for _ in range(2))
    assert first == again and (first["filled"], first["fitting"]) == (0, 1)
    assert [path.name for path in Path(first["folder"]).parent.iterdir() if path.is_dir()] == ["v2"]

    stillhouse.cache(recipe | {"output": str(tmp_path / "run")})
    size, keys = (sum(one.stat().st_size for one in Path(first["folder"]).rglob(end)) for end in ("*.shard", "*.keys"))
    assert first["gb"] * 1e9 == pytest.approx(size + keys, abs=HEADER_BYTES * keys / RECORD_BYTES)  # headers vary
    assert check(recipe, tmp_path / "run")["estimates"]["cache"] == first | {"filled": 1}


def test_the_teacher_costs_time_only_where_the_cache_lacks_its_rows(recipe, teacher, tmp_path, monkeypatch):
    """On a clock by which a token takes the student a second, and the teacher ten."""
    recipe |= {"teacher.name": teacher, "cache.dir": str(tmp_path / "cache"), "train.epochs": 3}
    update = trial.update

    def timed(trainer, sampler, state):
        rows = [trainer.splits.train[number] for number in sampler[state.position]]
        seconds = sum(
            row.size * (1 + 10 * (not any(part.has(row, True) for part in trainer.cache.parts))) for row in rows
        )
        return update(trainer, sampler, state) | {"seconds": seconds}

    def per_token(**changes):
        found = check(recipe, tmp_path / "run", **changes)
        return found["estimates"]["seconds"] / found["data"]["train"]["tokens"], found["warnings"]

    monkeypatch.setattr(trial, "update", timed)
    assert per_token() == (pytest.approx(3 + 10), [])
    assert per_token(cache__enabled=False) == (pytest.approx(3 + 30), [])
    seconds, warnings = per_token(cache__max_gb=1e-9)
    assert seconds == pytest.approx(3 + 30, rel=1e-3) and any("cache.max_gb" in text for text in warnings)
    stillhouse.cache(recipe | {"output": str(tmp_path / "run")})
    assert per_token() == (pytest.approx(3), [])


def test_it_warns_of_too_little_memory_or_disk(recipe, tmp_path, monkeypatch):
    usage, memory = estimates.shutil.disk_usage(tmp_path), estimates.psutil.virtual_memory()
    monkeypatch.setattr(estimates.shutil, "disk_usage", lambda _: usage._replace(free=1000))
    monkeypatch.setattr(estimates.psutil, "virtual_memory", lambda: memory._replace(available=0))
    optimizer, trial, disk = check(recipe, tmp_path / "run")["warnings"]
    assert "lora.rank" in optimizer
    assert "micro_batch_tokens" in trial
    assert "train.keep" in disk


REFUSED = [
    {"data.train": "nowhere.jsonl"},
    {"data.max_length": 8},
    {"lora.targets": ["q_porj"]},
    {"loss.class_weights": {"maybe": 2}},
    {"data.curriculum": [{"until_epoch": 1, "difficulties": ["easy"]}]},
    {"data.validation_share": 0.2, "train.best_by": "wer"},
    {"model.freeze": ["model"]},
]


def same_refusal(recipe, output):
    with pytest.raises(InputError) as ours:
        check(recipe, output)
    with pytest.raises(InputError) as theirs:
        tiny.run(recipe, output)
    assert str(ours.value) == str(theirs.value).replace(f" (all are in {output / 'skipped.jsonl'})", "")


@pytest.mark.parametrize("change", REFUSED, ids=lambda change: list(change)[-1])
def test_it_refuses_what_train_refuses(change, recipe, tmp_path):
    same_refusal(recipe | change, tmp_path / "run")


def test_it_refuses_a_figure_that_the_answers_do_not_give(others, tmp_path):
    recipe = others["vision"] | {"data.validation": others["vision"]["data.train"], "data.validation_share": None}
    same_refusal(recipe | {"train.best_by": "f1"}, tmp_path / "run")


def test_it_refuses_the_folders_that_train_refuses(recipe, tmp_path):
    (tmp_path / "other" / "model").mkdir(parents=True)
    same_refusal(recipe, tmp_path / "other")
    same_refusal(recipe, Path(recipe["data.train"]) / "run")
    tiny.run(recipe, output := tmp_path / "run")
    same_refusal(recipe | {"optim.lr": 0.5}, output)
    with FileLock(output / ".lock"):
        same_refusal(recipe, output)
    (output / "checkpoints" / "step-3" / "state.json").write_text("{")
    same_refusal(recipe, output)


def test_it_says_where_a_run_would_resume_and_leaves_it_alone(recipe, tmp_path):
    tiny.run(recipe, output := tmp_path / "run", train__save_every=1)
    (output / "checkpoints" / "step-3" / "state.json").write_text("{")
    before = contents(output)
    found = check(recipe, output, train__epochs=2)
    assert (found["estimates"]["steps_done"], found["estimates"]["steps"]) == (2, 6)
    assert contents(output) == before


def test_a_gradient_that_is_never_finite_is_found(recipe, tmp_path):
    model = tiny.causal_lm()
    model.model.norm.weight.data *= 1e4
    broken = {"model.name": tiny.save(tmp_path / "broken", model), "loss.ce": 1e38}
    handlers = list(logging.getLogger("stillhouse").handlers)
    with pytest.raises(StillhouseError, match="not finite"):
        check(recipe | broken, tmp_path / "run")
    assert logging.getLogger("stillhouse").handlers == handlers


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_two_sharded_ranks_find_what_one_does(engine, recipe, validation, tmp_path):
    recipe |= {"lora.rank": 2, "data.validation": validation, "data.validation_share": None}
    alone = check(recipe, tmp_path / "run")
    found, _ = ranks.on_two_ranks(check, recipe | ranks.ENGINES[engine], tmp_path / "run")
    assert found["trial"]["ranks"] == 2 and not (tmp_path / "run").exists()
    assert found["trial"]["first_update"] == pytest.approx(alone["trial"]["first_update"], rel=1e-4)
    assert [found[name] for name in ("data", "weights", "warnings")] == [alone["data"], alone["weights"], []]
