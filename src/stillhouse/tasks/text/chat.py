"""Renders a chat with the model's own template, and finds the characters of its replies.

Templates need no generation markers. The rule: a reply stands after exactly the prompt that the model would be given
to generate it, and runs up to and including the end-of-turn token.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError
from stillhouse.tasks.text.formats import Chat, Message
from stillhouse.tasks.text.replies import split_reply
from stillhouse.tasks.text.template import (
    CALL,
    MARK,
    REASONING_WORD,
    REPLY,
    RESULT,
    TOOL,
    USER,
    Template,
    open_tag,
    without_header,
)
from stillhouse.tasks.text.tokenizing import ChatTokenizer, Tokenized, Transcript

SLACK = 16  # characters: a reply may by chance begin as the prompt's own ending does


@dataclass
class _Prepared:
    """A chat as its template can show it."""

    template: Template
    messages: list[Message]
    tools: list[Any] | None

    def prompt(self, turn: int) -> str:
        return self.template.render(self.messages[:turn], self.tools, prompt=True)


class ChatTemplate:
    """`sources` is a template, or a model's templates by name. What the user should know is added to `notices`."""

    def __init__(
        self, tokenizer: Any, sources: str | dict[str, str], notices: set[str], make: Callable[..., Template] = Template
    ) -> None:
        self.notices, self._make = notices, partial(make, tokenizer)
        self._sources = sources if isinstance(sources, dict) else {"default": sources}
        if "default" not in self._sources:
            raise InputError("model.name: none of its chat templates is the default. Save one as chat_template.jinja.")
        self._variant = lru_cache(maxsize=64)(self._new_variant)
        self._hidden = lru_cache(maxsize=1024)(_hidden_turns)
        try:
            self.default = self._variant("default", "{}")
        except UnusableRow as error:
            raise InputError(f"model.name: on a plain question and answer, {error}. Fix its template.") from None
        self.template, self.end_token, self.markup = self.default.source, self.default.end_token, self.default.markup
        self.words = ChatTokenizer(tokenizer, self.default.frame)

    def prompt(self, chat: Chat) -> str:
        """What the model reads before it writes the next reply, for display. `prompt_tokens` gives its ids."""
        prepared = self._prepared(chat)
        return self.words.unescaped(prepared.prompt(len(prepared.messages)))

    def prompt_tokens(self, chat: Chat) -> list[int]:
        prepared = self._prepared(chat)
        self._check_shown(prepared, len(prepared.messages), since=0)
        return self.words.ids(prepared.prompt(len(prepared.messages)))

    def split_reply(self, text: str, ended: bool = True, chat: Chat | None = None) -> Message:
        """A generated reply as a message. `chat` is what it answers: tools and arguments may change the markup."""
        return split_reply(text, (self._template_for(chat) if chat else self.default).markup, ended)

    def tokenized(self, chat: Chat) -> list[Tokenized]:
        """Usually one. A reply gets one of its own if the prompts of later replies do not begin with its tokens."""
        return [one for transcript in self.transcripts(chat) for one in self.words.tokenize(transcript)]

    def transcripts(self, chat: Chat) -> list[Transcript]:
        prepared = self._prepared(chat)
        messages = prepared.messages
        turns = [n for n, one in enumerate(messages) if n and one["role"] == "assistant" and one.get("weight") != 0]
        if not turns:
            raise UnusableRow("it has no reply to learn from")
        if messages[-1]["role"] != "assistant":
            self.notices.add("Some chats go on after their last reply. Nothing is learnt from those messages.")
        found: list[Transcript] = []
        for turn, before in zip(turns[::-1], [*turns[-2::-1], 0], strict=True):
            self._check_shown(prepared, turn, since=before)
            prompt = prepared.prompt(turn)
            text = prompt + _reply(prepared, turn, prompt)
            span = (len(prompt), len(text))
            if longer := next((other for other in found if other.text.startswith(text)), None):
                longer.replies.insert(0, span)
            else:
                found.append(Transcript(text, [span]))
        return found[::-1]

    def _new_variant(self, name: str, arguments: str) -> Template:
        return self._make(self._sources[name], json.loads(arguments), name == "tool_use")

    def _template_for(self, chat: Chat) -> Template:
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        if not chat.arguments:
            return self._variant(name, "{}")
        read = {key: value for key, value in chat.arguments.items() if key in _words(self._sources[name])}
        for key in chat.arguments.keys() - read.keys():
            self.notices.add(f"The chat template has no argument '{key}', so the rows' value for it changes nothing.")
        return self._variant(name, json.dumps(read, default=str))

    def _check_shown(self, chat: _Prepared, turn: int, since: int) -> None:
        """The prompt of `turn` must show each message from `since` on: no earlier prompt has."""
        shape = tuple((one["role"], len(one.get("tool_calls", ()))) for one in chat.messages[:turn])
        for number in self._hidden(chat.template, shape, bool(chat.tools)):
            role = chat.messages[number]["role"]
            if number >= since and chat.messages[number]["content"].strip():
                raise UnusableRow(
                    f"the chat template drops message {number + 1}, of the role '{role}'; "
                    "put its text into a user's message"
                )
            self.notices.add(f"The chat template leaves earlier '{role}' messages out of later prompts.")

    def _prepared(self, chat: Chat) -> _Prepared:
        """Writes what the template would drop or refuse into the messages' text."""
        template, tools = self._template_for(chat), chat.tools
        markup = template.markup
        messages = [self._escaped(message, markup.opening + markup.closing) for message in chat.messages]
        tools = self.words.escaped(tools)
        for message in messages:
            if (reasoning := message.pop("reasoning_content", None)) and template.reasoning_key:
                message[template.reasoning_key] = reasoning
            elif reasoning:
                tag = markup.opening.strip()
                self.notices.add(f"The chat template ignores reasoning, so it is written as {tag} text.")
                message["content"] = markup.opening + reasoning + markup.closing + message["content"]
        if tools and not template.shows_tools:
            self.notices.add("The chat template ignores tools, so they are listed as JSON in the system message.")
            listing = "You may call these tools:\n<tools>\n" + "\n".join(map(_json, tools)) + "\n</tools>"
            system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
            messages, tools = [{"role": "system", "content": system + listing}, *messages], None
        if not template.shows_calls and any(m["role"] == "tool" or "tool_calls" in m for m in messages):
            self.notices.add("The chat template ignores tool calls, so they are written as <tool_call> JSON text.")
            messages = _calls_as_text(messages)
        if messages[0]["role"] == "system" and len(messages) > 1 and not template.shows_system:
            self.notices.add("The chat template takes no system message, so it is put before the first user message.")
            system, first, *later = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *later]
        return _Prepared(template, messages, tools)

    def _escaped(self, message: Message, reasoning_markup: str) -> Message:
        escaped = self.words.escaped(message, keep=reasoning_markup if message["role"] == "assistant" else "")
        if token := self.words.special_token_in(escaped["content"]):
            self.notices.add(f"Some messages hold the special token {token}. It is read as that token, not as letters.")
        return escaped


