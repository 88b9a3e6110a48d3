from itertools import pairwise

import pytest
import torch

import stillhouse
from stillhouse.data.words import repetition
from stillhouse.tasks.text import generation, slots
from stillhouse.tasks.text.attention import attend_by_document
from stillhouse.tasks.text.generation import generate, sampler
from tests import tiny

PROMPTS = [list(range(10 + n, 12 + 4 * n)) for n in range(6)]
STOPS = list(range(0, 259, 13))  # so that the rows end at different steps


def one_at_a_time(model, prompt, stops, most):
    """No cache, no padding."""
    tokens, total = [], 0.0
    while len(tokens) < most and not set(tokens) & set(stops):
        scores = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].double().log_softmax(-1)
        tokens, total = [*tokens, int(scores.argmax())], total + scores.max().item()
    return tokens, pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "changes", "own_loop"),
    [("llama", {}, True), ("mistral", {"sliding_window": 5}, True), ("gpt2", {}, True), ("bloom", {}, False)],
)
def test_a_batch_gives_what_each_prompt_gives_alone(kind, changes, own_loop, monkeypatch):
    monkeypatch.setattr(generation, "SPARE", 3)
    model = tiny.causal_lm(kind, tie_word_embeddings=False, initializer_range=0.5, **changes)
    model.generation_config.repetition_penalty = 5.0
    replies = generate(model, PROMPTS, STOPS, 12)
    assert generation.has_plain_cache(model) is own_loop
    assert len({len(reply.tokens) for reply in replies}) > 1
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert (reply.tokens, reply.log_probability) == one_at_a_time(model, prompt, STOPS, 12)
        assert reply.ended == (reply.tokens[-1] in STOPS)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 5}), ("gpt2", {}), ("qwen3", {"head_dim": 8}), ("granite", {})],
)
@pytest.mark.parametrize("opening", [0, 20])
@pytest.mark.parametrize("stride", [1, 4])
def test_prompts_that_take_over_slots_get_what_each_gives_alone(kind, changes, opening, stride, monkeypatch):
    """A stride is how many tokens an accelerator makes before the host reads them."""
    monkeypatch.setattr(slots, "SPARE", 3)
    monkeypatch.setattr(slots, "PASS_TOKENS", 7)
    monkeypatch.setattr(slots, "CPU_BLOCK", 2)
    monkeypatch.setattr(generation._Writer, "stride", property(lambda _: stride, lambda *_: None), raising=False)
    model = tiny.causal_lm(kind, tie_word_embeddings=False, initializer_range=0.5, **changes)
    prompts = [[*range(100, 100 + opening), *own] for own in [*PROMPTS, [9], PROMPTS[3], [*PROMPTS[3][:5], 7, 8]]]
    expected = [one_at_a_time(model, prompt, STOPS, 12) for prompt in prompts]
    attend_by_document(model)
    assert generation.slots_fit(model)
    read = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.extend(given[0].flatten().tolist()))
    replies = generate(model, prompts, STOPS, 12, rows=3)
    assert [(reply.tokens, reply.log_probability) for reply in replies] == expected
    # Under a sliding window it is copied from a row at work, so it is read again when all end together.
    assert list(pairwise(read)).count((100, 101)) <= (3 if kind == "mistral" else 1)


def test_a_prompt_near_the_last_position_shortens_no_other_reply():
    model = tiny.causal_lm("gpt2", max_position_embeddings=20, tie_word_embeddings=False, initializer_range=0.5)
    long, short = generate(model, [PROMPTS[5], PROMPTS[0]], [2], 10)
    assert len(long.tokens) == 20 - len(PROMPTS[5]) and not long.ended
    assert (short.tokens, short.log_probability) == one_at_a_time(model, PROMPTS[0], [2], 10)


def test_samples_follow_the_distribution_and_their_own_seeds():
    chances = torch.tensor([0.0, 0.7, 0.25, 0.0, 0.05, 0.0])
    drawn = sampler(range(4000))(chances.log().expand(4000, -1), list(range(4000)))
    assert (drawn.bincount(minlength=6) / 4000).tolist() == pytest.approx(chances.tolist(), rel=0.15)

    model, seeds = tiny.causal_lm("llama"), [(7, number) for number in range(len(PROMPTS))]
    together = generate(model, PROMPTS, STOPS, 12, choose=sampler(seeds))
    for prompt, seed, reply in zip(PROMPTS, seeds, together, strict=True):
        assert reply.tokens == generate(model, [prompt], STOPS, 12, choose=sampler([seed]))[0].tokens
        assert not set(reply.tokens[:-1]) & set(STOPS)
    assert [reply.tokens for reply in together] != [reply.tokens for reply in generate(model, PROMPTS, STOPS, 12)]


def test_repetition_counts_within_each_text():
    assert repetition(["a b c d e", "a b c d e", "hi"]) == 0
    assert repetition(["A b, a b. a b a b", "c d e f"]) == 3 / 6
    assert repetition(["0." + "0" * 400]) > 0.8


def test_eval_scores_the_last_reply_and_validation_does_when_asked(recipe, tmp_path):
    def chat(last):
        turns = [("user", "a"), ("assistant", "first"), ("user", "b"), ("assistant", last)]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    train_rows = tiny.write_rows(tmp_path / "taught.jsonl", [chat("x y z w")])
    keys = {
        "data.train": train_rows,
        "data.validation": train_rows,
        "data.validation_share": None,
        "train.max_steps": 50,
    }
    keys |= {"train.eval_every": 50, "text.generate": True, "text.max_new_tokens": 12, "train.best_by": "rouge_l"}
    result = tiny.run(recipe | keys, tmp_path / "run")
    assert [row["exact_match"] for row in tiny.metrics(result.output, "validation")] == [0, 1]

    rows = [chat("X, y z w!"), chat("x y x y x y"), chat("long " * 40), {"text": "A document has no reply."}]
    data = tiny.write_rows(tmp_path / "other.jsonl", rows)
    metrics = stillhouse.evaluate(result.model, data, {"data.max_length": 100})
    expected = {"generated": 2, "exact_match": 0.5, "rouge_l": (1 + 0.4) / 2, "chance_rouge_l": 0.4, "ended": 1}
    expected |= {"repetition": 0, "reference_repetition": 1 / 4, "examples": 4}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["samples"][1] == {"reference": "x y x y x y", "reply": "x y z w"}
    assert "rouge_l" not in stillhouse.evaluate(result.model, data, {"text.generate": False})
