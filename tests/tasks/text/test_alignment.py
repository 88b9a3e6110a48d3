"""Distillation between two tokenizers."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import stillhouse
from stillhouse import InputError
from stillhouse.config.loading import load_recipe
from stillhouse.data.records import Record
from stillhouse.models.spelling import spellings
from stillhouse.tasks.text.spans import spans
from stillhouse.training.build import resolve_run
from tests import tiny
from tests.ranks import assert_engines_agree, assert_same_metrics

TEXT = "né 猫 🙂 ok"
OTHER = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
)
CHAT = [("user", "ok?"), ("assistant", TEXT), ("user", "more"), ("assistant", "120 ok ok")]
ROWS = [
    {"messages": [{"role": role, "content": text} for role, text in CHAT]},
    {"text": f"so {TEXT} ok"},
    *tiny.sums(3),
]


def byte_level(corpus):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator([corpus], trainers.BpeTrainer(special_tokens=tiny.SPECIAL, initial_alphabet=alphabet))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.CHATML, eos_token="<|im_end|>")


def sentence_piece():
    """With byte fallback, as Llama 2's."""
    merges = [("▁", "o"), ("n", "é"), ("2", "0")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁oké2n0猫", *map("".join, merges)]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=OTHER, bos_token="<s>", eos_token="</s>")


@pytest.fixture
def recipe(recipe, tmp_path):
    student = tiny.save(tmp_path / "student", tiny.causal_lm(vocab_size=300), byte_level("ok ok 🙂 12 so"))
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm(seed=1, vocab_size=280), sentence_piece())
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return recipe | {"model.name": student, "teacher.name": teacher, "data.train": data}


@pytest.mark.parametrize("other", [sentence_piece, lambda: byte_level("né né 猫")])
def test_aligned_spans_cover_the_same_bytes(other):
    sides = byte_level("ok 🙂 ok"), other()
    ours, theirs = ([spellings(one, "")[n] for n in one(TEXT, add_special_tokens=False)["input_ids"]] for one in sides)
    pairs = [*spans(ours, theirs), (len(ours), len(theirs))]
    covered = [(b"".join(ours[a:c]), b"".join(theirs[b:d])) for (a, b), (c, d) in zip(pairs, pairs[1:], strict=False)]  # noqa: RUF007
    assert all(first == second for first, second in covered) and len(covered) >= 4 and ours != theirs
    assert TEXT.encode().endswith(b"".join(first for first, _ in covered)) and pairs[0][0] <= 3


def test_spans_stop_where_the_texts_differ_and_pair_the_ends():
    assert spans([b" a", b"b", b"c", b""], [b"a", b"bc", b""]) == [(1, 1), (3, 2)]
    assert spans([b"a", b"b", b"c", b""], [b"a", b"x", b"c", b""]) == [(0, 0)]
    assert spans([b"a", b""], [b"a", b"b", b""]) == [(0, 0)]


