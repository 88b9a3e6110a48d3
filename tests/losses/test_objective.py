"""The chunked loss against plain float64 formulas on the models' own full logits."""

import copy
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stillhouse import InputError
from stillhouse.config.schema import Loss
from stillhouse.data.example import Example
from stillhouse.losses import chunked
from stillhouse.losses.divergences import Divergence, make_divergence
from stillhouse.losses.objective import Objective
from stillhouse.models.head import HeadHook
from stillhouse.models.vocabulary import match_vocabularies
from stillhouse.tasks.text.packing import packed
from stillhouse.teachers.model import TeacherModel
from tests import tiny


def kl(a, b):
    return (a * (a / b).log()).sum(-1)


FORMULAS = {
    "forward_kl": lambda q, p: kl(p, q),
    "reverse_kl": lambda q, p: kl(q, p),
    "jsd": lambda q, p: 0.3 * kl(p, 0.3 * p + 0.7 * q) + 0.7 * kl(q, 0.3 * p + 0.7 * q),
    "skew_kl": lambda q, p: kl(p, 0.1 * p + 0.9 * q),
    "skew_reverse_kl": lambda q, p: kl(q, 0.1 * q + 0.9 * p),
    "tvd": lambda q, p: (p - q).abs().sum(-1) / 2,
    "taid": lambda q, p: -((0.6 * q.detach().log() + 0.4 * p.log()).softmax(-1) * q.log()).sum(-1),
}
TOKENS = torch.randint(3, 50, (24,), generator=torch.Generator().manual_seed(0))
PROMPT = 5
ROWS = len(TOKENS) - PROMPT


@pytest.fixture(autouse=True)
def _uneven_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "CPU_CHUNK", 259 * 7)
    monkeypatch.setattr(chunked, "CPU_RUN", 259 * 3)


class Words:
    def __init__(self, tokens):
        self.tokens = list(tokens)

    def get_vocab(self):
        return {str(token): number for number, token in enumerate(self.tokens)}

    def get_added_vocab(self):
        return {}


def ours(student, teacher=None, words=(range(259), range(259)), training=True, without_targets=False, **settings):
    """The objective, and the loss and figures of one batch, with its gradient in `student`."""
    settings = Loss(**{"distill": float(bool(teacher))} | settings)
    batch = packed([Example(TOKENS.numpy(), np.arange(len(TOKENS)) >= PROMPT, "", 0, 0)])
    used = batch.without_targets() if without_targets else batch
    weights = {name: getattr(settings, name) for name in ("ce", "distill", "hidden", "balance")}
    weights = {name: weight for name, weight in weights.items() if weight or name == "ce"}
    layers = [[pair[side] for pair in settings.hidden_layers] if settings.hidden else None for side in (0, 1)]
    teacher_output = None
    with torch.no_grad():
        if teacher:
            match = match_vocabularies(*map(Words, words), student.config.vocab_size, teacher.config.vocab_size)
            wrapper = TeacherModel(teacher, HeadHook(teacher), layers[1], match)
            wrapper.hook.calibrate(wrapper.inputs(batch))
            teacher_output = wrapper.teach(used, settings.top_k, settings.temperature)
            teacher = SimpleNamespace(match=match, state_widths=wrapper.widths())
        objective = Objective(student, HeadHook(student), settings, weights, [""], teacher, layers[0]).train(training)
        objective.hook.calibrate(batch.inputs)
    loss, sums = objective.loss(objective.run_student(used, teacher_output), objective.counts(batch))
    (3 * loss).backward()  # as a loss scale would
    return objective, loss.item(), objective.report(sums, training)


def logits(model, tokens=TOKENS):
    return model(input_ids=tokens[None, :-1]).logits[0, PROMPT - 1 :].double()


def cross_entropy(rows):
    return -rows.softmax(-1)[range(ROWS), TOKENS[PROMPT:]].log()


def assert_same(student, loss, plain, expected):
    (3 * expected).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for (name, weight), other in zip(student.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.double(), other.grad.double(), rtol=1e-3, atol=1e-5, msg=name)


