import math
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, EuroBertConfig, EuroBertForMaskedLM

from stillhouse.models.rna.config import TOKENS, RnaConfig
from stillhouse.models.rna.tokenizer import rna_tokenizer
from tests import tiny_rna

ROWS = ["GGGAAA<mask>CCUN", "ACGU"]


@pytest.fixture(scope="module")
def inputs():
    return dict(rna_tokenizer(64)(ROWS, padding=True, return_tensors="pt"))


def test_the_preset_has_a_few_million_parameters():
    assert AutoModelForMaskedLM.from_config(RnaConfig()).num_parameters() == 3_150_652


def test_the_tokenizer_reads_every_spelling_alike():
    tokenizer = rna_tokenizer(64)
    assert {tuple(tokenizer(text)["input_ids"]) for text in ("ACGU", "acgu", "ACGT", "ac-g. t")} == {(1, 5, 6, 7, 8, 2)}
    assert tokenizer.tokenize("RyN<mask>?") == ["N", "N", "N", "<mask>", "<unk>"]
    assert tokenizer.decode([5, 6, 4, 8]) == "AC<mask>U"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_without_the_prior_it_is_transformers_own_bidirectional_llama(inputs, attention):
    ours = tiny_rna.model(pairing_bias=False)
    ours.config._attn_implementation = attention
    shape = tiny_rna.SHAPE | {"vocab_size": 10, "rms_norm_eps": 1e-6, "pad_token_id": 0}
    theirs = EuroBertForMaskedLM(EuroBertConfig(**shape, bos_token_id=1, eos_token_id=2, mask_token_id=4)).eval()
    theirs.load_state_dict(ours.state_dict())
    first, second = (one(**inputs, labels=inputs["input_ids"], output_hidden_states=True) for one in (ours, theirs))
    torch.testing.assert_close(first.logits, second.logits)
    torch.testing.assert_close(first.loss, second.loss)
    torch.testing.assert_close(first.hidden_states, second.hidden_states)


def test_the_prior_is_the_mlp_of_the_pairing_matrix(inputs):
    prior, ids = tiny_rna.model().model.prior, inputs["input_ids"]
    selected = torch.zeros_like(ids, dtype=torch.bool)
    selected[0, [2, 7]] = True
    pairs = {("A", "U"): 2, ("U", "A"): 2, ("G", "C"): 3, ("C", "G"): 3, ("G", "U"): 0.8, ("U", "G"): 0.8}
    matrix = torch.tensor([[[pairs.get((TOKENS[a], TOKENS[b]), 0.0) for b in row] for a in row] for row in ids])
    matrix[0, [2, 7], :] = matrix[0, :, [2, 7]] = -1
    expected = prior.to_heads(torch.nn.functional.gelu(prior.expand(matrix[..., None]))).permute(0, 3, 1, 2)
    torch.testing.assert_close(prior(ids, selected, torch.float32), expected)


def test_the_prior_biases_the_first_layer_alone(inputs):
    on, off = tiny_rna.model(), tiny_rna.model(pairing_bias=False)
    off.load_state_dict(on.state_dict(), strict=False)
    for layer in (on.model.layers[0], off.model.layers[0]):  # so the second layers get the same input
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    ids = inputs["input_ids"][:1]
    with_it, without = (one(ids, output_attentions=True).attentions for one in (on, off))
    bias = on.model.prior(ids, ids == 4, torch.float32)
    torch.testing.assert_close(with_it[0], (without[0].log() + bias).softmax(-1))
    torch.testing.assert_close(with_it[1], without[1])
    assert (with_it[0] - without[0]).abs().max() > 0.01


def test_experts_and_their_balance_follow_the_formula_token_by_token():
    experts = tiny_rna.model(use_experts=True).model.layers[0].mlp.double()
    hidden = torch.randn(2, 9, 32, dtype=torch.float64)
    real = torch.arange(9) < torch.tensor([[9], [4]])
    output, balance = experts(hidden, real)
    expected = 0.0
    for row, length in enumerate((9, 4)):
        picks, means = torch.zeros(4).double(), torch.zeros(4).double()
        for place in range(length):
            token = hidden[row, place]
            p = experts.router(token).softmax(-1)
            a, b = p.argsort(descending=True)[:2].tolist()
            routed = (p[a] * experts.routed[a](token) + p[b] * experts.routed[b](token)) / (p[a] + p[b])
            torch.testing.assert_close(output[row, place], experts.shared(token) + routed)
            picks[[a, b]] += 1 / (2 * length)
            means += p / length
        expected += 4 * (picks * means).sum() * length / 13
    torch.testing.assert_close(balance, expected)


