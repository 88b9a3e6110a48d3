import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import stillhouse
from stillhouse.data.example import Example
from stillhouse.tasks.text.repeats import with_repeats
from tests import tiny


def example(reply):
    return Example(np.array([1, 2, *reply], np.int32), np.arange(2 + len(reply)) >= 2, "", 1, 1)


def test_a_loop_is_marked_unless_the_rows_own_reply_repeats_as_much():
    looping = example([9, *[3, 4, 5] * 20])
    marked = with_repeats(looping, example(range(30)))
    assert marked.details["repeats"] == list(range(4, 36)) and len(marked.tokens) == 2 + 36
    assert "repeats" not in with_repeats(looping, example([6, 7] * 30)).details


def test_the_loss_is_the_plain_formula_and_ends_the_loop(tmp_path):
    """With tied, large embeddings a random model writes its last token for ever."""
    model = tiny.causal_lm()
    model.model.embed_tokens.weight.data *= 5
    name, words = tiny.save(tmp_path / "model", model), tiny.tokenizer()
    assert stillhouse.predict(name, "hi", max_new_tokens=12) == ["\n" * 12]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi", "completion": "hello there"}])
    recipe = {"model.name": name, "teacher.name": name, "data.train": rows, "data.validation_share": 0}
    recipe |= {"loss.on_policy": 1, "loss.on_policy_tokens": 12, "loss.unlikelihood": 2, "train.batch_size": 1}
    tiny.run(recipe, tmp_path / "run", train__max_steps=12, optim__lr=2e-2, track__samples=0)

    prompt = words.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(name).double()
    q = model(torch.tensor([prompt + prompt[-1:] * 11])).logits[0, -11:].softmax(-1)[:, prompt[-1]]
    loss = 2 * -(1 - q).log().sum() / 12  # all but the first token repeat, and there the teacher agrees
    loss.backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert tiny.curve(tmp_path / "run")[:2] == pytest.approx([loss.item(), norm.item()], rel=1e-3)
    assert "\n" * 8 not in stillhouse.predict(tmp_path / "run", "hi", max_new_tokens=12)[0]
