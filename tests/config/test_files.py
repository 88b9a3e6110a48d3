"""Recipes as people type them, their limits, and the credentials that they must not hold. All keys here are made up."""

import json

import pytest

from stillhouse import InputError
from stillhouse.config.deepspeed import merge_deepspeed
from stillhouse.config.loading import dump_recipe, load_recipe

CLEAN = """\
output: café
model:
  name: m
data:
  train: d
  language: no
  curriculum:
    - until_epoch: 1
      difficulties: [easy, hard]
optim:
  lr: 1e-4
"""
KEYS = {"output": "café", "model.name": "m", "data.train": "d", "data.language": "no", "optim.lr": 0.0001}
KEYS["data.curriculum"] = [{"until_epoch": 1, "difficulties": ["easy", "hard"]}]
FORMS = {
    **{name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs indent": CLEAN.replace("  ", "\t"),
    "tabs after keys": CLEAN.replace(": ", ":\t").replace(", ", ",\t"),
    "tabs at line ends": CLEAN.replace("\n", "\t\n\t\n\t# note\n"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
    "an empty section": CLEAN + "train:\n  # epochs: 2\n",
    "dotted and nested": "data.train: d\n" + CLEAN.replace("  train: d\n", ""),
    "merged": CLEAN.replace("  lr: 1e-4", "  <<: {lr: 1}\n  lr: 1e-4"),
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, *overrides):
        (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_recipe(tmp_path / "r.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_recipe(load, form):
    assert load(FORMS[form]).model_dump() == load_recipe(KEYS).model_dump()


def test_names_and_texts_stay_as_they_are_typed(load):
    text = "loss: {class_weights: {true: 2, no: 3, 1.0: 4}}\n"
    text += "data.tasks.a.prompt: |\n  x:\xa0y\n  \tz\ndata: {tasks: {b: {}}}"
    recipe = load(text, "model.name=m", "output=2026_01_15", "train.max_steps=10_000")
    assert recipe.loss.class_weights == {"true": 2, "no": 3, "1.0": 4}
    assert {name: task.prompt for name, task in recipe.data.tasks.items()} == {"a": "x:\xa0y\n\tz\n", "b": None}
    assert (recipe.output, recipe.train.max_steps) == ("2026_01_15", 10_000)
    assert load(dump_recipe(recipe)).model_dump() == recipe.model_dump()


def doubling(shape):
    return "a0: &a0 {x: 1}, " + ", ".join(f"a{n + 1}: &a{n + 1} " + shape % f"*a{n}, *a{n}" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 1\n  lr: 2\n", "line 3: the key 'lr' appears twice"),
        ("optim:\n  lr: 1\noptim.lr: 2\n", "line [23]: the key 'optim.lr' appears twice"),
        ("optim:\n  clip: 1\n\tlr: 1\n", "line 3.*not tabs"),
        ("model.name: m\noptim:\n  lr: 0,1\n", "line 3: optim.lr: .*number"),
        ("model.name: m\ntrain:\n  epoch: 1\n", "line 3: Unknown key train.epoch"),
        ("model.name: m\ndata:\n  tasks:\n    a:\n", "line 4: .*such as data.tasks.a.train"),
        ('output: "C:\\Users\\me"', "line 1: .*single quotation marks"),
        ("lora:\n  targets: [a, b\n\noutput: o\n", "bracket or quotation mark on line 2"),
        ("a: b\nc: \x1b[0m", "line 2: a control character"),
        ("output: !!int x", "does not fit its type"),
        ("output: " + "9" * 5000, "does not fit its type"),
        ("- a\n", "must be a mapping"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
        ("{" + doubling("[%s]") + "}", "more than 100,000 values"),
        ("{" + doubling("{<<: [%s]}") + "}", "more than 100,000 values"),
        ("a: &a 1\nb: [" + "*a, " * 1001 + "]", "line 2: more than 1,000 aliases"),
        ("a: &a [*a]", "holds itself"),
        ("a: " + "[" * 101 + "]" * 101, "nested more than 100"),
        ("a:\n" + "- " * 2000, "nested more than 100"),
        ('{"text": "a data file"}\n' * 50_000, "limited to 1 MB"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_broken_file_is_refused_with_its_place_and_cause(load, text, message):
    with pytest.raises(InputError, match=rf"r\.yaml.*{message}"):
        load(text)


def test_an_override_has_the_same_limits_and_no_line(load):
    with pytest.raises(InputError, match="more than 100,000 values"):
        load(CLEAN, "model.config={" + doubling("{<<: [%s]}") + "}")
    with pytest.raises(InputError, match=r"^optim\.lr"):
        load(CLEAN, "optim.lr=fast")


def with_deepspeed(folder, content):
    (folder / "ds.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return merge_deepspeed(load_recipe(KEYS, {"engine.deepspeed_config": folder / "ds.json"}))


def test_deepspeed_files(tmp_path):
    settings = {"tensorboard": {"job_name": "café"}}
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        recipe = with_deepspeed(tmp_path, json.dumps(settings, ensure_ascii=False).encode(encoding))
        assert recipe.engine.deepspeed_config == settings
    for values, message in {'1, "gradient_clipping": 2': "appears twice", "NaN": "finite", "1,\n": "line \\d"}.items():
        with pytest.raises(InputError, match=rf"ds\.json.*{message}"):
            with_deepspeed(tmp_path, f'{{"gradient_clipping": {values}}}')


@pytest.mark.parametrize(
    ("key", "form", "secret"),
    [
        ("track.wandb", "{}", "0123456789abcdef" * 2),
        ("model.name", "https://me:{}@example.invalid/m", "pass#word"),
        ("data.train", "https://{}@example.invalid/a.csv", "made-up-login-token"),
        ("data.validation", "[a, 'https://example.invalid/a.csv?X-Amz-Signature={}']", "0a1b2c3d4e5f"),
        ("model.token", "{}", "hf_" + "aB3" * 11),
        ("data.tasks.a.prompt", "Use {}.", "sk-proj-" + "aB3" * 11),
        ("engine.deepspeed_config.comet.api_key", "{}", "madeup"),
    ],
)
def test_a_credential_is_refused_and_not_repeated(monkeypatch, key, form, secret):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef" * 2)
    with pytest.raises(InputError, match=f"^{key} holds a token") as refusal:
        load_recipe(KEYS, [f"{key}={form.format(secret)}"])
    assert secret not in repr(refusal.value)


def test_a_credential_in_a_deepspeed_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"ds\.json: .*comet\.api_key holds a token.*COMET_API_KEY"):
        with_deepspeed(tmp_path, '{"comet": {"enabled": true, "api_key": "madeup"}}')


def test_names_that_resemble_credentials_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    keys = {"output": f"{tmp_path}/whisper-sk-common-voice-17-lr1e-4-batch-16-second", "data.train": "a/b:c@test"}
    keys |= {"model.config.mask_token": "x", "data.tasks.a.prompt": "Clone ssh://git@example.invalid/a?key=1"}
    assert load_recipe(KEYS | keys).output == keys["output"]