def _reply(chat: _Prepared, turn: int, prompt: str) -> str:
    """What the model should write after `prompt`."""
    template, message = chat.template, chat.messages[turn]
    if not message.get("tool_calls") and not message["content"].strip():
        raise UnusableRow("a reply is empty")
    text = template.through_reply(chat.messages[: turn + 1], chat.tools)
    prefill, reply = ("", text[len(prompt) :]) if text.startswith(prompt) else _own_turn(chat, turn)

    # The prompt may end with what a reply begins with, such as <think>.
    if _loses(prompt[-SLACK:] + reply, message):
        if message.get("tool_calls") or "</think>" not in message["content"]:
            raise UnusableRow("the chat template drops part of a reply, such as a second tool call or text beside one")
        prefill, reply = _reasoning_prefill(prompt), message["content"] + template.end_token  # as DeepSeek-R1's strips
    reasoning = message.get(template.reasoning_key or "", "")
    markup = template.markup
    if reasoning and not _shows(reply, reasoning):
        if markup.lead or not (markup.opening.strip() and markup.closing.strip()):
            raise UnusableRow("the chat template drops the reasoning of a reply; remove it, or put it in the content")
        prefill = prefill or _reasoning_prefill(prompt)
        reply = markup.opening + reasoning + markup.closing + reply
    if not prefill and reply.lstrip().startswith("<think>") and prompt.rstrip().endswith("</think>"):
        prefill = "</think>"
    return _after_prefill(template, prefill, reply, bool(reasoning)) if prefill else reply


