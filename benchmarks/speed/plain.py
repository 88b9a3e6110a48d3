"""Plain transformers and PEFT loops on the same batches, as a training script has them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from PIL import Image
from torch import Tensor
from torch.nn.functional import kl_div
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    WhisperForConditionalGeneration,
)

from benchmarks.speed.workloads import LR, chat, updates_of
from stillhouse.tasks.speech.audio import read_audio

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Rows = list[dict[str, Any]]


def whisper(settings: dict[str, Any]) -> dict[str, Any]:
    student = _adapted(WhisperForConditionalGeneration, settings)
    teacher = WhisperForConditionalGeneration.from_pretrained(settings["teacher"], dtype=torch.float32).to(DEVICE)
    processor = AutoProcessor.from_pretrained(settings["student"])
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")

    def loss(rows: Rows) -> Tensor:
        clips = [read_audio(Path(row["audio"]), 16000) for row in rows]
        heard = processor.feature_extractor(clips, sampling_rate=16000, return_tensors="pt")["input_features"]
        text = processor.tokenizer([f" {row['text']}" for row in rows], padding=True, return_tensors="pt").to(DEVICE)
        inputs = {
            "input_features": heard.to(DEVICE),
            "decoder_input_ids": text["input_ids"][:, :-1],
            "use_cache": False,
        }
        with torch.no_grad():
            log_p = teacher(**inputs).logits.log_softmax(-1)
        log_q = student(**inputs).logits.log_softmax(-1)
        return kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)[text["attention_mask"][:, 1:] > 0].mean()

    return _train(student, loss, settings)


def vision(settings: dict[str, Any]) -> dict[str, Any]:
    student = _adapted(AutoModelForImageTextToText, settings)
    processor = AutoProcessor.from_pretrained(settings["student"])
    processor.image_processor.do_image_splitting = processor.image_processor.do_resize = False
    processor.tokenizer.padding_side = "right"

    def loss(rows: Rows) -> Tensor:
        chats = [
            [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat(row)] for row in rows
        ]
        for turns in chats:
            turns[0]["content"].insert(0, {"type": "image"})
        texts = [processor.apply_chat_template(turns).rstrip("\n") for turns in chats]
        prompts = [processor.apply_chat_template(turns[:1], add_generation_prompt=True) for turns in chats]
        pictures = [[Image.open(row["image"])] for row in rows]
        inputs = processor(text=texts, images=pictures, padding=True, add_special_tokens=False, return_tensors="pt")
        replies = [
            processor.tokenizer.tokenize(text[len(prompt) :]) for text, prompt in zip(texts, prompts, strict=True)
        ]
        inputs["labels"] = _labels(inputs, list(map(len, replies)))
        return student(**inputs.to(DEVICE), use_cache=False).loss

    return _train(student, loss, settings)


def liger_distil(settings: dict[str, Any]) -> dict[str, Any]:
    from liger_kernel.transformers import LigerFusedLinearJSD

    teacher = AutoModelForCausalLM.from_pretrained(settings["teacher"], dtype=_dtype(settings)).to(DEVICE)
    fused = LigerFusedLinearJSD(jsd_beta=0.0)  # forward KL

    def head(hidden: Tensor, weight: Tensor, targets: Tensor, read: Callable[[Any], Tensor]) -> Tensor:
        with torch.no_grad():
            teacher_hidden = read(teacher)
        return fused(hidden, weight, teacher_hidden, teacher.lm_head.weight.detach(), targets)

    return _liger(settings, head)


def liger_finetune(settings: dict[str, Any]) -> dict[str, Any]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    fused = LigerFusedLinearCrossEntropyLoss()
    return _liger(settings, lambda hidden, weight, targets, _: fused(weight, hidden, targets))


def _liger(settings: dict[str, Any], head: Callable[..., Tensor]) -> dict[str, Any]:
    """Liger gets the supervised rows only, as our loss does."""
    student = AutoModelForCausalLM.from_pretrained(settings["student"], dtype=torch.float32).to(DEVICE)
    tokenizer, dtype = AutoTokenizer.from_pretrained(settings["student"], padding_side="right"), _dtype(settings)

    def loss(rows: Rows) -> Tensor:
        texts = [tokenizer.apply_chat_template(chat(row), tokenize=False).rstrip("\n") for row in rows]
        inputs = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt").to(DEVICE)
        targets = _labels(inputs, [len(tokenizer.tokenize(row["answer"])) + 1 for row in rows])[:, 1:]

        def read(model: Any) -> Tensor:
            return model.model(**inputs, use_cache=False).last_hidden_state[:, :-1][targets >= 0].to(dtype)

        return head(read(student), student.lm_head.weight.to(dtype), targets[targets >= 0], read)

    return _train(student, loss, settings)


def _dtype(settings: dict[str, Any]) -> torch.dtype:
    return torch.bfloat16 if settings.get("precision") == "bf16" else torch.float32


def _labels(inputs: Any, replies: list[int]) -> Tensor:
    """Of right-padded rows that end in replies of these lengths."""
    left = inputs["attention_mask"].flip(1).cumsum(1).flip(1)
    return inputs["input_ids"].masked_fill((left == 0) | (left > left.new_tensor(replies)[:, None]), -100)


def _adapted(kind: Any, settings: dict[str, Any]) -> Any:
    base = kind.from_pretrained(settings["student"], dtype=torch.float32)
    return PeftModel.from_pretrained(base, settings["adapter"], is_trainable=True).to(DEVICE)


def _train(model: Any, loss_of: Callable[[Rows], Tensor], settings: dict[str, Any]) -> dict[str, Any]:
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, weight_decay=0, fused=True)
    seconds, losses, dtype = [], [], _dtype(settings)
    for rows in updates_of(settings):
        began = time.perf_counter()
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            loss = loss_of(rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return {"seconds": seconds, "losses": losses}
