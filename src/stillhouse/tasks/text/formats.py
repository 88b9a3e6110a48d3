"""Recognises the layouts of fine-tuning rows by their fields, and reads each as OpenAI-style messages."""

import json
import re
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from stillhouse.data.columns import CONTEXTS, PROMPTS, REPLIES, SYSTEM, TEMPLATE_ARGUMENTS, TOKENS, TURNS, is_filled
from stillhouse.data.readers.json_rows import parse_cell
from stillhouse.data.records import UnusableRow
from stillhouse.data.switches import as_flag, polarity, stray_media, turned_off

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
REASONING = ("reasoning_content", "thinking", "reasoning")
TURN_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", "name", "tool_call_id", *REASONING}
# In a turn these say nothing of its loss. OpenAI and Anthropic write them beside any message.
TURN_NOTES = re.compile(r"(^|_)(id|index|idx|turn|number|count|tokens|time|timestamp|is_error|partial|prefix)$")
TEXT_PARTS = ("text", "input_text", "output_text")
SPELT_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
Message = dict[str, Any]


@dataclass
class Chat:
    """An assistant message with `weight` 0 is context, not a target."""

    messages: list[Message]
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # for the template, such as `enable_thinking`


def read_chat(fields: dict[str, Any]) -> Chat | None:
    """The row as a chat, or None if it has the fields of none."""
    pairs = PAIRS if "text" not in fields else _pairs_beside_text(fields)
    named = fields.keys()
    fields = {name: value for name, value in fields.items() if value is not None and value == value}  # NaN is missing
    if turns := next((name for name in TURNS if fields.get(name, "") != ""), None):
        messages = _messages(fields[turns], turns)
    elif pair := next((pair for pair in pairs if pair[0] in fields and pair[1] in fields), None):
        messages = _exchange(fields, *pair)
    elif pair := next((pair for pair in pairs if named >= set(pair) and fields.keys() & set(pair)), None):
        raise UnusableRow(f"'{pair[pair[0] in fields]}' is empty")
    else:
        return None
    if system := next((as_text(fields[name], name) for name in SYSTEM if fields.get(name)), None):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system.strip() not in messages[0]["content"]:
            raise UnusableRow("it has a system text both in a field and in its messages, and they differ; keep one")
    tools = _list(fields.get("tools") or fields.get("functions") or [], "tools")
    return Chat(messages, list(map(_tool, tools)) or None, _template_arguments(fields))


def _pairs_beside_text(fields: dict[str, Any]) -> list[tuple[str, str]]:
    """Beside a question, `text` is a rendering of the row. Beside a reply alone, it is the question."""
    if fields.keys().isdisjoint(REPLIES):
        return []
    return [*USUAL_PAIRS, *product(["text"], REPLIES)] if fields.keys().isdisjoint(PROMPTS) else USUAL_PAIRS


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    return {"type": "function", "function": function}


