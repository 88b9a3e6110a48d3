"""Other models that follow the same conventions."""

import json

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3Processor, LlavaProcessor
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

import stillhouse
from stillhouse import InputError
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


@pytest.mark.parametrize("family", [llava, gemma3, smolvlm2])
def test_the_loss_is_the_models_own_and_the_saved_model_answers(family, recipe, rows, tmp_path):
    config, processor = family()
    name = tiny_vision.save(tmp_path / "model", config, processor)
    result = tiny.run(recipe, tmp_path / "run", model__name=name)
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


def test_a_saved_qwen_names_its_own_processor_class(qwen, tmp_path):
    tiny_vision.make_task(qwen, vision__max_pixels=5000).save(tmp_path, set())
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert (saved["processor_class"], saved["image_processor"]["size"]["longest_edge"]) == ("Qwen2_5_VLProcessor", 5000)
