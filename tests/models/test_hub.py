"""The hub's own client, with a mock in place of its transport. No socket is opened."""

import errno
import hashlib
import json
import re
import socket
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, set_client_factory
from huggingface_hub.utils import _http

import stillhouse
from stillhouse import InputError
from tests import tiny

http = getattr(_http, "httpx2", None) or _http.httpx
NAME, COMMIT, LATER = "nobody/aggregated", "a" * 40, "b" * 40


def refusal(status, code=None):
    return lambda _: http.Response(status, headers={"X-Error-Code": code} if code else {})


def raising(kind, only=""):
    def fault(request):
        if request.url.path.endswith(only):
            raise kind("no answer")

    return fault


@pytest.fixture
def hub(student, tmp_path, monkeypatch):
    """It serves the tiny student, unless `fault` answers first. `waits` are the client's pauses between retries."""
    hub = SimpleNamespace(fault=lambda _: None, waits=[], branches={"main": COMMIT}, commits={COMMIT: student})

    def serve(request):
        if answer := hub.fault(request):
            return answer
        asked = re.search(r"/(resolve|revision|tree)/([^/]+)", request.url.path)
        revision = asked[2] if asked else "main"
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return refusal(404, "RevisionNotFound")(request)
        folder = Path(hub.commits[commit])
        headers, file = {"X-Repo-Commit": commit}, folder / request.url.path.rpartition("/")[2]
        if request.url.path.startswith(f"/api/models/{NAME}") and "/tree/" not in request.url.path:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            return http.Response(200, json={"id": NAME, "sha": commit, "siblings": files})
        if not file.is_file():
            return http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha1(file.read_bytes()).hexdigest()
        return http.Response(200, headers=headers, content=file.read_bytes())

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    monkeypatch.setattr(time, "sleep", hub.waits.append)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hooks = {"request": [_http.hf_request_event_hook]}
    set_client_factory(lambda: http.Client(transport=http.MockTransport(serve), event_hooks=hooks))
    yield hub
    set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        (refusal(401, "GatedRepo"), "Accept its licence.*hf auth login"),
        (refusal(403, "GatedRepo"), "Accept its licence.*hf auth login"),
        (refusal(401, "RepoNotFound"), "Check the name. If it is private"),
        (refusal(403), "a token that may read it"),
        (refusal(503), "cannot be reached"),
        (refusal(429), "cannot be reached"),
        (raising(http.ConnectError), "cannot be reached"),
        (raising(http.ReadTimeout), "cannot be reached"),
        (raising(http.ProxyError), "cannot be reached"),
    ],
)
@pytest.mark.parametrize("name", ["train", "evaluate", "label", "shrink", "export"])
def test_every_command_gives_the_remedy(hub, recipe, tmp_path, name, fault, remedy):
    hub.fault, data, output = fault, recipe["data.train"], tmp_path / "out.jsonl"
    commands = {
        "train": lambda: tiny.run(recipe, output, teacher__name=NAME),
        "evaluate": lambda: stillhouse.evaluate(NAME, data),
        "label": lambda: stillhouse.label(NAME, data, output=output),
        "shrink": lambda: stillhouse.shrink(NAME, layers=1, output=output),
        "export": lambda: stillhouse.export(NAME, format="merged", output=output),
    }
    with pytest.raises(InputError, match=f"(?s){NAME}.*{remedy}"):
        commands[name]()
    assert not output.exists()


def test_a_run_resumes_from_the_downloaded_copy_without_waiting(hub, recipe, tmp_path, caplog):
    recipe |= {"model.name": NAME, "lora.rank": 2}
    tiny.run(recipe, tmp_path / "run")
    hub.fault = raising(http.ConnectError)
    assert tiny.run(recipe, tmp_path / "run", train__epochs=2).steps == 6
    assert stillhouse.evaluate(NAME, recipe["data.train"], {"text.generate": False})["examples"] == 11
    assert "downloaded copies are used" in caplog.text
    assert not hub.waits
    assert not constants.HF_HUB_OFFLINE


def test_a_hub_that_goes_away_before_the_weights_are_here(hub, recipe, tmp_path):
    hub.fault = raising(http.ReadError, "model.safetensors")
    with pytest.raises(InputError, match="cannot be reached"):
        stillhouse.shrink(NAME, layers=1, output=tmp_path / "small")
    for fault in (hub.fault, raising(http.ConnectError)):
        hub.fault = fault
        with pytest.raises(InputError, match="cannot be reached"):
            tiny.run(recipe, tmp_path / "run", model__name=NAME)


