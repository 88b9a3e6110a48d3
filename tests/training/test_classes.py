import pytest
import torch
from transformers import AutoModelForCausalLM

from stillhouse import InputError
from tests import tiny

# Each reply, with the characters that are weighted: one token is one character here.
REPLIES = {"yes": "333", "Yes. It skids": "333", "yesterday": "", "no": "00", "no entry": "55555555", " no": "100"}


def own_terms(student, teacher, reply):
    """Each reply token's cross-entropy and forward KL, in float64."""
    ids = tiny.tokenizer()(
        f"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{reply}<|im_end|>", return_tensors="pt"
    )
    ids, rows = ids["input_ids"], slice(-len(reply) - 2, -1)
    log_q, log_p = (
        AutoModelForCausalLM.from_pretrained(name)(ids).logits[0, rows].double().log_softmax(-1)
        for name in (student, teacher)
    )
    return -log_q.gather(-1, ids[0, -len(reply) - 1 :, None])[:, 0], (log_p.exp() * (log_p - log_q)).sum(-1)


def test_focal_loss_with_class_weights_matches_its_formula(recipe, tmp_path, student, teacher):
    rows = [{"question": "q", "answer": reply} for reply in REPLIES] + [{"question": "q", "answer": "yes", "task": "t"}]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "train.batch_size": 7}
    recipe |= {"loss.class_weights": {"yes": 3, "no": 0, "no entry": 5}, "loss.focal": 2, "teacher.name": teacher}
    tiny.run(recipe, tmp_path / "run", data__tasks={"t": {"class_weights": {"yes": 7}, "weight": 2}})
    terms = []
    for reply, digits, task_weight in [*((*pair, 1) for pair in REPLIES.items()), ("yes", "777", 2)]:
        ce, kl = own_terms(student, teacher, reply)
        alpha = torch.tensor([int(digit) for digit in digits.ljust(len(ce), "1")])
        terms.append(task_weight * (alpha * (1 - (-ce).exp()) ** 2 * ce + kl))
    assert tiny.curve(tmp_path / "run")[0] == pytest.approx(torch.cat(terms).mean().item(), rel=1e-5)


def test_every_reply_of_a_chat_has_its_own_class(recipe, tmp_path):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["a", "yes", "b", "no"])]
    recipe["data.train"] = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": turns}])
    weights = {"plain": {}, "yes": {"yes": 2}, "no": {"no": 2}, "both": {"yes": 2, "no": 2}}
    loss = {
        name: tiny.curve(tiny.run(recipe, tmp_path / name, loss__class_weights=one).output)[0]
        for name, one in weights.items()
    }
    assert loss["plain"] < min(loss["yes"], loss["no"])
    assert loss["both"] == pytest.approx(loss["yes"] + loss["no"] - loss["plain"], rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"loss.class_weights": {"12": 2, "yse": 2}}, "loss.class_weights: no training reply begins with 'yse'"),
        ({"loss.class_weights": {"12": -1}}, "loss.class_weights.12"),
        ({"data.tasks.a.score": "class"}, "score does not apply to a text model"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(recipe, tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        tiny.run(recipe | keys, tmp_path / "run")
