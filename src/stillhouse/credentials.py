"""Recognises tokens, keys and logins, so that recipes can refuse them and messages and reports can hide them.

A credential is the value, of 12 characters or more, of an environment variable that is named as a secret; a key so
named in a DeepSpeed configuration; or text of one of the SHAPES.
"""

import os
import re
from collections.abc import Callable

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(r"(^|[._-])((api|access|secret)_?key|token|secret|password|credentials?)$", re.IGNORECASE)
SHAPES = (
    # Hugging Face, W&B, GitHub and AWS.
    r"\b(hf_[A-Za-z0-9]{30,}|wandb_v1_\w{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|AKIA[A-Z0-9]{16})",
    # OpenAI and Anthropic. A name such as whisper-sk-common-voice-17-lr1e-4-batch-16 has no such unbroken run.
    r"\bsk-(?=[\w-]{0,200}[A-Za-z0-9]{20})[\w-]{32,}",
    # The login in an address, also once pathlib has made one slash of its two; and the key or signature in its query.
    r"""((?<=://)|(?<=\w\w:/))([^/\s"\\:]+:[^/\s"\\]+|[\w-]{16,})(?=@)""",
    r"""(?<=[?&])(?i:[\w-]{0,20}(token|key|secret|password|credential|signature|sig))=[^&\s"\\]{8,}""",
)
SHORTEST_SECRET = 12


def scrubber() -> Callable[[str], str]:
    """Hides what looks like a credential, and the values of such environment variables as HF_TOKEN."""
    known = [value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET]
    paths = {value for value in known if os.path.exists(value)}  # noqa: PTH110  (as GOOGLE_APPLICATION_CREDENTIALS is)
    pattern = re.compile("|".join([*(re.escape(value) for value in known if value not in paths), *SHAPES]))
    return lambda text: pattern.sub(HIDDEN, text)