def test_every_divergence_has_a_formula():
    assert set(FORMULAS) == {name for name, kind in Divergence.named.items() if "stillhouse" in kind.__module__}


@pytest.mark.parametrize(("ce", "temperature"), [(0.0, 1.0), (0.3, 2.0)])
@pytest.mark.parametrize("name", FORMULAS)
def test_divergences_match_float64(name, ce, temperature):
    student, teacher = tiny.causal_lm(), tiny.causal_lm(seed=1, hidden_size=48, initializer_range=0.3)
    plain = copy.deepcopy(student).double()
    _, loss, metrics = ours(
        student, teacher, divergence=name, ce=ce, distill=0.7, temperature=temperature, jsd_beta=0.3
    )
    rows = logits(plain)
    distance = FORMULAS[name]((rows / temperature).softmax(-1), (logits(teacher.double()) / temperature).softmax(-1))
    assert_same(student, loss, plain, (ce * cross_entropy(rows) + 0.7 * temperature**2 * distance).mean())
    assert [metrics["loss"], metrics["distill"]] == pytest.approx([loss, distance.mean().item()], rel=1e-5)


@pytest.mark.parametrize(("name", "k"), [("forward_kl", 5), ("reverse_kl", 5), ("jsd", 1000)])
def test_top_k_pools_the_tail_of_both_models(name, k):
    """A k beyond the vocabulary leaves one token in the tail, which is the whole divergence."""
    student, teacher = tiny.causal_lm(), tiny.causal_lm(seed=1, hidden_size=48, initializer_range=0.3)
    plain = copy.deepcopy(student).double()
    _, loss, _ = ours(student, teacher, divergence=name, ce=0, temperature=2, jsd_beta=0.3, top_k=k)
    q, p = (logits(plain) / 2).softmax(-1), (logits(teacher.double()) / 2).softmax(-1)
    if k == 5:
        tops = [one.gather(1, p.topk(k).indices) for one in (q, p)]
        q, p = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops)
    assert_same(student, loss, plain, 4 * FORMULAS[name](q, p).mean())


@pytest.mark.parametrize("name", FORMULAS)
def test_divergences_stay_finite_where_probabilities_underflow(name):
    student = torch.tensor([[0.0, -300.0, 200.0]], requires_grad=True)
    teacher = torch.tensor([[300.0, 0.0, -200.0]])
    value = make_divergence(Loss(divergence=name))(student.log_softmax(-1), teacher.log_softmax(-1))
    assert value.isfinite().all()
    assert torch.autograd.grad(value.sum(), student)[0].isfinite().all()


HEADS = {
    "gemma2": {"final_logit_softcapping": 0.7, "attn_logit_softcapping": None, "head_dim": 8},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
    "phi": {"tie_word_embeddings": False},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


@pytest.mark.parametrize("kind", HEADS)
def test_capped_scaled_and_biased_heads(kind):
    student, teacher = (tiny.causal_lm(kind, seed, **HEADS[kind]) for seed in (0, 1))
    if kind == "phi":
        student.lm_head.bias.data.normal_()
    plain = copy.deepcopy(student)
    loss, rows = ours(student, teacher)[1], logits(plain)
    assert_same(student, loss, plain, (cross_entropy(rows) + kl(logits(teacher).softmax(-1), rows.softmax(-1))).mean())


def test_a_bias_beside_the_head():
    from transformers import EsmConfig, EsmForMaskedLM

    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "position_embedding_type": "rotary"}
    student = EsmForMaskedLM(EsmConfig(vocab_size=259, pad_token_id=1, mask_token_id=2, **shape, **quiet))
    student.esm.contact_head = None
    student.lm_head.bias.data.normal_()
    plain = copy.deepcopy(student)
    assert_same(student, ours(student)[1], plain, cross_entropy(logits(plain)).mean())


