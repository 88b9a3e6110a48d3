"""A pruned vocabulary: its tokenizer, and distilling into a student that has one."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Record
from stillhouse.pruning.calibration import Calibration
from stillhouse.pruning.examples import drawn
from stillhouse.pruning.tokens import TokenRanking
from stillhouse.pruning.vocabulary import Vocabulary
from stillhouse.training.build import resolve_run
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

COMMON = "the cat sat on the mat and the dog ran"
RARE = "zebras quibble over jukeboxes"


def trained(kind):
    core = Tokenizer({"BPE": models.BPE, "WordPiece": models.WordPiece, "Unigram": models.Unigram}[kind]())
    options = {"vocab_size": 400, "special_tokens": ["[UNK]"], "show_progress": False}
    if kind == "BPE":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif kind == "WordPiece":
        core.pre_tokenizer, core.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
    core.train_from_iterator([COMMON, RARE] * 9, trainer)
    core.add_special_tokens(tiny.SPECIAL)  # last, so that their ids must move
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    ends = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHATML, **ends)


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_every_size_encodes_the_same_text(kind):
    whole = trained(kind)
    vocabulary = Vocabulary(whole)
    order = vocabulary.order(vocabulary.required(), [*whole(COMMON)["input_ids"], *sorted(vocabulary.tokens)])
    text = f"{RARE} {COMMON}" + " 水 é\t🙂" * (kind == "BPE")
    lengths = []
    for size in range(len(vocabulary.required()), len(order) + 1):
        cut = vocabulary.cut(order[:size])
        encoded = cut.encode(text)
        assert cut.decode(encoded.ids) == text and cut.id_to_token(encoded.ids[0]) == "<s>"
        lengths.append(len(encoded))
    assert lengths[0] > lengths[-1] == len(whole(text)["input_ids"])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A teacher, a student that differs by its vocabulary alone, and rows whose words it lost."""
    folder, words = tmp_path_factory.mktemp("pruned"), trained("BPE")
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    teacher = tiny.save(folder / "teacher", tiny.causal_lm(vocab_size=len(words), **ids), words)
    common = tiny.write_rows(folder / "common.jsonl", [{"prompt": COMMON, "completion": COMMON}])
    stillhouse.shrink(teacher, output=folder / "student", vocabulary=len(words) - 22, data=common)
    rows = [{"prompt": f"{COMMON} {RARE}"[n:], "completion": f"the {RARE} and the cat" + " sat" * n} for n in range(4)]
    return teacher, str(folder / "student"), tiny.write_rows(folder / "rare.jsonl", rows)


def test_the_student_is_its_teacher_on_the_words_that_stay(pair):
    models_ = [AutoModelForCausalLM.from_pretrained(name) for name in pair[:2]]
    whole, cut = (AutoTokenizer.from_pretrained(name) for name in pair[:2])
    assert cut.tokenize(COMMON) == whole.tokenize(COMMON) and len(cut.tokenize(RARE)) > len(whole.tokenize(RARE))
    assert models_[1].generation_config.eos_token_id == [cut.eos_token_id] != [whole.eos_token_id]
    columns = whole.convert_tokens_to_ids(cut.convert_ids_to_tokens(range(len(cut))))
    expected = models_[0](torch.tensor([whole(COMMON)["input_ids"]])).logits[..., columns]
    torch.testing.assert_close(models_[1](torch.tensor([cut(COMMON)["input_ids"]])).logits, expected)
    assert "common.jsonl" in (Path(pair[1]) / "README.md").read_text()


