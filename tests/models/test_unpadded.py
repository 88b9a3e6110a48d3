"""Without padding, each family gives the outputs and gradients of its plain forward pass."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification

from stillhouse import InputError
from stillhouse.models import unpadded

SHAPE = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
LENGTHS = torch.tensor([3, 20, 1, 9, 19, 8])


def model_and_inputs(kind, first_only):
    torch.manual_seed(0)
    width = {"hidden_dim" if kind == "distilbert" else "intermediate_size": 24}
    auto_class = AutoModelForSequenceClassification if first_only else AutoModelForTokenClassification
    model = auto_class.from_config(AutoConfig.for_model(kind, **SHAPE, **width, initializer_range=0.3))
    mask = torch.arange(20) < LENGTHS[:, None]
    inputs = {"input_ids": torch.randint(2, 30, mask.shape).where(mask, 1), "attention_mask": mask.long()}
    return model.double().eval(), inputs


@pytest.mark.parametrize("first_only", [True, False])
@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert"])
def test_outputs_and_gradients_are_the_plain_ones(kind, first_only):
    model, inputs = model_and_inputs(kind, first_only)
    mask = inputs["attention_mask"]

    def run(**extra):
        logits = model(**inputs, **extra).logits
        logits = logits if first_only else logits[mask.bool()]
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    plain = run()
    unpadded.prepare(model)
    rows = []
    first = next(module for name, module in model.named_modules() if name.endswith(("query", "q_lin")))
    first.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0].shape[:2].numel()))
    torch.testing.assert_close(run(layout=unpadded.layout_of(mask, first_only)), plain)
    torch.testing.assert_close(run(), plain)
    assert rows == [LENGTHS.sum(), mask.numel()]


def test_a_model_that_loses_the_layout_is_refused(monkeypatch):
    model, inputs = model_and_inputs("bert", first_only=True)
    inputs = {name: value[1:2] for name, value in inputs.items()}
    unpadded.prepare(model)
    unpadded.check(model, inputs, first_only=True)
    model.set_attn_implementation("eager")  # all texts now attend to each other
    monkeypatch.setattr(model.bert, "_create_attention_masks", lambda **_: (None, None))
    with pytest.raises(InputError, match="without its padding"):
        unpadded.check(model, inputs, first_only=True)