def _own_turn(chat: _Prepared, turn: int) -> tuple[str, str]:
    """For a chat that does not begin with its last prompt: what only that prompt ends with, and the reply's text.

    The two are compared from the end of the message before, since the template may show earlier ones differently.
    """
    template, anchor = chat.template, f"{MARK}Before"
    *earlier, last = chat.messages[:turn]
    context = [*earlier, last | {"content": last["content"] + anchor}]
    renderings = [
        template.render(context, chat.tools, prompt=True),
        template.through_reply([*context, chat.messages[turn]], chat.tools),
        template.through_reply([*context, REPLY], chat.tools),
    ]
    if not all(anchor in text for text in renderings):
        raise UnusableRow("the chat template drops the message before a reply")
    prompt, whole, plain = (text.rpartition(anchor)[2] for text in renderings)
    if whole.startswith(prompt):
        return "", whole[len(prompt) :]
    prompt, whole, plain = without_header(prompt, whole, plain)
    return prompt.lstrip(), whole.removeprefix(plain.removesuffix(plain.lstrip()))


def _reasoning_prefill(prompt: str) -> str:
    found = re.search(r"(</?think>)\s*$", prompt)
    return found[0] if found else ""


def _after_prefill(template: Template, prefill: str, reply: str, has_reasoning: bool) -> str:
    """The generation prompt ends with `prefill`, which the template leaves out of finished replies."""
    markup = template.markup
    opening, closing = markup.opening.strip(), markup.closing.strip()
    if opening and prefill.rstrip().endswith(opening):
        if reply.lstrip().startswith(opening):
            return reply.lstrip().removeprefix(opening).lstrip()
        return reply if closing in reply else markup.closing + reply
    if REASONING_WORD.search(prefill):
        if open_tag(prefill) and not prefill.rstrip().endswith(closing or "\0"):
            raise UnusableRow(
                f"the generation prompt differs from a finished reply: it ends with {prefill!r}, which no reply closes"
            )
        if has_reasoning or "</think>" in reply:
            raise UnusableRow(
                "the chat template's generation prompt turns reasoning off, but the reply has some; turn it on in the "
                'row\'s chat_template_kwargs, such as {"enable_thinking": true}'
            )
    return reply


def _hidden_turns(template: Template, shape: tuple[tuple[str, int], ...], has_tools: bool) -> list[int]:
    """The turns, other than replies, that the generation prompt of a chat with these roles and calls leaves out."""
    messages: list[Message] = []
    for number, (role, calls) in enumerate(shape):
        message = (RESULT if role == "tool" else {}) | {"role": role, "content": f"{MARK}{number}x"}
        messages.append(message | ({"tool_calls": [CALL] * calls} if calls else {}))
    try:
        text = template.render(messages, [TOOL] if has_tools else None, prompt=True)
    except UnusableRow:  # it asks more of a chat than its shape; the row's own rendering will tell
        return []
    return [n for n, one in enumerate(messages) if one["role"] != "assistant" and one["content"] not in text]


@lru_cache(maxsize=4)
def _words(source: str) -> set[str]:
    """Any of these may be an argument, but for those that we set ourselves."""
    return set(re.findall(r"\w+", source)) - {"messages", "tools", "add_generation_prompt"}


def _shows(rendered: str, text: str) -> bool:
    return text.strip() in rendered or json.dumps(text.strip(), ensure_ascii=False)[1:-1] in rendered


def _loses(rendered: str, message: Message) -> bool:
    """Whether some of a reply's words or calls are missing from its rendering."""
    if "tool_calls" not in message and message["content"] in rendered:
        return False
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    shown = all(_shows(rendered, piece) for piece in re.split("</?think>", message["content"]))
    return not shown or any(rendered.count(name) < names.count(name) for name in names)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for before, message in zip([USER, *messages], messages, strict=False):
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