def plain_losses(teacher, student, rows):
    """The sums of cross-entropy at word starts and at later pieces, of the KL at word starts, and the two counts."""
    whole, cut = (AutoTokenizer.from_pretrained(name) for name in (teacher, student))
    first_piece = torch.zeros(len(whole), len(cut), dtype=torch.float64)
    for token, number in whole.get_vocab().items():
        pieces = [token] if token in cut.get_vocab() else [cut.backend_tokenizer.model.tokenize(token)[0].value]
        first_piece[number, cut.convert_tokens_to_ids(pieces[0])] = 1
    totals = torch.zeros(5, dtype=torch.float64)
    for row in map(json.loads, Path(rows).read_text().splitlines()):
        prompt = whole.apply_chat_template([{"role": "user", "content": row["prompt"]}], tokenize=False)
        prompt += "<|im_start|>assistant\n"
        sides = []
        for words, name in ((whole, teacher), (cut, student)):
            found = words(f"{prompt}{row['completion']}<|im_end|>", add_special_tokens=False)
            logits = AutoModelForCausalLM.from_pretrained(name).double()(torch.tensor([found["input_ids"]])).logits[0]
            starts = [start for start, _ in found.encodings[0].offsets]
            sides.append({at: (logits[n - 1].log_softmax(-1), found["input_ids"][n]) for n, at in enumerate(starts)})
        for at, (log_q, target) in sides[1].items():
            if at >= len(prompt) and at in sides[0]:
                p = sides[0][at][0].exp() @ first_piece
                totals += torch.tensor([-log_q[target].item(), 0, (p * (p.log() - log_q)).sum().item(), 1, 0])
            elif at >= len(prompt):
                totals += torch.tensor([0, -log_q[target].item(), 0, 0, 1])
    return totals.tolist()


def test_the_teacher_reads_whole_words_and_its_mass_goes_to_first_pieces(pair, tmp_path):
    teacher, student, rows = pair
    at_starts, at_pieces, kl, starts, pieces = plain_losses(*pair)
    assert pieces > 0
    recipe = {"model.name": student, "teacher.name": teacher, "data.train": rows, "data.validation": rows}
    recipe |= {"train.max_steps": 2, "train.batch_size": 4, "track.samples": 1, "text.max_new_tokens": 2}
    tiny.run(recipe, tmp_path / "cached")
    before = tiny.metrics(tmp_path / "cached", "validation")[0]
    assert before["forward_kl"] == pytest.approx(kl / starts, rel=1e-4)
    assert before["aligned"] == pytest.approx(starts / (starts + pieces))
    expected = (at_starts + kl + 2 * at_pieces) / (starts + pieces)
    assert tiny.curve(tmp_path / "cached")[0] == pytest.approx(expected, rel=1e-4)
    tiny.run(recipe, tmp_path / "live", cache__enabled=False, train__micro_batch_size=1)
    assert tiny.curve(tmp_path / "live") == pytest.approx(tiny.curve(tmp_path / "cached"), rel=1e-4)
    assert "Its vocabulary was cut" in (tmp_path / "cached" / "model" / "README.md").read_text()


@pytest.mark.parametrize("keys", [{"loss.hidden": 1.0}, {"loss.top_k": 5}, {"loss.on_policy": 0.5}])
def test_the_cache_changes_nothing_under_any_loss(pair, tmp_path, keys):
    recipe = {"model.name": pair[1], "teacher.name": pair[0], "data.train": pair[2], "data.validation_share": 0}
    recipe |= {"train.max_steps": 2, "train.batch_size": 4, "track.samples": 0, "data.max_length": 80} | keys
    tiny.run(recipe, tmp_path / "cached")
    tiny.run(recipe, tmp_path / "live", cache__enabled=False)
    assert tiny.curve(tmp_path / "live") == pytest.approx(tiny.curve(tmp_path / "cached"), rel=1e-4)


def test_the_student_learns_to_write_the_words_that_were_cut(pair, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "the cat", "completion": RARE}])
    recipe = {"model.name": pair[1], "teacher.name": pair[0], "data.train": rows, "data.validation_share": 0}
    tiny.run(recipe, tmp_path / "run", train__max_steps=40, train__batch_size=1, optim__lr=1e-2, track__samples=0)
    assert stillhouse.predict(tmp_path / "run", "the cat") == [RARE]


