"""Random weights in the real models' shapes, and made-up rows of the real rows' lengths. A character is a token."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARTS = "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
# Width, layers, heads, key heads and feed-forward width of SmolLM2-135M and -360M; the first three of the Whispers.
SMOL, WHISPER = ((576, 30, 9, 3, 1536), (960, 32, 15, 5, 2560)), ((384, 4, 6), (768, 12, 12))


def models(suite: str, folder: Path, shrunk: int) -> list[str | None]:
    """The student and the teacher. `shrunk` divides their widths and depths, to try the suite out."""
    make = {"whisper": _whisper, "vision": _smolvlm}.get(suite, _smollm)
    names: list[str | None] = [None, None]
    for size in range(1 if suite in ("finetune", "vision") else 2):
        for part in make(size, shrunk):
            part.save_pretrained(folder / f"model-{size}")
        names[size] = str(folder / f"model-{size}")
    return names


def rows(suite: str, folder: Path, count: int) -> list[dict[str, Any]]:
    draw, made = np.random.default_rng(0), []

    def text(least: int, most: int) -> str:
        return "".join(draw.choice(list("abcdefghij"), draw.integers(least, most)))

    for number in range(count):
        if suite == "whisper":
            with wave.open(path := str(folder / f"{number}.wav"), "wb") as file:
                file.setparams((1, 2, 16000, 0, "NONE", ""))
                file.writeframes(draw.integers(-3000, 3000, 16000 * 10, np.int16).tobytes())
            made.append({"audio": path, "text": text(15, 45)})
        elif suite == "vision":
            Image.fromarray(draw.integers(0, 256, (512, 512, 3), np.uint8)).save(path := str(folder / f"{number}.jpg"))
            made.append({"image": path, "question": text(8, 12), "answer": text(2, 5)})
        else:
            made.append({"question": text(40, 100), "answer": text(40, 170)})
    return made


def _vocabulary(size: int) -> dict[str, int]:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return {token: n for n, token in enumerate([*alphabet, *(f"unused{n}" for n in range(size - len(alphabet)))])}


def _tokenizer(size: int, special: list[str]) -> Any:
    core = Tokenizer(BPE(_vocabulary(size - len(special)), []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHATML, **ends)


def _llama(size: int, shrunk: int, words: Any) -> Any:
    width, layers, heads, key_heads, inner = SMOL[size]
    return transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=width // shrunk,
        num_hidden_layers=max(1, layers // shrunk),
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=inner // shrunk,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=words.eos_token_id,
    )


def _smollm(size: int, shrunk: int) -> list[Any]:
    words = _tokenizer(49152 // shrunk, ["<|im_start|>", "<|im_end|>"])
    return [transformers.LlamaForCausalLM(_llama(size, shrunk, words)), words]


def _smolvlm(size: int, shrunk: int) -> list[Any]:
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    words = _tokenizer(49280 // shrunk, marks + tiles)
    tower = {"hidden_size": 768 // shrunk, "intermediate_size": 3072 // shrunk, "num_attention_heads": 12}
    tower |= {"num_hidden_layers": max(1, 12 // shrunk), "image_size": 512, "patch_size": 16}
    ids = {"image_token_id": words.convert_tokens_to_ids("<image>"), "pad_token_id": words.pad_token_id}
    config = transformers.Idefics3Config(
        text_config=_llama(size, shrunk, words), vision_config=tower, scale_factor=4, **ids
    )
    images = Idefics3ImageProcessorPil(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    template = CHATML.replace("{{ m.content }}", PARTS)
    processor = transformers.Idefics3Processor(images, words, image_seq_len=64, chat_template=template)
    return [transformers.Idefics3ForConditionalGeneration(config), processor]


def _whisper(size: int, shrunk: int) -> list[Any]:
    controls = [
        f"<|{name}|>" for name in ("startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps")
    ]
    plain = _vocabulary(51865 // shrunk - 1 - len(controls))
    words = transformers.WhisperTokenizer(plain | {"<|endoftext|>": len(plain)}, [], extra_special_tokens=controls)
    words.pad_token = "<|endoftext|>"
    ids, (width, layers, heads) = words.get_vocab(), WHISPER[size]
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], len(plain))
    ends["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    shape = {"vocab_size": len(ids), "d_model": width // shrunk, "begin_suppress_tokens": None}
    for part in ("encoder", "decoder"):
        shape |= {f"{part}_layers": max(1, layers // shrunk), f"{part}_attention_heads": heads}
        shape |= {f"{part}_ffn_dim": 4 * width // shrunk}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**shape | ends))
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": ids["<|en|>"]},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
        **ends,
    )
    return [model, words, transformers.WhisperFeatureExtractor()]
