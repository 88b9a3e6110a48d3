"""Other models that follow the same conventions."""

import json
import logging
import sys

import numpy as np
import pytest
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    Gemma3Processor,
    InternVLProcessor,
    Llama4Processor,
    LlavaProcessor,
)
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

import stillhouse
from stillhouse import InputError
from stillhouse.tasks.vision.stills import Llama4ImageProcessor, PixtralProcessor, _without_video, processor_class
from tests import tiny
from tests.tasks.vision import tiny_vision
from tests.tasks.vision.test_training import own_loss
from tests.tasks.vision.tiny_vision import QWEN, TEXT

PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 8}


def llava():
    words = tiny_vision.tokenizer("<image>")
    images = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = AutoConfig.for_model(
        "llava",
        text_config=TEXT | {"model_type": "llama", "hidden_size": 32},
        vision_config=TOWER | {"model_type": "clip_vision_model"},
        image_token_index=words.convert_tokens_to_ids("<image>"),
    )
    return config, LlavaProcessor(images, words, chat_template=QWEN.replace(PLACE, "<image>\n"), **options)


def gemma3():
    """Its image tokens attend to each other both ways, which takes its `token_type_ids`."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = tiny_vision.tokenizer(*names.values())
    words._set_model_specific_special_tokens(names)
    config = AutoConfig.for_model(
        "gemma3",
        text_config=TEXT | {"hidden_size": 32, "head_dim": 16},
        vision_config=TOWER | {"vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": words.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    images, template = (
        Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        QWEN.replace(PLACE, names["boi_token"]),
    )
    return config, Gemma3Processor(images, words, chat_template=template, image_seq_length=4)


def smolvlm2():
    config, processor = tiny_vision.smolvlm(kind="smolvlm")
    processor.image_processor.do_image_splitting = processor.image_processor.do_resize = False
    return config, processor


def internvl():
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    words = tiny_vision.tokenizer(*names.values())
    words._set_model_specific_special_tokens({f"{name}_token": token for name, token in names.items()})
    config = AutoConfig.for_model(
        "internvl",
        text_config=TEXT | {"model_type": "qwen2", "hidden_size": 32},
        vision_config=TOWER,
        image_token_id=words.context_image_token_id,
    )
    images, stills = (
        GotOcr2ImageProcessorPil(size=32, max_patches=4),
        _without_video(InternVLProcessor, "InternVLProcessor"),
    )
    return config, stills(images, words, image_seq_length=4, chat_template=QWEN.replace(PLACE, "<IMG_CONTEXT>\n"))


def mistral3():
    words = tiny_vision.tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    config = AutoConfig.for_model(
        "mistral3",
        text_config=TEXT | {"model_type": "mistral", "hidden_size": 32, "head_dim": 16},
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 64},
        image_token_index=words.convert_tokens_to_ids("[IMG]"),
    )
    images = PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
    return config, PixtralProcessor(images, words, 8, 2, QWEN.replace(PLACE, "[IMG]"))


def llama4():
    names = ("image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator")
    words = tiny_vision.tokenizer(*(f"<|{name}|>" for name in names))
    widths = {"intermediate_size": 64, "projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
    config = AutoConfig.for_model(
        "llama4",
        text_config=TEXT | {"hidden_size": 32, "head_dim": 16, "intermediate_size_mlp": 16, "num_local_experts": 2},
        vision_config=TOWER | widths,
        image_token_index=words.convert_tokens_to_ids("<|patch|>"),
    )
    images = Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    return config, Llama4Processor(images, words, patch_size=8, chat_template=QWEN.replace(PLACE, "<|image|>"))


def gemma4():
    config = AutoConfig.from_pretrained(tiny.CASES / "gemma4")
    processor = processor_class(config).from_pretrained(tiny.CASES / "gemma4")
    processor.image_processor.max_soft_tokens = 70
    return config, processor


@pytest.mark.parametrize(
    ("family", "tiling"),
    [
        *((one, False) for one in (llava, gemma3, smolvlm2, internvl, mistral3, llama4, gemma4)),
        (internvl, True),
        (llama4, True),
    ],
)
def test_the_loss_is_the_models_own_and_the_saved_model_answers(family, tiling, recipe, rows, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    config, processor = family()
    name = tiny_vision.save(tmp_path / "model", config, processor)
    result = tiny.run(recipe, tmp_path / "run", model__name=name, vision__tiling=tiling, loss__balance=0)
    assert "does not take its features back" not in caplog.text and "torchvision" not in sys.modules
    if family in (internvl, llama4) and not tiling:
        processor.image_processor.max_patches = 1
    expected = own_loss(AutoModelForImageTextToText.from_pretrained(name), processor, rows, tmp_path)
    assert tiny.curve(result.output)[0] == pytest.approx(expected.item(), rel=1e-5)
    assert stillhouse.evaluate(result.output, recipe["data.train"])["loss"] < expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "has no chat template"), (QWEN.replace(PLACE, ""), "shows 0 '<image>' for 1 images")],
)
def test_a_model_whose_template_cannot_show_an_image_is_refused(tmp_path, template, cause):
    config, processor = tiny_vision.smolvlm()
    processor.chat_template = template
    with pytest.raises(InputError, match=cause):
        tiny_vision.make_task(tiny_vision.save(tmp_path, config, processor))


def test_gemma_4_is_built_from_its_settings_alone(tmp_path):
    keys = {"model.name": str(tiny.CASES / "gemma4"), "model.init": "random", "data.validation_share": 0}
    for rows in ("images/colour.jsonl", "plain.jsonl"):
        assert tiny.run(keys, tmp_path / rows, data__train=str(tiny.CASES / rows), train__max_steps=1).steps == 1


@pytest.mark.parametrize("family", [internvl, llama4])
def test_tiling_is_obeyed_and_saved_and_can_be_turned_on_again(family, tmp_path):
    def tiles(task):
        return len(task.processor.pixels([Image.new("RGB", (64, 64))])["pixel_values"])

    name = tiny_vision.save(tmp_path, *family())
    assert tiles(tiny_vision.make_task(name, vision__tiling=True)) == 5
    (plain := tiny_vision.make_task(name)).save(tmp_path, set())
    assert tiles(plain) == json.loads((tmp_path / "preprocessor_config.json").read_text())["max_patches"] == 1
    assert tiles(tiny_vision.make_task(name, vision__tiling=True)) == 5


def test_an_image_is_the_tokens_and_tiles_that_transformers_gives_with_torchvision():
    processor = mistral3()[1]
    made = processor(text=["[IMG]"], images=[Image.new("RGB", (40, 20))])
    assert processor.tokenizer.decode(made["input_ids"][0]) == "[IMG]" * 3 + "[IMG_BREAK]" + "[IMG]" * 3 + "[IMG_END]"
    made = Llama4ImageProcessor(size={"height": 32, "width": 32})([Image.new("RGB", (80, 20), "white")])
    assert made["aspect_ratios"].tolist() == [[1, 3]]
    white = np.isclose(made["pixel_values"][:, 0], 1).sum((1, 2))
    assert white.tolist() == [32 * 20, 32 * 20, 16 * 20, 32 * 32]


def test_a_saved_qwen_names_its_own_processor_class(qwen, tmp_path):
    tiny_vision.make_task(qwen, vision__max_pixels=5000).save(tmp_path, set())
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert (saved["processor_class"], saved["image_processor"]["size"]["longest_edge"]) == ("Qwen2_5_VLProcessor", 5000)
