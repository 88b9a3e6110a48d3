"""The markup inside a reply, and the split of a generated reply into reasoning, content and tool calls."""

import json
import re
from dataclasses import dataclass

from stillhouse.tasks.text.formats import Message

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True)
class CallMarkup:
    """Regular expressions for what stands before a call's JSON arguments, with a group `name`, and after them."""

    before: str
    after: str


JSON_CALL = CallMarkup(r'<tool_call>\s*\{\s*"name":\s*"(?P<name>[^"]+)",\s*"arguments":\s*', r"\s*\}\s*</tool_call>")


@dataclass(frozen=True)
class Markup:
    """How a model writes a reply. The defaults are what is used for a template that has no markup of its own."""

    opening: str = "<think>\n"  # before the reasoning
    closing: str = "\n</think>\n\n"  # between the reasoning and the content
    call: CallMarkup = JSON_CALL
    lead: str = ""  # before the content of a reply without reasoning
    is_open: bool = False  # the generation prompt ends inside the reasoning


def closing_tag(tag: str) -> str:
    """`</a>` for `<a>`, `[/A]` for `[A]` and `<a|>` for `<|a>`."""
    if tag.startswith("<|") and not tag.endswith("|>"):
        return f"<{tag[2:-1]}|>"
    return f"{tag[0]}/{tag[1:]}"


def split_reply(text: str, markup: Markup = Markup(), ended: bool = True) -> Message:
    """An assistant message, with `reasoning_content` and `tool_calls` if the text has them.

    `text` is what followed the generation prompt, without the end token. `ended` is false if it was cut short.
    """
    reasoning, content = _split_reasoning(text.strip(), markup, ended)
    content, calls = _split_calls(content, markup.call)
    message: Message = {"role": "assistant", "content": content.strip()}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if calls:
        message["tool_calls"] = calls
    return message


def _split_reasoning(text: str, markup: Markup, ended: bool) -> tuple[str, str]:
    for style in (markup, Markup()):
        opening, closing = style.opening.strip(), style.closing.strip()
        is_opened = bool(opening) and text.startswith(opening)
        if closing and (is_opened or style.is_open):
            reasoning, closed, content = text.removeprefix(opening).partition(closing)
            if closed or not ended:
                return reasoning, content
    return "", text.removeprefix(markup.lead.strip())


def _split_calls(text: str, markup: CallMarkup) -> tuple[str, list[Message]]:
    """A call that is not well formed stays in the content."""
    content, calls = "", []
    while start := re.search(markup.before, text):
        try:
            arguments, end = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            break
        if not (after := re.compile(markup.after).match(text, end)):
            break
        calls.append({"type": "function", "function": {"name": start["name"], "arguments": arguments}})
        content += text[: start.start()]
        text = text[after.end() :]
    return content + text, calls
