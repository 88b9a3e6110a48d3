"""Tiny random models and data, and runs on them. Nothing here needs the network."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import stillhouse
from stillhouse.run.checkpoint import steps_in

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
SHARED = Path(__file__).parents[2] / "shared" / "data"
CASES = Path(__file__).parent / "cases"


def tokenizer(template=CHATML, adds_start=False, swap=(), extra=(), merges=()):
    """One token per byte, and one for each merge. Pad and end-of-text are the same token."""
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), *extra]
    if swap:
        first, second = map(tokens.index, swap)
        tokens[first], tokens[second] = tokens[second], tokens[first]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if adds_start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    ends = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def causal_lm(kind="llama", seed=0, **changes):
    shape = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None, "initializer_range": 0.1}
    if kind != "bloom":
        shape |= {"max_position_embeddings": 256}
    if kind not in ("gpt2", "bloom"):
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes)).eval()


def save(folder, model=None, words=None):
    (model or causal_lm()).save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def sums(count, start=0):
    """Questions and answers of uneven lengths."""
    numbers = range(start, start + count)
    return [{"question": f"{n}+{n * n}?", "answer": f"{n + n * n}" + " ok" * (n % 4)} for n in numbers]


def run(recipe, output, **changes):
    """Trains on a recipe of dotted keys. In `changes`, `__` stands for the dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return stillhouse.train(recipe | {"output": str(output)} | changes)


def metrics(output, split="train"):
    rows = map(json.loads, (Path(output) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def curve(output):
    """Loss and gradient norm of each step, in one list. Adam hides a wrong scale from the loss, but not the norm."""
    return [row[key] for row in metrics(output) for key in ("loss", "grad_norm")]


def last_tensors(output):
    files = sorted(steps_in(Path(output) / "checkpoints")[-1].glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_run(first, second):
    """Bit for bit: weights, Adam's moments, and every metrics row but for its times and memory."""
    torch.testing.assert_close(last_tensors(first), last_tensors(second), rtol=0, atol=0)
    for split in ("train", "validation"):
        rows = [
            [{k: v for k, v in row.items() if "second" not in k and "memory" not in k} for row in metrics(one, split)]
            for one in (first, second)
        ]
        assert rows[0] == rows[1]
