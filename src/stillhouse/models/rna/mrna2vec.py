"""mRNA2vec's codon encoder, from its checkpoint file. It is a T5 encoder without a head, so it teaches states only."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import T5Config, T5EncoderModel

from stillhouse.errors import InputError, first_line

CLS, PAD, UNK, SEP, MASK, FIRST_CODON = range(6)
BASES = "AUCG"  # the codon abc has the id FIRST_CODON + 16a + 4b + c
MAX_TOKENS = 128  # in its pretraining
SUFFIXES = (".pt", ".pth")
NAMES_WITHIN = 2**22  # bytes


class CodonConfig(T5Config):
    model_type = "mrna2vec"


def codon_config(file: str) -> Any:
    """The file holds no configuration, so the shape is read from the tensors."""
    weights = _weights(file)
    block = "encoder.block.0.layer."
    try:
        vocabulary, width = weights["shared.weight"].shape
        buckets, heads = weights[f"{block}0.SelfAttention.relative_attention_bias.weight"].shape
        inner, feed_forward = (
            len(weights[f"{block}{name}.weight"]) for name in ("0.SelfAttention.q", "1.DenseReluDense.wi")
        )
    except KeyError as error:
        raise _not_mrna2vec(file, f"it has no tensor {error}") from None
    if vocabulary != FIRST_CODON + 64:
        raise _not_mrna2vec(file, f"it has {vocabulary} tokens, not {FIRST_CODON + 64}")
    return CodonConfig(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=inner // heads,
        d_ff=feed_forward,
        num_heads=heads,
        num_layers=sum(name.endswith("SelfAttention.q.weight") for name in weights),
        relative_attention_num_buckets=buckets,
        pad_token_id=PAD,
        is_encoder_decoder=False,
    )


def load_codon_encoder(file: str, config: Any, dtype: torch.dtype | str) -> Any:
    model, report = T5EncoderModel.from_pretrained(
        None, config=config, state_dict=_weights(file), dtype=dtype, output_loading_info=True, use_kernels=False
    )
    if odd := sorted([*report["missing_keys"], *report["unexpected_keys"]]):
        raise _not_mrna2vec(file, f"{len(odd)} tensors, such as {odd[0]}, are missing or are not a T5 encoder's")
    return model


def _weights(file: str) -> dict[str, Tensor]:
    """By the names that T5EncoderModel uses, whatever modules were wrapped around it."""
    _refuse_ernie_rna(file)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise _not_mrna2vec(file, "it is damaged, or holds objects that could run code when loaded") from None
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise _not_mrna2vec(file, f"it cannot be read as a torch file ({first_line(error)})") from error
    weights = content.get("encoder", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict):
        raise _not_mrna2vec(file, "it has no tensors under the key 'encoder'")
    weights = {str(name): tensor for name, tensor in weights.items() if isinstance(tensor, Tensor)}
    prefix = next((name.removesuffix("shared.weight") for name in weights if name.endswith("shared.weight")), "")
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _refuse_ernie_rna(file: str) -> None:
    """Told by its tensors' names, which come first in a torch file. Nothing is unpickled."""
    try:
        with Path(file).open("rb") as stream:
            opening = stream.read(NAMES_WITHIN)
    except OSError as error:
        raise _not_mrna2vec(file, f"it cannot be read ({error.strerror})") from None
    if b"sentence_encoder." in opening and b"twod_proj." in opening:
        raise InputError(
            f"{file} is ERNIE-RNA's original checkpoint: a pickle of fairseq's, which only its authors' code can run. "
            "Name its port to transformers instead, multimolecule/ernierna. That needs `pip install multimolecule`; "
            "the package and its weights are under the AGPL."
        )


def _not_mrna2vec(file: str, cause: str) -> InputError:
    return InputError(f"{file} is not an mRNA2vec checkpoint: {cause}. Name that file, or another model's folder.")
