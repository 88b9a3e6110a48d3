"""Tiny random vision-language models of the real classes, and images and videos made on the spot."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Idefics3Processor,
    Qwen2_5_VLProcessor,
)
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from stillhouse.config.loading import load_recipe
from stillhouse.data.records import Record
from stillhouse.training.build import resolve_run
from tests import tiny

# As SmolVLM's own, it shows nothing of a message whose content is a plain string.
SMOL = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>"
    "{% endif %}{% endfor %}<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {"vocab_size": 320, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 1024, "initializer_range": 0.1}
TEXT |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}


class QwenStills(Qwen2_5_VLProcessor):
    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **_):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def tokenizer(*special):
    words = tiny.tokenizer(template=None)
    words.add_tokens(list(special), special_tokens=True)
    return words


def smolvlm(width=32, side=32, mean=0.5, kind="idefics3"):
    """An image is (side / 16)^2 image tokens."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles)
    sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    images = Idefics3ImageProcessorPil(image_mean=[mean] * 3, **sizes)
    processor = Idefics3Processor(images, words, image_seq_len=(side // 16) ** 2, chat_template=SMOL)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        kind,
        text_config=TEXT | {"model_type": "llama", "hidden_size": width},
        vision_config=vision | {"image_size": side, "patch_size": 8, "initializer_range": 0.1},
        scale_factor=2,
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=2,
    )
    return config, processor


def qwen(width=32):
    """An image is one token for each 28 x 28 pixels."""
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    words = tokenizer(*(f"<|{token}|>" for token in names.values()))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [width // 8, width // 16, width // 16]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": width}
    config = AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=TEXT | {"hidden_size": width, "rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1], "window_size": 56, "initializer_range": 0.1},
        **{f"{name}_token_id": words.convert_tokens_to_ids(f"<|{token}|>") for name, token in names.items()},
    )
    return config, QwenStills(Qwen2VLImageProcessorPil(), words, chat_template=QWEN)


def qwen3():
    """Its first vision layer's output is also added to the first language layer's."""
    earlier, processor = qwen()
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 14, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text = TEXT | {"hidden_size": 32, "head_dim": 16, "rope_parameters": earlier.text_config.rope_parameters}
    ids = {name: value for name, value in vars(earlier).items() if name.endswith("_token_id")}
    return AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=vision, **ids), processor


def save(folder, config, processor, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma 3's projection starts at zero, and would show it nothing
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    for name in ("processor_config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("QwenStills", "Qwen2_5_VLProcessor"))
    return str(folder)


def noise(path, seed=0, size=(84, 56)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path)
    return path.name


def counting_video(path, frames=50, rate=10, codec="libx264", rotation=0):
    """Frame n is grey 5n, but for a red top left corner. It has B-frames, and a key frame every 12."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "12", "bf": "2", "qmin": "1", "qmax": "1"})
        stream.width, stream.height, stream.pix_fmt = 64, 32, "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            pixels = np.full((32, 64, 3), 5 * number, np.uint8)
            pixels[:8, :8] = 255, 0, 0
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path.name


def number_of(picture):
    """Which frame of a counting video this is."""
    return round(float(np.mean(picture.getpixel((picture.width // 2, picture.height // 2)))) / 5)


def make_task(model, **keys):
    """In `keys`, `__` stands for the dot."""
    return resolve_run(load_recipe({"model.name": model} | {k.replace("__", "."): v for k, v in keys.items()})).task


def encode(vision, folder, *rows, task=""):
    records = [Record(str(folder / "rows.jsonl"), n, json.loads(json.dumps(row))) for n, row in enumerate(rows, 1)]
    return list(vision.encode(records, task))
