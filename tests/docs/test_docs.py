"""The README and the manual: each guide's first section runs, other commands parse, and keys and links exist."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import typer
import yaml
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from stillhouse.cli.app import KEY
from stillhouse.config import flags
from stillhouse.config.loading import flatten, keys, load_recipe
from tests import stand_ins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [ROOT / "docs" / f"{name}.md" for name in ("text", "speech", "vision", "rna")]
COMMANDS = typer.main.get_command(app).commands
KEYS = [key for key, _ in keys()]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LEAST = ["model.name=m", "data.train=d", "output=o"]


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


@each(GUIDES)
def test_a_guides_first_section_runs_as_written(page, tmp_path, monkeypatch, reports):
    """The files that it shows are written, and those that it only names are made up."""
    monkeypatch.chdir(tmp_path)
    text = text_of(page).split("\n## ")[1]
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
        stand_ins.make_data(name, task)

    ran = set()
    for language, block in FENCE.findall(text):
        if language == "python":
            exec(block, {})
        for words in commands_in(block):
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
            if name in ("train", "check", "cache") and not {"--list", "--clear"} & set(words):  # those need no recipe
                _parse_recipe(list(parsed["words"]), complete="..." not in words)
            elif overrides := [word for word in given if KEY.match(word)]:
                teacher_key = {"teacher.name": "t"} if name == "distill" else {}  # its first argument
                load_recipe({"model.name": "m"} | teacher_key, overrides)


def _parse_recipe(words, complete):
    """A recipe of the reader's own stands for the least that a run needs."""
    if words and words[0].endswith(".yaml") and not words[0].startswith("recipes/"):
        words, complete = words[1:], False
    for word in words:
        if word.endswith(".json"):  # DeepSpeed's configuration
            Path(word.rpartition("=")[2]).write_text("{}")
    flags.recipe_from_words(words if complete else [*LEAST, *words])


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


@pytest.mark.parametrize("link", ["other.md#there", "other.md#gone", "gone.md", "../recipes/gone.yaml"])
def test_the_site_builds_only_if_its_links_resolve(link, tmp_path):
    (tmp_path / "index.md").write_text(f"[the licence](../LICENSE) and [a link]({link})")
    (tmp_path / "other.md").write_text("# There")
    site = tmp_path.with_name(f"{tmp_path.name}-site")
    config = load_config(
        str(ROOT / "mkdocs.yml"), docs_dir=str(tmp_path), site_dir=str(site), nav=["index.md", "other.md"]
    )
    if "gone" in link:
        with pytest.raises(Abort):
            build(config)
    else:
        build(config)
        assert "the licence (<code>LICENSE</code>)" in text_of(site / "index.html")


def test_the_command_reference_has_every_command_and_function():
    text = text_of(ROOT / "docs" / "commands.md")
    assert set(re.findall(r"^\| \[`(\w+)`\]", text, re.MULTILINE)) == COMMANDS.keys()
    assert [name for name in stillhouse.__all__ if not re.search(rf"`{name}[`(]", text)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag(name):
    """The manual leaves the flags to `--help`."""
    options = [parameter for parameter in COMMANDS[name].params if parameter.opts[0].startswith("--")]
    assert [option.name for option in options if not option.help] == []


def test_help_gives_the_key_of_each_deepspeed_flag():
    text = CliRunner().invoke(app, ["train", "--help"]).stdout
    listed = dict(re.findall(r"^ +--(\w+) {2,}([\w.]+)$", text, re.MULTILINE))
    assert listed == {flag: key for flag, (key, _) in flags.KEYS.items()}
    assert [flag for flag in flags.TYPES if f"--{flag} " not in " ".join(text.split())] == []