def _template_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.keys().isdisjoint(TEMPLATE_ARGUMENTS):
        return {}
    arguments = {name: fields[name] for name in TEMPLATE_ARGUMENTS if is_filled(fields.get(name))}
    named = _parsed(arguments.pop("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(named, dict):
        raise UnusableRow("""'chat_template_kwargs' is not an object, such as {"enable_thinking": false}""")
    if "enable_thinking" in arguments:  # a CSV cell is text
        arguments["enable_thinking"] = as_flag(arguments["enable_thinking"])
    return {name: value for name, value in (arguments | named).items() if value is not None}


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
        if other := [part["type"] for part in value if part["type"] not in TEXT_PARTS]:
            raise UnusableRow(f"'{name}' has a part of type '{other[0]}', which a text model cannot read")
        return "".join(as_text(_part_text(part), name) for part in value)
    if not isinstance(value, str):
        raise UnusableRow(f"'{name}' is {'empty' if value is None else 'a ' + type(value).__name__}, not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UnusableRow(f"'{name}' has half of a surrogate pair, which is not text") from None
    return value


def _part_text(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "content", part["type"]) if part.get(key) is not None), None)


def _reply_text(value: Any, name: str) -> str:
    """An object, or a list that is no message's parts, is a structured answer."""
    is_parts = isinstance(value, list) and any(isinstance(one, dict) and one.get("type") in TEXT_PARTS for one in value)
    if isinstance(value, list) and value and all(isinstance(one, str) for one in value):
        raise UnusableRow(
            f"'{name}' is a list of texts, which may be several answers; give one, or the list as JSON text"
        )
    if isinstance(value, dict | list) and not is_parts:
        return as_text(json.dumps(value, ensure_ascii=False, default=str), name)
    return as_text(value, name)


def _exchange(fields: dict[str, Any], ask: str, reply: str) -> list[Message]:
    answer = fields[reply]
    if isinstance(answer, dict) and "role" in answer:
        answer = [answer]
    if _is_turns(fields[ask], "user"):
        context = [message | {"weight": 0} for message in _messages(fields[ask], ask)]
        if _is_turns(answer, "assistant"):
            return context + _messages(answer, reply)
    else:
        extras = [name for name in CONTEXTS if name != ask and fields.get(name, "") != ""]
        question = "\n\n".join(filter(str.strip, (as_text(fields[name], name) for name in (ask, *extras))))
        history = _list(fields.get("history") or [], "history")
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise UnusableRow("'history' is not a list of [question, answer] pairs")
        texts = [*(as_text(text, "history") for turn in history for text in turn), question]
        context = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        if isinstance(answer, list) and _is_turns(answer, "assistant"):
            return context + _messages(answer, reply)
    return [*context, {"role": "assistant", "content": _reply_text(answer, reply)}]


def _messages(value: Any, name: str) -> list[Message]:
    turns = _list(value, name)
    if turns and all(map(_is_bare, turns)):  # as in most corpora
        return [{"role": turn["role"], "content": as_text(turn["content"], "content")} for turn in turns]
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        raise UnusableRow(f"'{name}' is not a list of messages")
    turns = [{key.strip().lower(): item for key, item in turn.items() if item is not None} for turn in turns]
    messages = [_message(plain) for turn in turns for plain in _without_blocks(turn)]
    if not messages:
        raise UnusableRow(f"'{name}' is empty")
    return messages


def _is_bare(turn: Any) -> bool:
    """It has a text and one of the three plain roles, and nothing else."""
    is_pair = isinstance(turn, dict) and len(turn) == 2
    return is_pair and isinstance(turn.get("content"), str) and turn.get("role") in ("system", "user", "assistant")


def _without_blocks(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """Anthropic keeps calls, their results and reasoning among a turn's parts. Results become turns of their own."""
    parts = turn.get("content")
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return [turn]
    turn, results = turn | {"content": []}, []
    for part in parts:
        if part.get("type") in ("tool_use", "tool_call"):
            call = part.get(
                "function", {"name": part.get("name"), "arguments": part.get("input", part.get("arguments"))}
            )
            turn["tool_calls"] = [*turn.get("tool_calls", []), {"id": part.get("id"), "function": call}]
        elif part.get("type") == "tool_result":
            identity = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
            results.append({"role": "tool", "content": part.get("content", "")} | identity)
        elif part.get("type") in REASONING:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + as_text(_part_text(part), "thinking")
        else:
            turn["content"].append(part)
    return results if results and not turn["content"] else [*results, turn]


def _message(turn: dict[str, Any]) -> Message:
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in ROLES:
        raise UnusableRow(f"the role '{speaker}' is not one of system, user, assistant and tool")
    role, content = ROLES[speaker], turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls, content = content, None
    if role in ("tool", "assistant") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": as_text(content or "" if calls else content, "content")}
    if calls:
        message["tool_calls"] = [_call(call) for call in _list(calls, "tool_calls")]
    if reasoning := next((turn[key] for key in REASONING if turn.get(key)), None):
        message["reasoning_content"] = as_text(reasoning, "reasoning_content")
    message |= {key: turn[key] for key in ("name", "tool_call_id", "weight") if key in turn}
    if others := {key: value for key, value in turn.items() if key not in TURN_KEYS}:
        if media := stray_media(others):
            raise UnusableRow(f"a message's '{media}' is not read; give it as a typed part of the message's content")
        if role == "assistant" and not _is_learnt(others):
            message["weight"] = 0
    return message


def _is_learnt(others: dict[str, Any]) -> bool:
    """By a reply's other keys. Frameworks spell the same switch as `weight`, `loss`, `train`, `mask` and more."""
    if turned_off(others):
        return False
    for key, value in others.items():
        is_off = as_flag(value) is False and not isinstance(value, str) and not TURN_NOTES.search(key)
        if (is_off or (key == "mask" and value)) and not polarity(key):
            raise UnusableRow(
                f"a reply has '{key}': {json.dumps(value)}, which may mean that it is not to be learnt; "
                "say so with weight 0, or remove the key"
            )
    return True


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