def test_a_head_that_cannot_be_reproduced_is_refused():
    student = tiny.causal_lm()
    student.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.flip(-1)))
    with pytest.raises(InputError, match="changes its logits"):
        ours(student)


def test_padded_columns_are_left_out_of_the_divergence():
    student, teacher = (tiny.causal_lm("phi", n, vocab_size=n, tie_word_embeddings=False) for n in (56, 64))
    student.lm_head.bias.data[50:] = teacher.lm_head.bias.data[50:] = 60
    plain = copy.deepcopy(student)
    loss = ours(student, teacher, (range(50), range(50)), ce=0)[1]
    assert_same(student, loss, plain, kl(logits(teacher)[:, :50].softmax(-1), logits(plain)[:, :50].softmax(-1)).mean())


def test_a_reordered_superset_is_translated():
    student, teacher = tiny.causal_lm(vocab_size=50), tiny.causal_lm(seed=1, vocab_size=60)
    order = torch.randperm(60)
    place, plain = order.argsort(), copy.deepcopy(student)
    loss = ours(student, teacher, (range(50), order.tolist()), ce=0)[1]
    expected = kl(logits(teacher, place[TOKENS])[:, place[:50]].softmax(-1), logits(plain).softmax(-1))
    assert_same(student, loss, plain, expected.mean())


def test_a_teacher_with_two_tokens_swapped_teaches_the_same(recipe, tmp_path):
    teacher = tiny.causal_lm(seed=1)
    tiny.run(recipe, tmp_path / "plain", teacher__name=tiny.save(tmp_path / "teacher", teacher))
    ids = tiny.tokenizer().convert_tokens_to_ids(["1", "o"])
    teacher.lm_head.weight.data[ids] = teacher.lm_head.weight.data[ids[::-1]]
    swapped = tiny.save(tmp_path / "swapped", teacher, tiny.tokenizer(swap=("1", "o")))
    tiny.run(recipe, tmp_path / "run", teacher__name=swapped)
    assert tiny.curve(tmp_path / "run") == pytest.approx(tiny.curve(tmp_path / "plain"), rel=1e-5)


def test_unrelated_vocabularies_are_refused():
    with pytest.raises(InputError, match="another tokenizer"):
        match_vocabularies(Words(range(50)), Words(range(10, 60)), 50, 50)


@pytest.mark.parametrize("pairs", [[], [(0, 1), (1, 2)]])
def test_hidden_matching(pairs):
    student, teacher = tiny.causal_lm(), tiny.causal_lm(seed=1, hidden_size=48, num_hidden_layers=3)
    plain = copy.deepcopy(student)
    objective, loss, _ = ours(student, teacher, distill=0, hidden=2.5, hidden_layers=pairs)
    states = [model(TOKENS[None, :-1], output_hidden_states=True).hidden_states for model in (plain, teacher)]
    assert all(projection.weight.grad.abs().sum() > 0 for projection in objective.projections)
    errors = [
        torch.nn.functional.mse_loss(projection(states[0][first]), states[1][second])
        for projection, (first, second) in zip(objective.projections, pairs or [(-1, -1)], strict=True)
    ]
    assert_same(student, loss, plain, cross_entropy(logits(plain)).mean() + 2.5 * sum(errors) / len(errors))


def test_focal_loss():
    student = tiny.causal_lm(vocab_size=50, initializer_range=0.3)
    plain = copy.deepcopy(student)
    ce = cross_entropy(logits(plain))
    assert_same(student, ours(student, focal=2)[1], plain, ((1 - (-ce).exp()) ** 2 * ce).mean())


def test_the_balance_loss_does_not_vanish_with_cross_entropy():
    student = tiny.causal_lm("mixtral", num_local_experts=4)
    teacher, plain = copy.deepcopy(student), copy.deepcopy(student)
    loss = ours(student, teacher, ce=0, balance=0.1)[1]
    expected = 0.1 * plain(TOKENS[None, :-1], output_router_logits=True).aux_loss
    assert_same(student, loss, plain, expected + 0 * logits(plain).sum())


