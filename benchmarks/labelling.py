"""`label` beside transformers' batched `generate`, on the same prompts, greedily.

    python -m benchmarks.labelling data/gsm8k/train.jsonl

The peer sorts its prompts by length, and is given its fastest batch size among `--batches`. Its time leaves out loading
the model, and ours does not.
"""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stillhouse
from stillhouse.engines.world import choose_device


def ours(name, prompts, most, clock):
    with tempfile.TemporaryDirectory() as folder:
        output, began = Path(folder, "rows.jsonl"), clock()
        options = {"output": output, "max_new_tokens": most, "max_repetition": 1.0}
        stillhouse.label(name, [{"prompt": one} for one in prompts], {"engine.precision": "fp32"}, **options)
        seconds = clock() - began
        rows = list(map(json.loads, output.read_text(encoding="utf-8").splitlines()))
        cut_off = map(json.loads, Path(f"{output}.rejected").read_text(encoding="utf-8").splitlines())
        chats = [row["messages"] for row in [*rows, *(one["row"] for one in cut_off)]]
    replies = {chat[0]["content"]: chat[-1]["content"].strip() for chat in chats}
    return seconds, [replies[prompt] for prompt in prompts]


def peer(name, prompts, most, clock, batch):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(choose_device("auto"))
    began, replies, in_order = clock(), {}, sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
    for start in range(0, len(prompts), batch):
        some = in_order[start : start + batch]
        chats = [[{"role": "user", "content": prompt}] for prompt in some]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs.to(model.device), max_new_tokens=most, do_sample=False)
        texts = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        replies |= dict(zip(some, map(str.strip, texts), strict=True))
    return clock() - began, [replies[prompt] for prompt in prompts]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path, help="JSON Lines with a `question`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 64, 100])
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    options = parser.parse_args()
    with options.rows.open(encoding="utf-8") as lines:
        prompts = [json.loads(line)["question"] for line in islice(lines, options.prompts)]
    job = options.model, prompts, options.max_new_tokens
    clock = time.process_time if options.clock == "cpu" else time.perf_counter
    seconds, replies = ours(*job, clock)
    print(f"stillhouse label: {seconds:.1f} s", flush=True)
    for batch in options.batches:
        theirs, texts = peer(*job, clock, batch)
        same = sum(own == other for own, other in zip(replies, texts, strict=True))
        print(
            f"generate, {batch} a batch: {theirs:.1f} s, {theirs / seconds:.2f} times ours; {same} texts are the same"
        )


if __name__ == "__main__":
    main()