def test_an_expert_that_no_token_picks_still_gets_a_gradient():
    experts = tiny_rna.model(use_experts=True).model.layers[0].mlp
    experts(torch.randn(1, 1, 32), torch.ones(1, 1, dtype=torch.bool))[0].sum().backward()
    assert sorted(bool(expert.up_proj.weight.grad.any()) for expert in experts.routed) == [False, False, True, True]


def test_padding_changes_nothing(inputs):
    model = tiny_rna.model(use_experts=True)
    torch.testing.assert_close(model(**inputs).logits[1, :6], model(inputs["input_ids"][1:, :6]).logits[0])


def test_a_saved_model_loads_with_the_same_logits(inputs, tmp_path):
    folder, expected = tiny_rna.save(tmp_path, use_experts=True), tiny_rna.model(use_experts=True)(**inputs).logits
    loaded = AutoModelForMaskedLM.from_pretrained(folder)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    again = AutoTokenizer.from_pretrained(folder)([row.lower() for row in ROWS], padding=True, return_tensors="pt")
    torch.testing.assert_close(loaded(**again).logits, expected)
    torch.testing.assert_close(loaded.lm_head(AutoModel.from_pretrained(folder)(**again)[0]), expected)


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, stillhouse; assert not {'torch', 'transformers'} & set(sys.modules)",
        "from transformers import AutoModelForMaskedLM; import stillhouse",
    ],
)
def test_importing_the_package_is_enough_for_the_auto_classes(imports, tmp_path):
    code = f"{imports}\nfrom transformers import AutoModelForMaskedLM\n"
    code += f"print(type(AutoModelForMaskedLM.from_pretrained({tiny_rna.save(tmp_path)!r})).__name__)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("RnaForMaskedLM\n"), result.stderr


def test_the_router_learns_from_the_task_with_one_expert_per_token():
    experts = tiny_rna.model(use_experts=True, num_experts_per_tok=1).model.layers[0].mlp
    experts(torch.randn(1, 8, 32), torch.ones(1, 8, dtype=torch.bool))[0].sum().backward()
    assert experts.router.weight.grad.norm() > 1e-3


def test_it_follows_its_configurations_flags_and_works_under_peft(inputs, tmp_path):
    model = AutoModel.from_pretrained(tiny_rna.save(tmp_path), output_hidden_states=True)
    output = model(**inputs)
    assert len(output.hidden_states) == 3
    torch.testing.assert_close(model(**inputs, inputs_embeds=output.hidden_states[0])[0], output[0])
    adapted = get_peft_model(model, LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"]))
    torch.testing.assert_close(adapted(**inputs)[0], output[0])


def test_the_helix_prior_sums_its_table_over_the_neighbours_that_are_not_selected(inputs):
    prior, ids = tiny_rna.model(helix_flank=2).model.helices, inputs["input_ids"][:1]
    assert prior.table[0, 0, 1, 2] > 0 > prior.table[0, 0, 0, 0]  # CG, AA
    torch.nn.init.normal_(prior.table)
    selected = (torch.arange(13) == 2)[None]
    bases = {n: token - 5 for n, token in enumerate(ids[0].tolist()) if 5 <= token <= 8 and n != 2}
    expected = torch.zeros(4, 13, 13)
    for i, j in torch.cartesian_prod(torch.arange(13), torch.arange(13)).tolist():
        for number, k in enumerate((-2, -1, 1, 2)):
            if i + k in bases and j - k in bases:
                expected[:, i, j] += prior.table[:, number, bases[i + k], bases[j - k]]
        if j:
            expected[:, i, j] -= 8 * (abs(i - j) < 4) + 0.5 * math.log(max(1, abs(i - j)))
    torch.testing.assert_close(prior(ids, selected, torch.float32)[0], expected)
