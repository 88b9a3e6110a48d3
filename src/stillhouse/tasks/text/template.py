"""A model's chat template, and what rendering small chats with it shows: its end token, its markup, what it ignores."""

import json
import re
from datetime import datetime
from functools import cached_property
from importlib.resources import files
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError, first_line
from stillhouse.tasks.text.formats import Message
from stillhouse.tasks.text.replies import JSON_CALL, TAG, CallMarkup, Markup, closing_tag

MARK = "Qx7Mark"
# Some templates write the date. A fixed one keeps the tokens the same when a run resumes on another day.
DATE = datetime(2025, 1, 1)
PLAIN_KEYS = frozenset(("role", "content", "weight"))
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
REASONING_WORD = re.compile("think|thought|reason|analysis", re.IGNORECASE)

USER: Message = {"role": "user", "content": "Hi"}
REPLY: Message = {"role": "assistant", "content": MARK}
SYSTEM: Message = {"role": "system", "content": f"{MARK}Rule"}
CALL_ID, ARGUMENTS = "a" * 9, {"a": 1}
CALL = {"id": CALL_ID, "type": "function", "function": {"name": f"{MARK}Call", "arguments": ARGUMENTS}}
CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "content": f"{MARK}Result", "tool_call_id": CALL_ID, "name": "f"}
NO_PARAMETERS = {"type": "object", "properties": {}}
TOOL = {"type": "function", "function": {"name": f"{MARK}Tool", "description": "d", "parameters": NO_PARAMETERS}}


def plain_template(start: str) -> str:
    source = files(__package__).joinpath("plain.jinja").read_text(encoding="utf-8")
    return "{{- bos_token -}}" + source if start else source


def without_header(*turns: str) -> list[str]:
    """Each turn without what all of them begin with, white space aside. A tag is never cut in two."""
    header = commonprefix(["".join(turn.split()) for turn in turns])  # noqa: RUF071
    header = re.sub(r"[<\[][^<>\[\]]*$", "", header)
    return [turn[found.end() :] for turn in turns if (found := re.match(rf"(\s*\S){{{len(header)}}}", turn))]


def open_tag(text: str) -> str | None:
    """The first tag that the text opens and does not close."""
    for found in TAG.finditer(text):
        closes = found[0][1] == "/" or (found[0].endswith("|>") and found[0][1] != "|")
        if not closes and closing_tag(found[0]) not in text[found.end() :]:
            return found[0]
    return None


