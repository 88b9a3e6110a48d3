"""The hub: pinning a model to one commit, riding out its faults, and going on without it when a model is here."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from stillhouse.errors import InputError, causes, first_line

log = logging.getLogger(__name__)

MARKERS = ("config.json", "adapter_config.json")
PASSING, WAITS = (500, 502, 503, 504), (1, 2, 4, 8)  # statuses, and the seconds before each retry
AWAY = "The hub cannot be reached. Check the network and HF_HUB_OFFLINE, try later, or name a local folder."


class Pinned(str):
    """A hub id that carries its commit, so that all of a model's files come from the same one."""

    commit: str


class HubDown(InputError):
    """Not one of the client's errors: transformers would take that for a missing file, such as a chat template."""


def revision_of(name: str | None) -> Any:
    """For `from_pretrained(name, revision=...)`. None for a folder."""
    return name.commit if isinstance(name, Pinned) else None


def pinned(name: str, revision: str | None = None) -> str:
    """A hub id with the commit that `revision` (default: main) stands for now. A folder comes back as it is."""
    if Path(name).exists() or isinstance(name, Pinned):
        return name
    _go_offline_if_away(name, revision)
    for marker in sorted(MARKERS, key=lambda file: not _is_downloaded(name, file, revision)):
        try:
            file = Path(hf_hub_download(name, marker, revision=revision))
        except errors.RemoteEntryNotFoundError:
            continue
        found = Pinned(name)
        found.commit = file.parent.name
        return found
    raise ValueError(f"it has neither {' nor '.join(MARKERS)}")


@contextmanager
def hub_session() -> Iterator[None]:
    """Around a command."""
    # For a model with pickled weights only, transformers would have a service open a pull request on its repository,
    # and then load that request's weights, which nobody has reviewed.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    offline = constants.HF_HUB_OFFLINE
    client: Any = get_session()
    send = client.send
    client.send = partial(_send_again, partial(type(client).send, client))
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, client.send = offline, send


def _send_again(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    """The client itself retries only some of its requests, and not a file's download."""
    for wait in (*WAITS, None):
        response = send(request, **options)
        if response.status_code not in PASSING or request.method not in ("GET", "HEAD"):
            return response
        response.close()
        if wait:
            log.info("The hub answered %d. Trying again in %d s.", response.status_code, wait)
            time.sleep(wait)
    raise HubDown(f"The hub answered {response.status_code} for {request.url.path}, {len(WAITS) + 1} times.\n{AWAY}")


def _is_downloaded(name: str, file: str, revision: str | None) -> bool:
    return isinstance(try_to_load_from_cache(name, file, revision=revision), str)


def _go_offline_if_away(name: str, revision: str | None) -> None:
    """Only if the model is downloaded. The client would retry for 23 s for each optional file."""
    marker = next((file for file in MARKERS if _is_downloaded(name, file, revision)), None)
    if constants.HF_HUB_OFFLINE or not marker:
        return
    try:
        get_hf_file_metadata(hf_hub_url(name, marker, revision=revision))
    except Exception as error:  # noqa: BLE001  loading meets any other fault again, and explains it
        if _away(error):
            log.warning("The hub cannot be reached (%s), so downloaded copies are used.", first_line(error))
            constants.HF_HUB_OFFLINE = True


def hub_remedy(error: BaseException) -> str | None:
    """None if the hub has no part in the error."""
    chain = causes(error)
    if any(isinstance(cause, errors.GatedRepoError) for cause in chain):
        return "It is gated. Accept its licence on the hub, then log in with `hf auth login`."
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in chain):
        return "It has no such revision. Name one of its branches, tags or commits, or set the revision to null."
    if any(_status(cause) in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError) for cause in chain):
        return "Check the name. If it is private, log in with `hf auth login`, with a token that may read it."
    if any(_away(cause) or isinstance(cause, errors.LocalEntryNotFoundError) for cause in chain):
        return AWAY
    return None


def _status(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _away(error: BaseException) -> bool:
    # By name, because the hub's releases differ in which HTTP client they use.
    dropped = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return dropped or isinstance(error, errors.OfflineModeIsEnabled | HubDown) or _status(error) in (429, *PASSING)