def test_the_loss_is_the_formulas_on_each_models_own_rendering(recipe, tmp_path):
    """The expected value finds the partners and the outcomes by plain search, and sums probabilities in float64."""
    recipe |= {"data.train": tiny.write_rows(tmp_path / "chat.jsonl", ROWS[:1]), "loss.ce": 0}
    tiny.run(recipe, tmp_path / "run")
    sides = []
    for key, end in (("model.name", "<|im_end|>"), ("teacher.name", "</s>")):
        words, model = AutoTokenizer.from_pretrained(recipe[key]), AutoModelForCausalLM.from_pretrained(recipe[key])
        spelt = spellings(words, "") | {words.convert_tokens_to_ids(end): b"\xff\xff"}
        ids = words.apply_chat_template(ROWS[0]["messages"], return_dict=False)
        read = [b"".join(spelt[token] for token in ids[:n]) for n in range(len(ids))]
        predictions = model.double()(torch.tensor([ids])).logits[0]
        rows = {}
        for _, reply in CHAT[1::2]:
            start = b"".join(map(spelt.get, ids)).index(reply.encode())
            for n in range(1, len(ids)):
                if spelt[ids[n]] and 0 <= len(read[n]) - start <= len(reply.encode()):
                    rows[reply, len(read[n]) - start] = predictions[n - 1]
        sides.append((spelt, rows, model))
    shared = sorted(set(sides[0][0].values()) & set(sides[1][0].values()) - {b""}, key=len, reverse=True)

    def pooled(side, place):
        spelt, rows, _ = sides[side]
        names = {n: next((one for one in shared if name.startswith(one)), None) for n, name in spelt.items()}
        names[0 if side == 0 else 1] = b"<s>"
        masses = [rows[place][[n for n in names if names[n] == one]].exp().sum() for one in [*shared, b"<s>"]]
        return torch.stack(masses) / sum(masses)

    both = sides[0][1].keys() & sides[1][1].keys()
    total = sum((pooled(1, place) * (pooled(1, place) / pooled(0, place)).log()).sum() for place in both)
    (expected := total / len(sides[0][1])).backward()
    norm = torch.cat([weight.grad.flatten() for weight in sides[0][2].parameters()]).norm()
    assert len(both) < len(sides[0][1])
    assert tiny.curve(tmp_path / "run") == pytest.approx([expected.item(), norm.item()], rel=1e-4)


@pytest.mark.parametrize("keys", [{"loss.divergence": "jsd", "loss.temperature": 2}, {"loss.top_k": 4}])
def test_with_one_tokenizer_it_is_the_ordinary_loss(recipe, keys, tmp_path, monkeypatch):
    words = AutoTokenizer.from_pretrained(recipe["model.name"])
    recipe |= keys | {"teacher.name": tiny.save(tmp_path / "same", tiny.causal_lm(seed=1, vocab_size=300), words)}
    tiny.run(recipe, tmp_path / "ordinary")
    monkeypatch.setattr("stillhouse.tasks.text.task.related", lambda *_: False)
    assert resolve_run(load_recipe(recipe)).match.aligned
    tiny.run(recipe, tmp_path / "aligned")
    assert_same_metrics(tmp_path / "aligned", tmp_path / "ordinary")


def test_a_teacher_with_fewer_positions_teaches_as_far_as_they_go(recipe, tmp_path):
    short = tiny.causal_lm(seed=1, vocab_size=280, max_position_embeddings=12)
    text = resolve_run(
        load_recipe(recipe | {"teacher.name": tiny.save(tmp_path / "short", short, sentence_piece())})
    ).task
    [example] = text.encode([Record("", 1, {"text": "12 🙂 12 🙂 12"})], "")
    teacher = example.details["teacher"]
    assert len(teacher["tokens"]) == 12 and 0 < max(teacher["partners"]) < 12 and teacher["partners"][-1] == 0


def test_training_lowers_the_divergence_and_the_report_shows_the_teacher(recipe, tmp_path, reports):
    result = tiny.run(
        recipe | {"data.validation": recipe["data.train"], "train.epochs": 8, "loss.ce": 0}, tmp_path / "run"
    )
    before, after = result.before["validation"], result.after["validation"]
    last = tiny.metrics(tmp_path / "run", "validation")[-1]
    assert last["forward_kl"] < before["forward_kl"] / 2 and 0.5 < after["aligned"] < 1 and "teacher_loss" not in after
    assert "lacks the teacher" not in (tmp_path / "run" / "report.html").read_text()
    metrics = stillhouse.evaluate(
        recipe["model.name"], recipe["data.train"], {"teacher.name": recipe["teacher.name"], "text.generate": False}
    )
    assert metrics["forward_kl"] == pytest.approx(before["forward_kl"])


def test_ranks_agree_on_policy_too(recipe, tmp_path):
    keys = {"loss.on_policy": 0.5, "loss.on_policy_tokens": 4, "optim.lr": 1e-3}
    assert_engines_agree(recipe | keys, tmp_path, ["fsdp"])


def test_hidden_states_cannot_be_matched(recipe, tmp_path):
    with pytest.raises(InputError, match="the two tokenizers differ"):
        tiny.run(recipe | {"loss.hidden": 1}, tmp_path / "run")
