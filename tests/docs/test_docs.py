"""The README and the manual: tutorials run as written, other commands parse, and keys and links exist."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from stillhouse.cli.app import KEY
from stillhouse.config.flags import recipe_from_words
from stillhouse.config.loading import flatten, keys, load_recipe
from tests import stand_ins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = [page for page in PAGES if page.parent.name == "tutorials"]
COMMANDS = typer.main.get_command(app).commands
KEYS = [key for key, _ in keys()]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LEAST = ["model.name=m", "data.train=d", "output=o"]
# The stand-ins have fewer layers than the real models.
SMALLER = {"--layers": "2"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def commands_in(block):
    """The words after `stillhouse`, behind a launcher too. A synopsis, with its [brackets], is no command."""
    for line in block.replace("\\\n", " ").splitlines():
        found = re.search(r"(?:^|-m |--module |srun )stillhouse ([a-z]+(?: .*)?)$", line.strip().removeprefix("$ "))
        if found and not re.search(r" \[(--|key=|RECIPE)", found[1]):
            words = shlex.split(found[1], comments=True)
            yield words[: next((n for n, word in enumerate(words) if word in ("|", ">", "&&")), len(words))]


def is_key(key):
    """Or the start of one. Below a key that holds a mapping, the names are the user's."""
    names = key.rstrip(".*").split(".")
    return any(all(map(fnmatchcase, names, one.split("."))) for one in KEYS)


@each(TUTORIALS)
def test_a_tutorial_runs_as_written(page, tmp_path, monkeypatch, reports):
    """The files that it shows are written, and those that it only names are made up."""
    monkeypatch.chdir(tmp_path)
    text = text_of(page)
    models = re.findall(r"\b(?:HuggingFaceTB|openai)/[\w-]+|\brna-small", text)
    task = stand_ins.modality_of(*models)
    for name in models:
        stand_ins.make_model(name, task)
    shown = re.findall(r"`([\w/.-]+)`:\n\n```\w*\n(.*?)```", text, re.DOTALL)
    for name, block in shown:
        if name.endswith(".jsonl"):
            stand_ins.write_rows(Path(name), list(map(json.loads, block.splitlines())), task)
        else:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(block, encoding="utf-8")
    for name in re.findall(r"\bdata/[\w/-]+\.\w+", text):
        if f"--output {name}" not in text:
            stand_ins.make_data(name, task)

    ran = set()
    for language, block in FENCE.findall(text):
        if language == "python":
            exec(block, {})
        for words in commands_in(block):
            words = [SMALLER.get(before, word) for before, word in zip(["", *words], words, strict=False)]
            result = CliRunner().invoke(app, words, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            assert result.stdout or words[0] in ("train", "cache"), words
            ran.add(words[0])
    assert ran >= {"check", "train", "eval", "predict"}
    for name in re.findall(r"`((?:runs|exports)/[\w/.-]+)`", text):
        assert Path(name).exists()


@each(PAGES)
def test_commands_and_recipes_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    for language, block in FENCE.findall(text_of(page)):
        if language == "yaml" and KEY.match(f"{next(iter(flat := flatten(yaml.safe_load(block))))}="):
            assert [key for key in flat if not is_key(key)] == []
        for name, *words in commands_in(block):
            assert name in COMMANDS
            given = [word for word in words if word != "..."]
            parsed = COMMANDS[name].make_context(name, list(given)).params
            if name in ("train", "check", "cache"):
                _parse_recipe(list(parsed["words"]), complete="..." not in words)
            elif overrides := [word for word in given if KEY.match(word)]:
                load_recipe({"model.name": "m"}, overrides)


def _parse_recipe(words, complete):
    """A recipe of the reader's own stands for the least that a run needs."""
    if words and words[0].endswith(".yaml") and not words[0].startswith("recipes/"):
        words, complete = words[1:], False
    for word in words:
        if word.endswith(".json"):  # DeepSpeed's configuration
            Path(word.rpartition("=")[2]).write_text("{}")
    recipe_from_words(words if complete else [*LEAST, *words])


@each(PAGES)
def test_keys_and_commands_in_the_prose_exist(page):
    prose = FENCE.sub("", text_of(page))
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    named = re.findall(rf"[`' ]((?:{sections})\.[a-z_][\w.*]*)(?=[`=])", prose)
    files = (".py", ".md", ".json", ".jsonl", ".yaml", ".csv", ".tsv", ".txt", ".safetensors", ".gguf", ".bin")
    assert [key for key in named if not is_key(key) and not key.endswith(files)] == []
    assert set(re.findall(r"`stillhouse ([a-z]+)", prose)) <= COMMANDS.keys()


@each(PAGES)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", text_of(page))):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(path)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], target


def test_the_command_reference_has_every_command_flag_and_function():
    text = text_of(ROOT / "docs" / "commands.md")
    synopsis = dict(re.findall(r"^stillhouse (\w+)(.*(?:\n {4,}.*)*)", FENCE.findall(text)[0][1], re.MULTILINE))
    assert synopsis.keys() == COMMANDS.keys()
    for name, command in COMMANDS.items():
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        assert set(re.findall(r"--[\w-]+", synopsis[name])) == flags, name
    assert [name for name in stillhouse.__all__ if not re.search(rf"`{name}[`(]", text)] == []