def test_bits_per_byte_count_the_same_bytes_in_both_vocabularies(pair):
    size = sum(len(json.loads(row)["completion"].encode()) for row in Path(pair[2]).read_text().splitlines())
    scores = [stillhouse.evaluate(name, pair[2], ["text.generate=false"]) for name in pair[:2]]
    assert scores[0]["tokens"] < scores[1]["tokens"]
    assert scores[1]["bits_per_byte"] == pytest.approx(sum(plain_losses(*pair)[:2]) / size / 0.693147, rel=1e-4)
    assert scores[0]["bits_per_byte"] == pytest.approx(scores[0]["loss"] * scores[0]["tokens"] / size / 0.693147)


def test_a_whisper_with_fewer_tokens_and_a_shorter_window_is_taught(tmp_path):
    teacher = whisper.save(tmp_path / "teacher", seconds=2, merges=[("b", "b"), ("c", "d"), ("g", "h")])
    data, student = whisper.manifest(tmp_path, 5), tmp_path / "student"
    whole = AutoTokenizer.from_pretrained(teacher)
    stillhouse.shrink(teacher, ["data.language=en"], output=student, vocabulary=len(whole) - 3, window=1, data=data)
    cut, settings = (
        AutoTokenizer.from_pretrained(student),
        json.loads((student / "generation_config.json").read_bytes()),
    )
    assert settings["lang_to_id"]["<|de|>"] == cut.get_vocab()["<|de|>"] == whole.get_vocab()["<|de|>"] - 3
    assert "languages: en" in (student / "README.md").read_text()

    recipe = {"model.name": str(student), "teacher.name": teacher, "data.train": data, "data.validation": data}
    recipe |= {"data.language": "en", "loss.hidden": 1.0, "train.max_steps": 2, "train.batch_size": 5}
    tiny.run(recipe, tmp_path / "cached")
    tiny.run(recipe, tmp_path / "live", cache__enabled=False, train__micro_batch_size=1, track__samples=0)
    assert tiny.curve(tmp_path / "live") == pytest.approx(tiny.curve(tmp_path / "cached"), rel=1e-4)
    before = tiny.metrics(tmp_path / "cached", "validation")[0]
    assert before["aligned"] == pytest.approx(1 - 3 / before["tokens"])
    assert not json.loads((tmp_path / "cached" / "report.json").read_bytes())["notes"]

    whisper.write(tmp_path / "long.wav", whisper.tone(seconds=2.5))
    one_window = stillhouse.predict(student, str(tmp_path / "tones" / "0.wav"), max_new_tokens=2)[0]
    assert len(stillhouse.predict(student, str(tmp_path / "long.wav"), max_new_tokens=2)[0]) >= 3 * len(one_window) > 0


