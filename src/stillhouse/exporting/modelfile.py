"""Ollama's Modelfile. Ollama takes a Go template, so one is made from what the model's Jinja template writes."""

import json
import logging
import re
from collections.abc import Callable

from stillhouse.data.records import UnusableRow

log = logging.getLogger(__name__)

Render = Callable[[list[dict[str, str]]], str]  # a chat -> the prompt for its next reply
MARK = "Qx7Mark"
TEMPLATE = """{{ if .System }}<before>{{ .System }}<after>
{{- else }}<opening>{{ end }}
{{- $last := "" }}{{ range .Messages }}
{{- if eq .Role "user" }}{{ if eq $last "assistant" }}<to_user>{{ end }}{{ .Content }}
{{- else if eq .Role "assistant" }}<to_reply>{{ .Content }}{{ end }}
{{- if ne .Role "system" }}{{ $last = .Role }}{{ end }}{{ end }}
{{- if ne $last "assistant" }}<closing>{{ end }}"""


def modelfile(file: str, render: Render | None, start: str, stop: str) -> str:
    """`start` is the token that Ollama puts first by itself, or ""."""
    lines = [f"FROM ./{file}"]
    if render is None:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif template := go_template(lambda chat: render(chat).removeprefix(start)):
        lines += [f'TEMPLATE """{template}"""', f'PARAMETER stop "{stop}"']
    else:
        log.warning("This chat template has no simple form in Ollama's language. Add a TEMPLATE to the Modelfile.")
    return "\n".join(lines) + "\n"


def go_template(render: Render) -> str | None:
    """For templates that put the same text between the same roles, wherever they are in the chat."""

    def between(*roles: str) -> list[str]:
        try:
            text = render([{"role": role, "content": f"{MARK}{number}"} for number, role in enumerate(roles)])
        except UnusableRow:
            return []
        in_order = re.findall(rf"{MARK}(\d)", text) == list(map(str, range(len(roles))))
        return re.split(rf"{MARK}\d", text) if in_order else []

    turn = ("assistant", "user")
    if not (parts := between("user", *turn)):
        return None
    opening, to_reply, to_user, closing = parts
    if between("user") != [opening, closing] or between("user", *turn * 2)[1:] != [*[to_reply, to_user] * 2, closing]:
        return None
    ruled = between("system", "user", *turn)
    if ruled and ruled[2:] != parts[1:]:
        return None
    # As in training, a template without a system role gets that message before the first question.
    before, after = ruled[:2] or [opening, "\n\n"]
    texts = {"before": before, "after": after, "opening": opening}
    texts |= {"to_reply": to_reply, "to_user": to_user, "closing": closing}
    # Quoted, so that no space is trimmed and no brace or quote is taken for syntax.
    return re.sub(r"<(\w+)>", lambda name: "{{ " + json.dumps(texts[name[1]], ensure_ascii=False) + " }}", TEMPLATE)
