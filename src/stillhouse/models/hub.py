"""The hub's faults: what to do about each, and going on without it when a model is already here."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from stillhouse.errors import causes, first_line

log = logging.getLogger(__name__)

MARKERS = ("config.json", "adapter_config.json")


@contextmanager
def hub_session() -> Iterator[None]:
    """Around a command. It undoes `reach`."""
    # For a model with pickled weights only, transformers would have a service open a pull request on its repository,
    # and then load that request's weights, which nobody has reviewed.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    offline = constants.HF_HUB_OFFLINE
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = offline


def reach(name: str) -> None:
    """Goes offline if the hub is away and `name` is downloaded. The client would retry 23 s for each optional file."""
    if constants.HF_HUB_OFFLINE or Path(name).exists():
        return
    if marker := next((file for file in MARKERS if isinstance(try_to_load_from_cache(name, file), str)), None):
        try:
            get_hf_file_metadata(hf_hub_url(name, marker))
        except Exception as error:  # noqa: BLE001  loading meets any other fault again, and explains it
            if _away(error):
                log.warning("The hub cannot be reached (%s), so downloaded copies are used.", first_line(error))
                constants.HF_HUB_OFFLINE = True


def hub_remedy(error: BaseException) -> str | None:
    """None if the hub has no part in the error."""
    chain = causes(error)
    if any(isinstance(cause, errors.GatedRepoError) for cause in chain):
        return "It is gated. Accept its licence on the hub, then log in with `hf auth login`."
    if any(_status(cause) in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError) for cause in chain):
        return "Check the name. If it is private, log in with `hf auth login`, with a token that may read it."
    if any(_away(cause) or isinstance(cause, errors.LocalEntryNotFoundError) for cause in chain):
        return "The hub cannot be reached. Check the network and HF_HUB_OFFLINE, try later, or name a local folder."
    return None


def _status(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _away(error: BaseException) -> bool:
    # By name, because the hub's releases differ in which HTTP client they use.
    dropped = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return dropped or isinstance(error, errors.OfflineModeIsEnabled) or _status(error) == 429 or _status(error) >= 500