@pytest.mark.parametrize("family", [tiny_vision.smolvlm, tiny_vision.qwen])
def test_a_vision_teacher_reads_whole_words_too(tmp_path, monkeypatch, family):
    monkeypatch.setattr(tiny, "tokenizer", partial(tiny.tokenizer, merges=[("c", "d"), ("g", "h")]))
    teacher, student = tiny_vision.save(tmp_path / "teacher", *family()), str(tmp_path / "student")
    image = tiny_vision.noise(tmp_path / "a.png", size=(56, 56))
    plain = tiny.write_rows(tmp_path / "plain.jsonl", [{"image": image, "question": "What?", "answer": "a car"}])
    stillhouse.shrink(teacher, output=student, vocabulary=len(AutoTokenizer.from_pretrained(teacher)) - 2, data=plain)
    rows = [{"image": image, "question": "cd gh?", "answer": "a cd b"}, {"question": "gh?", "answer": "gh cd"}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    recipe = {"model.name": student, "teacher.name": teacher, "data.train": data, "data.validation": data}
    recipe |= {"train.max_steps": 2, "train.batch_size": 2, "vision.max_new_tokens": 3, "track.samples": 2}
    tiny.run(recipe, tmp_path / "cached")
    tiny.run(recipe, tmp_path / "live", cache__enabled=False, train__micro_batch_size=1, track__samples=0)
    assert tiny.curve(tmp_path / "live") == pytest.approx(tiny.curve(tmp_path / "cached"), rel=1e-4)
    before = tiny.metrics(tmp_path / "cached", "validation")[0]
    assert before["aligned"] == pytest.approx(1 - 3 / before["tokens"])
    assert not json.loads((tmp_path / "cached" / "report.json").read_bytes())["notes"]

    tasks = [resolve_run(load_recipe(keys)).task for keys in (recipe, {"model.name": teacher, "data.train": data})]
    ours, own = ([*task.encode([Record(data, 1, row) for row in rows], "")] for task in tasks)
    batch, expected = tasks[0].collate(ours, None), tasks[1].collate(own, None)
    torch.testing.assert_close(batch.inputs | batch.teacher_inputs, expected.inputs)
    assert batch.teacher_positions[batch.kd_mask > 0].tolist() == expected.positions.tolist()
    asked = [tasks[0].as_teachers(example, tasks[0].teacher_match) for example in ours]
    assert [one.details["prompt"] for one in asked] == [one.details["prompt"] for one in own]


def test_a_long_prompt_does_not_hide_the_damage_of_split_words(pair, tmp_path):
    """The estimate for a size is that size's real loss for each target, as the other cuts' are."""
    rows = [{"prompt": f"{COMMON} " * 2 + COMMON[: 9 * n], "completion": "the cat zebras"} for n in range(4)]
    recipe = {"model.name": pair[0], "data.train": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    task, examples = drawn([load_recipe(recipe | {"data.validation_share": 0})], 4, 0, None)
    model = task.load_frozen(task.student, torch.float32)
    ranking = TokenRanking(task.tokenizer, model)
    ranking.rank(examples.counted, [])
    size, pieces = ranking.rarest(examples.measured)
    kept = ranking.kept(size)

    def loss(tokens, supervised, columns):
        logits = model(torch.tensor([tokens[:-1]])).logits[0, :, columns].log_softmax(-1)
        return -sum(logits[n - 1, columns.index(tokens[n])].item() for n in np.flatnonzero(supervised))

    lost, targets, was_split = 0, 0, []
    for example in examples.measured:
        tokens = example.tokens.tolist()
        parts = [pieces.get(token, [token]) for token in tokens]
        split = [piece for part in parts for piece in part]
        lost += loss(split, example.supervised.repeat(list(map(len, parts))), kept)
        lost -= loss(tokens, example.supervised, list(range(ranking.rows)))
        targets += example.supervised.sum()
        was_split += [token in pieces for token in tokens]
    estimate = Calibration(task, model, examples.measured, []).damage_per_split(ranking) * np.mean(was_split)
    assert lost > 0 and estimate == pytest.approx(lost / targets, rel=1e-3)


@pytest.mark.parametrize(("used", "last"), [("жи", "no"), ("yes", "ляш")])
def test_tokens_of_a_script_that_the_data_lacks_go_first(used, last):
    words = {token: n for n, token in enumerate(["[UNK]", *"жиляшyesno", "ляш", "жи", "yes", "no"])}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordPiece(words, unk_token="[UNK]")))
    ranking = TokenRanking(tokenizer, tiny.causal_lm(vocab_size=len(words)))
    ranking.rank([[Example(np.array([words[used]]), np.ones(1, bool), "", 1, 1)]], [])
    assert words[last] in ranking.order[-2:] and words[{"no": "ляш", "ляш": "no"}[last]] not in ranking.order[-2:]


@pytest.mark.parametrize(("words_in_use", "is_narrow"), [(2, True), (200, False)])
def test_the_share_of_split_tokens_follows_how_often_new_rows_bring_new_ones(words_in_use, is_narrow):
    tokenizer = trained("BPE")
    ranking, random = TokenRanking(tokenizer, tiny.causal_lm(vocab_size=len(tokenizer))), np.random.default_rng(0)
    used = ranking.order[::-1][:words_in_use]
    rows = [Example(random.choice(used, 40), np.ones(40, bool), "", n, n) for n in range(10)]
    ranking.rank([rows], [])
    share = ranking.split_share(len(ranking.required) + 20)
    assert share < 0.002 if is_narrow else share > 0.02
