"""Recognises the layouts of fine-tuning rows by their fields, and reads each as OpenAI-style messages."""

import json
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from stillhouse.data.columns import CONTEXTS, PROMPTS, REPLIES, SYSTEM, TOKENS, TURNS
from stillhouse.data.readers.json_rows import parse_cell
from stillhouse.data.records import UnusableRow

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Where a row has several pairs, the usual ones come first.
USUAL_PAIRS = [
    *product(("instruction",), ("output", "response")),
    *product(("prompt",), ("completion", "response")),
    *product(("question",), ("answer", "response")),
    *product(PROMPTS[:3], REPLIES[:4]),
    ("input", "output"),
]
PAIRS = [*USUAL_PAIRS, *product(PROMPTS, REPLIES)]
SPELT_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
Message = dict[str, Any]


@dataclass
class Chat:
    """An assistant message with `weight` 0 is context, not a target."""

    messages: list[Message]
    tools: list[Any] | None = None


def read_chat(fields: dict[str, Any]) -> Chat | None:
    """The row as a chat, or None if it has the fields of none."""
    named = fields.keys()
    fields = {name: value for name, value in fields.items() if value is not None and value == value}  # NaN is missing
    if turns := next((name for name in TURNS if fields.get(name, "") != ""), None):
        messages = _messages(fields[turns], turns)
    elif pair := next((pair for pair in PAIRS if pair[0] in fields and pair[1] in fields), None):
        messages = _exchange(fields, *pair)
    elif pair := next((pair for pair in PAIRS if named >= set(pair) and fields.keys() & set(pair)), None):
        raise UnusableRow(f"'{pair[pair[0] in fields]}' is empty")
    else:
        return None
    system = next((fields[name] for name in SYSTEM if fields.get(name)), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system, "system")})
    tools = _list(fields.get("tools") or fields.get("functions") or [], "tools")
    bare = [isinstance(tool, dict) and "function" not in tool for tool in tools]
    tools = [{"type": "function", "function": tool} if wrap else tool for tool, wrap in zip(tools, bare, strict=True)]
    return Chat(messages, tools or None)


def read_ids(fields: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """A tokenised row's ids without padding, and which of them are targets."""
    fields = {name: _parsed(fields[name], name) for name in TOKENS if fields.get(name) not in (None, "")}
    if not isinstance(fields.get("input_ids"), list) or not all(
        type(token) is int and 0 <= token < 2**31 for token in fields["input_ids"]
    ):
        raise UnusableRow("'input_ids' is not a list of token ids")
    ids = np.array(fields["input_ids"], np.int32)

    def column(name: str, default: np.ndarray) -> np.ndarray:
        if (values := fields.get(name)) is None:
            return default
        if not isinstance(values, list) or len(values) != len(ids) or not all(isinstance(v, int) for v in values):
            raise UnusableRow(f"'{name}' does not have one whole number for each of 'input_ids'")
        return np.array(values)

    ones, labels = np.ones(len(ids)), column("labels", ids)
    if ((labels != ids) & (labels != -100)).any():
        raise UnusableRow("its 'labels' are neither its 'input_ids' nor -100; give them unshifted")
    real = column("attention_mask", ones) != 0
    wanted = ((labels == ids) & (column("completion_mask", ones) != 0) & (column("assistant_masks", ones) != 0))[real]
    wanted[:1] = False
    if not wanted.any():
        raise UnusableRow("'input_ids' has no target after its first token")
    return ids[real], wanted


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool | int | float):
        if value != value:
            raise UnusableRow(f"'{name}' is NaN, not text")
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if other := [part["type"] for part in value if part["type"] != "text"]:
            raise UnusableRow(f"'{name}' has a part of type '{other[0]}', which a text model cannot read")
        return "".join(as_text(part.get("text"), name) for part in value)
    if not isinstance(value, str):
        raise UnusableRow(f"'{name}' is {'empty' if value is None else 'a ' + type(value).__name__}, not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UnusableRow(f"'{name}' has half of a surrogate pair, which is not text") from None
    return value


def _exchange(fields: dict[str, Any], ask: str, reply: str) -> list[Message]:
    if _is_turns(fields[ask], "user"):
        context = [message | {"weight": 0} for message in _messages(fields[ask], ask)]
        if isinstance(fields[reply], list) or _is_turns(fields[reply], "assistant"):
            return context + _messages(fields[reply], reply)
        return [*context, {"role": "assistant", "content": as_text(fields[reply], reply)}]
    extras = [name for name in CONTEXTS if name != ask and fields.get(name, "") != ""]
    question = "\n\n".join(filter(str.strip, (as_text(fields[name], name) for name in (ask, *extras))))
    history = _list(fields.get("history") or [], "history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise UnusableRow("'history' is not a list of [question, answer] pairs")
    texts = [*(as_text(text, "history") for turn in history for text in turn), question, as_text(fields[reply], reply)]
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def _messages(value: Any, name: str) -> list[Message]:
    turns = _list(value, name)
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        raise UnusableRow(f"'{name}' is not a list of messages")
    return [_message({key.strip().lower(): item for key, item in turn.items() if item is not None}) for turn in turns]


def _message(turn: dict[str, Any]) -> Message:
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise UnusableRow(f"the role '{speaker}' is not one of system, user, assistant and tool")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, content = content, None
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": ROLES[speaker], "content": as_text(content or "" if calls else content, "content")}
    if calls:
        message["tool_calls"] = [_call(call) for call in _list(calls, "tool_calls")]
    if reasoning := next((turn[key] for key in ("reasoning_content", "thinking", "reasoning") if turn.get(key)), None):
        message["reasoning_content"] = as_text(reasoning, "reasoning_content")
    if turn.get("weight", 1) not in (0, 1):
        raise UnusableRow("a message's weight must be 0 or 1")
    return message | {key: turn[key] for key in ("name", "tool_call_id", "weight") if key in turn}


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow("a tool call has no function name")
    # OpenAI keeps arguments as a JSON string. Templates expect the object, and would quote a string twice.
    arguments = _parsed(function.get("arguments") or {}, "arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _list(value: Any, name: str) -> list[Any]:
    value = _parsed(value, name)
    if not isinstance(value, list | dict):
        raise UnusableRow(f"'{name}' is not a list")
    return [value] if isinstance(value, dict) else value


def _parsed(value: Any, name: str) -> Any:
    return parse_cell(value, name) if isinstance(value, str) else value


def _is_turns(value: Any, last: str) -> bool:
    """A list of messages, or a CSV cell that spells one with this last role. Any other text is what it says."""
    if isinstance(value, str):
        try:
            return bool(SPELT_TURNS.match(value)) and _messages(value, "")[-1]["role"] == last
        except UnusableRow:
            return False
    keys = (key for turn in value if isinstance(turn, dict) for key in turn) if isinstance(value, list) else ()
    return any(key.strip().lower() in ("role", "from") for key in keys)
