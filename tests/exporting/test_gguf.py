import io
import os
import shutil

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.exporting import llama_cpp, modelfile
from stillhouse.exporting.llama_cpp import LlamaCpp
from tests import tiny


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """SentencePiece, as the converter knows only published BPE tokenizers."""
    try:
        LlamaCpp.find(quantizes=True)
    except InputError as missing:
        pytest.skip(str(missing))
    from sentencepiece import SentencePieceTrainer

    folder, pieces = tmp_path_factory.mktemp("gguf"), io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["what is the sum ok"] * 9),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        minloglevel=2,
    )
    (base := folder / "base").mkdir()
    (base / "tokenizer.model").write_bytes(pieces.getvalue())
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    words = LlamaTokenizer.from_pretrained(base, chat_template="<s>" + template)
    model = tiny.causal_lm(vocab_size=280, intermediate_size=64, num_attention_heads=2, bos_token_id=1)
    keys = {"model.name": tiny.save(base, model, words), "data.validation_share": 0, "lora.rank": 2}
    keys["data.train"] = tiny.write_rows(folder / "train.jsonl", tiny.sums(2))
    tiny.run(keys, folder / "run", optim__lr=0.05)
    return folder / "run"


@pytest.fixture(scope="module")
def exported(run):
    """The figures, and the unquantised file: the converter takes seconds to start, so it runs once."""
    quantize = LlamaCpp.quantize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LlamaCpp, "quantize", lambda *given: (shutil.copy(given[1], run.parent), quantize(*given)))
        metrics = stillhouse.export(run, format="gguf", output=run.parent / "out", quantize="q4_0")
    return metrics, run.parent / "model.gguf"


def test_llama_cpp_writes_the_trained_text_and_quantisation_is_measured(run, exported):
    from gguf import GGUFReader

    metrics, out = exported[0], run.parent / "out"
    assert metrics["identical"] == metrics["samples"] == 5
    assert metrics["difference"] < 1e-3 < metrics["quantized"]["kl"] < 1
    assert 0.3 < metrics["quantized"]["agreement"] < 1
    assert sorted(path.name for path in out.iterdir()) == ["Modelfile", "README.md", "export.json", "model.gguf"]
    file = GGUFReader(out / "model.gguf")
    assert "Q4_0" in {tensor.tensor_type.name for tensor in file.tensors}
    assert (
        file.fields["tokenizer.chat_template"].contents() == AutoTokenizer.from_pretrained(run / "model").chat_template
    )
    assert 'PARAMETER stop "</s>"' in (out / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("weights", "it writes|off by"),
        ("template", "its chat template or tokenizer gives"),
        ("cut", "cannot load the export"),
    ],
)
def test_a_wrong_file_leaves_nothing(monkeypatch, run, exported, tmp_path, fault, message):
    whole = exported[1].read_bytes()
    wrong = {"template": whole.replace(b"%}assistant:", b"%}Assistant:"), "cut": whole[:-999]}.get(fault, whole)
    monkeypatch.setattr(LlamaCpp, "convert", lambda _, __, file, *___: file.write_bytes(wrong))
    with pytest.raises(StillhouseError, match=message):
        stillhouse.export(run.parent / "base" if fault == "weights" else run, format="gguf", output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_what_is_missing_or_fails_is_named(monkeypatch, student, tmp_path):
    def refusal():
        with pytest.raises(StillhouseError) as error:
            stillhouse.export(student, format="gguf", output=tmp_path / "out")
        return str(error.value)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(llama_cpp, "find_spec", lambda _: None)
    assert "pip install 'stillhouse[gguf]'" in refusal()
    monkeypatch.setattr(llama_cpp, "find_spec", lambda _: True)
    assert "llama-server, which is not on PATH. Install llama.cpp: conda install" in refusal()
    (tmp_path / "llama-server").touch(0o755)
    assert "convert_hf_to_gguf.py, which is not on PATH" in refusal()
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise NotImplementedError('unknown tokenizer')")
    assert "cannot convert this model: NotImplementedError: unknown tokenizer" in refusal()
    assert sorted(os.listdir(tmp_path)) == ["convert_hf_to_gguf.py", "llama-server"]  # noqa: PTH208


def renderer(template):
    words = tiny.tokenizer(template)
    return lambda chat: words.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def test_the_modelfile_keeps_a_default_system_message_and_leaves_the_start_token_to_ollama():
    default = """<s>{% if messages[0].role != 'system' %}<|im_start|>system\nSay \"\"\".<|im_end|>\n{% endif %}"""
    text = modelfile.modelfile("m.gguf", renderer(default + tiny.CHATML), "<s>", "<|im_end|>")
    assert r'{{- else }}{{ "<|im_start|>system\nSay \"\"\".<|im_end|>\n<|im_start|>user\n" }}{{ end }}' in text
    assert r'{{ if .System }}{{ "<|im_start|>system\n" }}{{ .System }}' in text
    assert "<s>" not in text and text.count('"""') == 2


def test_a_template_that_counts_turns_gets_no_wrong_translation(caplog):
    text = modelfile.modelfile(
        "m.gguf", renderer("{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}"), "", ""
    )
    assert text == "FROM ./m.gguf\n"
    assert "Add a TEMPLATE" in caplog.text


def test_a_pruned_vocabulary_is_exported(run, tmp_path):
    found = stillhouse.shrink(run.parent / "base", output=tmp_path / "student", vocabulary=274, examples=1)
    metrics = stillhouse.export(tmp_path / "student", format="gguf", output=tmp_path / "out")
    assert found["vocabulary"] == 274 and metrics["identical"] == metrics["samples"]