class Template:
    """One source with one set of arguments. With `needs_tools`, it is only ever rendered with some."""

    def __init__(self, tokenizer: Any, source: str, arguments: dict[str, Any], needs_tools: bool = False) -> None:
        self.tokenizer, self.arguments = tokenizer, arguments
        self.source = re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(DATE.strftime(call[2])), source)
        self._default_tools = [TOOL] if needs_tools else None
        self._takes_text = False
        self._is_plain = (
            not needs_tools and type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
        )
        before, found, tail = self.render([USER, REPLY]).rpartition(MARK)
        if not found or not before:
            raise InputError("model.name: the model's chat template does not show replies. Fix its template.")
        special = [token for token in {*tokenizer.get_added_vocab(), tokenizer.eos_token} if token and token.strip()]
        ends = sorted((tail.index(token), -len(token), token) for token in special if token in tail)
        # Without an end-of-turn token the model could never stop, so end-of-text is put after each reply.
        self.end_token: str = ends[0][2] if ends else tokenizer.eos_token
        self._appended = "" if ends else self.end_token
        self._trailer = tail.partition(self.end_token)[2] if ends else tail

        self.shows_calls = self._shows_calls()
        if not self.shows_calls:  # DeepSeek's templates take a call's arguments only as JSON text
            self._takes_text = True
            self.shows_calls = self._takes_text = self._shows_calls()
        self.shows_tools = f"{MARK}Tool" in self._probe([USER], [TOOL], prompt=True)
        self.shows_system = f"{MARK}Rule" in self._probe([SYSTEM, USER], prompt=True)
        self.frame = self._probe([SYSTEM, USER, REPLY]) + self._probe([USER, REPLY, USER, REPLY])
        self.reasoning_key: str | None = None
        self.markup = self._markup()

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            if self._is_plain and not tools and all(map(PLAIN_KEYS.issuperset, messages)):
                compiled, names = self._compiled
                context = compiled.new_context(
                    names | {"messages": messages, "add_generation_prompt": prompt}, shared=True
                )
                return "".join(compiled.root_render_func(context))
            return self.tokenizer.apply_chat_template(
                list(map(_with_text_arguments, messages)) if self._takes_text else messages,
                tools=tools or self._default_tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self.arguments,
            )
        except (TemplateError, TypeError, ValueError, KeyError, IndexError) as error:
            raise UnusableRow(f"the chat template refuses it: {first_line(error)}") from None

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        """For messages that `apply_chat_template` would pass on as they are. Its checks take longer than rendering."""
        compiled = _compile_jinja_template.__wrapped__(self.source)  # a copy that transformers does not share
        _remember_safe_attributes(compiled.environment)
        given = {"tools": None, "documents": None} | self.tokenizer.special_tokens_map | self.arguments
        return compiled, dict(compiled.globals) | given

    def through_reply(self, messages: list[Message], tools: list[Any] | None) -> str:
        """The chat, up to and including the end token of its last message."""
        return self.render(messages, tools).removesuffix(self._trailer) + self._appended

    def _probe(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except UnusableRow:
            return ""

    def _shows_calls(self) -> bool:
        exchange = self._probe([USER, CALLER, RESULT, REPLY])
        return f"{MARK}Call" in exchange and f"{MARK}Result" in exchange

    def _turn(self, *reply: Message) -> str:
        """What follows a user's words: this reply or, without one, the generation prompt."""
        asked = USER | {"content": f"{MARK}Asked"}
        return self._probe([asked, *reply], prompt=not reply).rpartition(f"{MARK}Asked")[2]

    def _markup(self) -> Markup:
        prompt, plain = self._turn(), self._turn(REPLY).partition(MARK)[0]
        opening, closing = self._reasoning_markup(prompt, plain)
        is_open = bool(opening.strip()) and prompt.rstrip().endswith(opening.strip())
        lead = plain.removeprefix(prompt) if plain.startswith(prompt) else ""
        return Markup(opening, closing, self._call_markup(prompt, plain), lead, is_open)

    def _reasoning_markup(self, prompt: str, plain: str) -> tuple[str, str]:
        """From a reply that shows reasoning, be it only beside a call; else from a block that the prompt opens."""
        for reply in (REPLY, CALLER | {"content": MARK}):
            for key in REASONING_KEYS:
                before, found, after = self._turn(reply | {key: "Qx7Why"}).partition("Qx7Why")
                if found:
                    self.reasoning_key = key
                    has_own_header = (
                        before.startswith(prompt) and plain.startswith(prompt) and prompt not in (before, plain)
                    )  # as gpt-oss
                    opening = before.removeprefix(prompt).lstrip() if has_own_header else _opening(before, plain)
                    return opening, after.partition(MARK)[0]
        opening = _opening(prompt, plain)
        if (tag := open_tag(opening)) and not tag.endswith("|>"):
            return opening, f"\n{closing_tag(tag)}\n\n" if opening.endswith("\n") else closing_tag(tag)
        return Markup.opening, Markup.closing

    def _call_markup(self, prompt: str, plain: str) -> CallMarkup:
        turn = without_header(self._turn(CALLER), max(prompt, plain, key=len))[0].partition(self.end_token)[0].strip()
        before, found, after = turn.partition(json.dumps(ARGUMENTS))
        if not self.shows_calls or not found or before.count(f"{MARK}Call") != 1:
            return JSON_CALL

        def pattern(text: str) -> str:
            loose = r"\s*".join(map(re.escape, re.split(r"\s+", text)))
            return loose.replace(f"{MARK}Call", r"(?P<name>[\w.-]+?)").replace(CALL_ID, r"\w+")

        return CallMarkup(pattern(before) + "(?={)", pattern(after.replace(f"{MARK}Call", CALL_ID)))


def _remember_safe_attributes(sandbox: Any) -> None:
    """Jinja's sandbox judges an attribute by its name and its owner's type, anew at each use."""
    judge, verdicts = sandbox.is_safe_attribute, dict[tuple[type, str], bool]()

    def is_safe(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(owner, name, value)
        return verdicts[key]

    sandbox.is_safe_attribute = is_safe


def _with_text_arguments(message: Message) -> Message:
    def as_text(function: Message) -> Message:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _opening(text: str, plain: str) -> str:
    """What `text` has after a plain reply's header. Where every reply has a reasoning block, the header has its tag."""
    if rest := without_header(text, plain)[0].lstrip():
        return rest
    tags = [found for found in TAG.finditer(text) if REASONING_WORD.search(found[0])]
    return text[tags[-1].start() :] if tags else ""