def test_a_disk_that_a_download_fills(hub, recipe, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(InputError, match=r"Free some space.*HF_HOME"):
        tiny.run(recipe, tmp_path / "run", model__name=NAME)


def test_no_service_is_asked_to_convert_pickled_weights(hub, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *_, **__: pytest.fail("it was asked"))
    absent = refusal(404, "EntryNotFound")
    hub.fault = lambda request: absent(request) if request.url.path.endswith(".safetensors") else None
    with pytest.raises(InputError, match="Only safetensors"):
        tiny.run(recipe, tmp_path / "run", model__name=NAME)


def test_a_name_that_only_sounds_gated(recipe, tmp_path):
    (tmp_path / "aggregated").mkdir()
    with pytest.raises(InputError, match="files are whole"):
        tiny.run(recipe, tmp_path / "run", model__name=str(tmp_path / "aggregated"))


def move_on(hub, tmp_path):
    """`main` gets other weights and another chat template."""
    words = tiny.tokenizer(tiny.CHATML.replace("\n", " "))
    hub.commits[LATER] = tiny.save(tmp_path / "later", tiny.causal_lm(seed=5), words)
    hub.branches = {"main": LATER, "v1": COMMIT}


@pytest.mark.parametrize(
    "keys", [{"model.name": NAME, "lora.rank": 2}, {"teacher.name": NAME}, {"teachers.0.name": NAME}]
)
def test_a_run_keeps_to_the_commit_that_it_began_with(hub, recipe, validation, tmp_path, monkeypatch, keys):
    recipe |= keys | {"optim": {"lr": 1e-2, "schedule": "constant", "warmup": 0}, "data.validation": validation}
    tiny.run(recipe, tmp_path / "unbroken", train__epochs=2)
    tiny.run(recipe, tmp_path / "run")
    section = next(iter(keys)).removesuffix(".name")
    assert (tmp_path / "run" / "recipe.yaml").read_text().count(f"revision: {COMMIT}") == 1

    move_on(hub, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another-machine"))
    result = tiny.run(recipe, tmp_path / "run", train__epochs=2)
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    loss = stillhouse.evaluate(result.model, validation, {"text.generate": False})["loss"]
    assert loss == pytest.approx(result.after["validation"]["loss"], rel=1e-5)
    if "lora.rank" in keys:  # where PEFT looks for it too
        assert json.loads((result.model / "adapter_config.json").read_bytes())["revision"] == COMMIT
    with pytest.raises(InputError, match=f"revision was {COMMIT}, and is now {LATER}"):
        tiny.run(recipe | {f"{section}.revision": "main"}, tmp_path / "run")


def test_a_revision_picks_every_file_and_two_may_meet_in_one_run(hub, recipe, student, validation, tmp_path):
    move_on(hub, tmp_path)
    plain = {"text.generate": False, "teacher.name": hub.commits[LATER]}
    from_hub = stillhouse.evaluate(NAME, validation, plain | {"model.revision": "v1", "teacher.name": NAME})
    assert from_hub == stillhouse.evaluate(student, validation, plain) and from_hub["forward_kl"] > 0
    with pytest.raises(InputError, match="no such revision"):
        stillhouse.evaluate(NAME, validation, {"model.revision": "v2"})


def test_a_run_that_recorded_no_revision_resumes(hub, recipe, tmp_path):
    file = tiny.run(recipe, tmp_path / "run", model__name=NAME).output / "recipe.yaml"
    file.write_text(file.read_text().replace(f"revision: {COMMIT}", ""))
    assert stillhouse.train(file, {"train.epochs": 2}).steps == 6


def test_each_request_may_fail_twice_in_passing(hub, student, validation):
    seen = Counter()

    def twice(request):
        seen[request.method, request.url.path] += 1
        return refusal(503 if len(seen) % 2 else 502)(request) if seen[request.method, request.url.path] <= 2 else None

    hub.fault, keys = twice, {"text.generate": False}
    assert stillhouse.evaluate(NAME, validation, keys) == stillhouse.evaluate(student, validation, keys)
    assert ("GET", f"/{NAME}/resolve/{COMMIT}/model.safetensors") in seen and set(hub.waits) == {1, 2}


def test_a_chat_template_that_cannot_be_had_is_not_taken_for_none(hub, validation):
    hub.fault = lambda request: refusal(503)(request) if request.url.path.endswith(".jinja") else None
    with pytest.raises(InputError, match=r"(?s)tokenizer.*cannot be reached"):
        stillhouse.evaluate(NAME, validation)