def test_validation_reports_cross_entropy_and_forward_kl_whatever_is_trained():
    student, teacher = tiny.causal_lm(), tiny.causal_lm(seed=1)
    metrics = ours(student, teacher, training=False, divergence="taid", temperature=3, ce=0, focal=2)[2]
    rows = logits(student)
    assert metrics == pytest.approx(
        {
            "loss": cross_entropy(rows).mean().item(),
            "forward_kl": kl(logits(teacher).softmax(-1), rows.softmax(-1)).mean().item(),
            "accuracy": (rows.argmax(-1) == TOKENS[PROMPT:]).double().mean().item(),
            "agreement": (rows.argmax(-1) == logits(teacher).argmax(-1)).double().mean().item(),
            "teacher_loss": cross_entropy(logits(teacher)).mean().item(),
            "teacher_accuracy": (logits(teacher).argmax(-1) == TOKENS[PROMPT:]).double().mean().item(),
            "tokens": ROWS,
        },
        rel=1e-5,
    )


def test_a_pass_without_rows_gives_zeros_not_none():
    objective, loss, _ = ours(
        tiny.causal_lm(tie_word_embeddings=False), tiny.causal_lm(), without_targets=True, hidden=1
    )
    assert loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in objective.parameters())


@pytest.mark.parametrize(("alpha", "adaptive"), [(5e-4, True), (0.9, True), (0.9, False)])
def test_taid_follows_its_schedule(recipe, tmp_path, teacher, alpha, adaptive):
    recipe |= {"teacher.name": teacher, "loss.divergence": "taid", "train.max_steps": 8}
    tiny.run(recipe, tmp_path / "run", loss__taid={"alpha": alpha, "adaptive": adaptive, "beta": 0.5, "end": 0.95})
    t, momentum, previous, above = 0.4, 0, None, 0
    for row in tiny.metrics(tmp_path / "run"):
        assert row["taid_t"] == pytest.approx(t, rel=1e-9)
        floor = 0.4 + 0.55 * row["step"] / 8
        if not adaptive:
            t = floor
        elif previous is not None:
            momentum = 0.5 * momentum + 0.5 * (previous - row["distill"]) / (previous + 1e-15)
            t = min(0.95, max(floor, t + alpha / (1 + math.exp(-momentum)) * (1 - t)))
        previous, above = row["distill"], above + (t > floor + 1e-9)
    assert bool(above) == (adaptive and alpha > 0.5)


MEMORY = """
import re, sys, torch
from stillhouse.batch import Batch
from stillhouse.models.vocabulary import Match
from stillhouse.losses.objective import Objective
from stillhouse.models.head import HeadHook
from stillhouse.teachers.model import TeacherModel
from types import SimpleNamespace
from stillhouse.config.schema import Loss
from tests import tiny

def size(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

models = [tiny.causal_lm(vocab_size=100_000, hidden_size=16, num_hidden_layers=1) for _ in range(2)]
match, settings, rows = Match(*[torch.arange(100_000)] * 3), Loss(distill=1), torch.arange(2048)
teacher = TeacherModel(models[0], HeadHook(models[0]), None, match)
facts = SimpleNamespace(match=match, state_widths=[])
objective = Objective(models[1], HeadHook(models[1]), settings, {"ce": 1, "distill": 1}, [""], facts)
batch = Batch({"input_ids": rows.view(16, 128)}, rows, rows, rows, rows)
before = size("VmRSS")
objective.loss(objective.run_student(batch, teacher.teach(batch)), objective.counts(batch))[0].backward()
with torch.no_grad():
    objective.eval().loss(objective.run_student(batch, teacher.teach(batch)), objective.counts(batch))
print(size("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_full_logits_never_exist():
    root = tiny.Path(tiny.__file__).parents[1]
    extra = int(subprocess.run([sys.executable, "-c", MEMORY], cwd=root, capture_output=True, check=True).stdout)
    assert extra < 2048 * 100_000 * 4 / 3
