import pytest
import torch
from transformers import AutoModelForCausalLM

from stillhouse import InputError
from stillhouse.tasks.text.task import Text
from tests import tiny
from tests.ranks import assert_engines_agree

END = 2


@pytest.fixture
def recipe(recipe, teacher):
    return recipe | {"teacher.name": teacher, "loss.on_policy": 0.5, "loss.on_policy_tokens": 12}


@pytest.fixture
def samples(monkeypatch):
    """For each update, the examples that were given and those that came back."""
    seen, sample = [], Text.sample

    def watched(self, model, examples, seeds):
        seen.append((examples, sample(self, model, examples, seeds)))
        return seen[-1][1]

    monkeypatch.setattr(Text, "sample", watched)
    return seen


def test_the_divergence_covers_each_reply_to_its_first_end_and_nothing_has_cross_entropy(recipe, tmp_path, samples):
    """The prompts have different lengths, so they are padded on the left while the student writes."""
    student = tiny.causal_lm(tie_word_embeddings=False)
    with torch.no_grad():  # so that replies end at different times
        student.model.embed_tokens.weight[:, 0] = 0.5
        student.lm_head.weight[END, 0] = 3
    keys = {"model.name": tiny.save(tmp_path / "ending", student), "loss.on_policy": 1, "train.batch_size": 11}
    tiny.run(recipe | keys, tmp_path / "run")
    teacher, total, replies = AutoModelForCausalLM.from_pretrained(recipe["teacher.name"]).double(), 0, []
    for given, sampled in zip(*samples[0], strict=True):
        start, ids = int(given.supervised.argmax()), torch.tensor(sampled.tokens)[None].long()
        assert sampled.tokens[:start].tolist() == given.tokens[:start].tolist()
        replies.append(sampled.tokens[start:].tolist())
        log_q, log_p = (one(ids).logits[0, start - 1 : -1].log_softmax(-1) for one in (student.double(), teacher))
        total = total + (log_p.exp() * (log_p - log_q)).sum()
    assert all(END not in reply[:-1] and (reply[-1] == END or len(reply) == 12) for reply in replies)
    assert len({len(reply) for reply in replies}) > 2
    tokens = sum(map(len, replies))
    (total / tokens).backward()
    norm = torch.cat([weight.grad.flatten() for weight in student.parameters()]).norm().item()
    [row] = tiny.metrics(tmp_path / "run")
    assert (row["ce"], row["tokens"]) == (0, tokens)
    assert [row["loss"], row["grad_norm"]] == pytest.approx([total.item() / tokens, norm], rel=1e-4)


def test_a_share_smaller_than_one_example_carries_over(recipe, tmp_path, samples):
    tiny.run(recipe, tmp_path / "run", loss__on_policy=0.25, train__batch_size=1, train__max_steps=8)
    assert [len(given) for given, _ in samples] == [1, 1]
    assert [row["ce"] == 0 for row in tiny.metrics(tmp_path / "run")] == [False, False, False, True] * 2


def test_a_document_goes_on_from_its_middle_within_the_limit_and_the_teachers_vocabulary(recipe, tmp_path, samples):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "text.jsonl", [{"text": "abcdefghijklmno"}] * 4)}
    recipe |= {"model.name": tiny.save(tmp_path / "wide", tiny.causal_lm(vocab_size=2000)), "data.max_length": 16}
    tiny.run(recipe, tmp_path / "run")
    for given, sampled in zip(*samples[0], strict=True):
        assert sampled.tokens[:8].tolist() == given.tokens[:8].tolist() and sampled.supervised.argmax() == 8
        assert len(sampled.tokens) == 16 and sampled.tokens.max() < 259


def test_every_engine_draws_the_same_samples(recipe, tmp_path):
    assert_engines_agree(recipe | {"optim.lr": 1e-3, "loss.on_policy_tokens": 4}, tmp_path)


def test_it_needs_a_teacher(recipe, tmp_path):
    del recipe["teacher.name"]
    with pytest.raises(InputError, match=r"loss\.on_policy needs a teacher"):
        tiny.run(recipe, tmp_path / "run")
