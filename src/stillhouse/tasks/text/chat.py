"""Renders a chat with the model's own template, and finds the characters of its replies.

Templates need no generation markers. A reply is what the template adds after the prompt that the model would see
when it generates, up to and including the end-of-turn token.
"""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError, first_line
from stillhouse.tasks.text.formats import Chat, Message

MARK = "Qx7Mark"
# Some templates write the date. A fixed one keeps the tokens the same when a run resumes on another day.
DATE = datetime(2025, 1, 1)
SLACK = 16  # characters: a reply may by chance begin as the prompt's own ending does
_USER: Message = {"role": "user", "content": "Hi"}
_REPLY: Message = {"role": "assistant", "content": MARK}


@dataclass
class Transcript:
    text: str
    replies: list[tuple[int, int]]  # spans of characters


def plain_template(start: str) -> str:
    source = files(__package__).joinpath("plain.jinja").read_text(encoding="utf-8")
    return "{{- bos_token -}}" + source if start else source


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self.tokenizer = tokenizer
        self.template = re.sub(
            r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(DATE.strftime(call[2])), template
        )
        self.notices: set[str] = set()
        try:
            before, found, tail = self.render([_USER, _REPLY]).partition(MARK)
        except UnusableRow as error:
            raise InputError(f"model.name: on a plain question and answer, {error}. Fix its template.") from None
        if not found or not before:
            raise InputError("model.name: the model's chat template does not show replies. Fix its template.")
        special = [token for token in {*tokenizer.get_added_vocab(), tokenizer.eos_token} if token and token.strip()]
        ends = sorted((tail.index(token), -len(token), token) for token in special if token in tail)
        # Without an end-of-turn token the model could never stop, so end-of-text is put after each reply.
        self.end_token: str = ends[0][2] if ends else tokenizer.eos_token
        self._appended = "" if ends else self.end_token
        self._trailer = tail.partition(self.end_token)[2] if ends else tail

        call = {"id": "a" * 9, "type": "function", "function": {"name": f"{MARK}Call", "arguments": {"a": 1}}}
        tool = {"type": "function", "function": {"name": f"{MARK}Tool", "description": "d", "parameters": {}}}
        tool["function"]["parameters"] = {"type": "object", "properties": {}}  # type: ignore[index]
        result = {"role": "tool", "content": f"{MARK}Result", "tool_call_id": call["id"], "name": "f"}
        exchange = [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result, _REPLY]
        self._shows_calls = self._shows(exchange, None, "Call", "Result")
        self._shows_tools = self._shows([_USER, _REPLY], [tool], "Tool")
        self._shows_system = self._shows([{"role": "system", "content": f"{MARK}Rule"}, _USER, _REPLY], None, "Rule")

        self._reasoning_keys = [
            key
            for key in ("reasoning_content", "thinking")
            if self._shows([_USER, _REPLY | {key: f"{MARK}Why"}], None, "Why")
        ]

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=prompt,
            )
        except (TemplateError, TypeError, ValueError, KeyError, IndexError) as error:
            raise UnusableRow(f"the chat template refuses it: {first_line(error)}") from None

    def prompt(self, chat: Chat) -> str:
        """What the model reads before it writes the next reply."""
        return self.render(*self._folded(chat), prompt=True)

    def transcripts(self, chat: Chat) -> list[Transcript]:
        """Usually one. A reply that the template rewrites once others follow gets a transcript of its own."""
        messages, tools = self._folded(chat)
        found: list[Transcript] = []
        for turn in reversed(range(1, len(messages))):
            message = messages[turn]
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            if not message.get("tool_calls") and not str(message["content"]).strip():
                raise UnusableRow("a reply is empty")
            text = self.render(messages[: turn + 1], tools).removesuffix(self._trailer) + self._appended
            prompt = self.render(messages[:turn], tools, prompt=True)
            if _loses(text.removeprefix(commonprefix([prompt, text])[:-SLACK]), message):  # noqa: RUF071
                text = self._as_generated(prompt, message)
            if not text.startswith(prompt):  # the template prompts with something that it leaves out of replies
                header = self.render([*messages[:turn], _REPLY], tools).rpartition(MARK)[0]
                prompt = commonprefix([header, text])  # noqa: RUF071
            span = (len(prompt), len(text))
            if longer := next((other for other in found if other.text.startswith(text)), None):
                longer.replies.append(span)
            else:
                found.append(Transcript(text, [span]))
        if not found:
            raise UnusableRow("it has no reply to learn from")
        return found[::-1]

    def _as_generated(self, prompt: str, message: Message) -> str:
        """For templates that strip reasoning even from the last reply, as DeepSeek-R1's does."""
        content = message["content"]
        if message.get("tool_calls") or "</think>" not in content:
            raise UnusableRow("the chat template drops part of a reply, such as a second tool call or text beside one")
        if prompt.rstrip().endswith("</think>"):
            raise UnusableRow("the chat template turns reasoning off, but the reply has some")
        if prompt.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>").lstrip()
        return prompt + content + self.end_token

    def _shows(self, messages: list[Message], tools: list[Any] | None, *marks: str) -> bool:
        try:
            text = self.render(messages, tools)
        except UnusableRow:
            return False
        return all(MARK + mark in text for mark in marks)

    def _folded(self, chat: Chat) -> tuple[list[Message], list[Any] | None]:
        """Writes what the template would drop or refuse into the messages' text."""
        messages, tools = [dict(message) for message in chat.messages], chat.tools
        for message in messages:
            if (reasoning := message.pop("reasoning_content", None)) and self._reasoning_keys:
                message[self._reasoning_keys[0]] = reasoning
            elif reasoning and isinstance(message["content"], str):
                self.notices.add("The chat template ignores reasoning, so it is written as <think> text.")
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if tools and not self._shows_tools:
            self.notices.add("The chat template ignores tools, so they are listed as JSON in the system message.")
            listing = "You may call these tools:\n<tools>\n" + "\n".join(map(_json, tools)) + "\n</tools>"
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = [{"role": "system", "content": system + listing}, *messages], None
        if not self._shows_calls and any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            self.notices.add("The chat template ignores tool calls, so they are written as <tool_call> JSON text.")
            messages = _calls_as_text(messages)
        if messages[0]["role"] == "system" and len(messages) > 1 and not self._shows_system:
            self.notices.add("The chat template takes no system message, so it is put before the first user message.")
            messages = [
                messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"},
                *messages[2:],
            ]
        return messages, tools


def _loses(rendered: str, message: Message) -> bool:
    """Whether some of a reply's words or calls are missing from its rendering."""
    if not isinstance(message["content"], str):
        return False
    pieces = [piece.strip() for piece in re.split("</?think>", message["content"])]
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    missing = any(
        piece not in rendered and json.dumps(piece, ensure_ascii=False)[1:-1] not in rendered for piece in pieces
    )
    return missing or any(rendered.count(name) < names.count(name) for name in names)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for before, message in zip([_USER, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = written.pop()["content"] + "\n" if before["role"] == "tool" else ""
            written.append({"role": "user", "content": earlier + text})
        else:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
