"""Prompts and chats as questions, and answered ones as rows. Whatever its layout was, a row comes out as `messages`."""

from collections.abc import Sequence
from typing import Any

from stillhouse.config.schema import Data
from stillhouse.data.columns import CHAT, PROMPTS, REPLIES, TURNS, is_filled
from stillhouse.data.records import Record, UnusableRow, task_name
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import Fields, Label, Question
from stillhouse.tasks.text.formats import Chat, Message, as_text, read_chat

ASKS = (*PROMPTS, "input", "text")
READ = set(CHAT)
STALE = {"logprobs", "probabilities"}  # of an earlier answer


def text_question(record: Record, data: Data, options: LabelOptions) -> Question:
    fields = record.fields
    if not filled(fields, (*TURNS, *ASKS)):
        if empty := next((name for name in (*TURNS, *ASKS) if name in fields), None):
            raise UnusableRow(f"'{empty}' is empty")
        raise UnusableRow(
            f"its fields ({', '.join(list(fields)[:8])}) hold no prompt; set data.columns.prompt to one of them"
        )
    replies = (*REPLIES, "label") if options.choices else REPLIES
    chat = read_chat(as_exchange(fields, ASKS, replies)) or Chat([])
    reference, calls = open_last_turn(chat, options.prompt)
    asked: Fields = {"messages": chat.messages} | ({"tools": chat.tools} if chat.tools else {})
    asked |= {"chat_template_kwargs": chat.arguments} if chat.arguments else {}
    asked |= task_of(fields, data.task)
    rest = {name: value for name, value in fields.items() if name not in {*READ, *replies, *STALE}}
    size = sum(len(str(one["content"])) for one in chat.messages)
    return Question(record, asked, rest, reference, size, reference_calls=calls)


def filled(fields: Fields, names: Sequence[str]) -> str | None:
    """The first of these names whose field is not blank."""
    return next((name for name in names if is_filled(fields.get(name))), None)


def as_exchange(fields: Fields, asks: Sequence[str], replies: Sequence[str]) -> Fields:
    """The row in a layout that `read_chat` knows. A missing question or reply is empty."""
    if turns := filled(fields, TURNS):
        return {name: value for name, value in fields.items() if name == turns or name not in TURNS}
    ask = filled(fields, asks)
    reply = filled(fields, [name for name in replies if name != ask])
    rest = {
        name: value for name, value in fields.items() if name not in {*TURNS, *asks, *replies} - ({"input"} - {ask})
    }
    return rest | {"prompt": fields[ask] if ask else "", "completion": fields[reply] if reply else ""}


def open_last_turn(chat: Chat, prompt: str) -> tuple[str | None, list[Fields]]:
    """Takes the last reply away, and returns its text and calls. Earlier ones are not this model's: mere context."""
    last: Message = chat.messages.pop() if chat.messages[-1]["role"] == "assistant" else {"content": ""}
    if not chat.messages or chat.messages[-1]["role"] not in ("user", "tool"):
        raise UnusableRow("its last turn before the reply is not a user's or a tool's, so there is nothing to answer")
    for message in chat.messages:
        message.pop("weight", None)
        message |= {"weight": 0} if message["role"] == "assistant" else {}
    if prompt:
        put_first(chat.messages, prompt)
    return as_text(last["content"], "reply").strip() or None, last.get("tool_calls", [])


def task_of(fields: Fields, named: str | None) -> Fields:
    task = named or (str(fields["task"]).strip() if filled(fields, ["task"]) else "")
    return {"task": task} if task else {}


def for_teacher(asked: Fields, data: Data, options: LabelOptions) -> list[Message]:
    """The chat as the teacher reads it: with its task's prompt, the examples as earlier turns, and the instruction."""
    messages = [dict(message) for message in asked["messages"]]
    if (task := data.tasks.get(task_name(asked.get("task"), data.tasks))) and task.prompt:
        put_first(messages, task.prompt)
    system = int(messages[0]["role"] == "system")
    messages[system:system] = map(dict, options.examples)
    if options.instruction:
        put_first(messages, options.instruction)
    return messages


def answered(asked: Fields, text: str, **extras: Any) -> Fields:
    return asked | {"messages": [*asked["messages"], {"role": "assistant", "content": text, **extras}]}


def chat_row(question: Question, label: Label, options: LabelOptions) -> Fields:
    """A choice is also given as a classifier reads it."""
    extras = {name: label.fields[name] for name in ("reasoning_content", "tool_calls") if name in label.fields}
    row = answered(question.asked, label.text, **extras)
    if label.text in options.choices:
        content = question.asked["messages"][-1]["content"]
        row |= ({"text": content} if isinstance(content, str) else {}) | {"label": label.text}
    return row | {name: label.fields[name] for name in sorted(STALE) if name in label.fields}


def put_first(messages: list[Message], prompt: str) -> None:
    """Before the words of the first user turn, but after the images that open it, which stand as NULs or parts."""
    opening = next((message for message in messages if message["role"] == "user"), messages[0])
    content = opening["content"]
    if isinstance(content, list):
        place = next((number for number, part in enumerate(content) if part["type"] == "text"), len(content))
        part = {"type": "text", "text": prompt + "\n\n" * (place < len(content))}
        opening["content"] = [*content[:place], part, *content[place:]]
    else:
        words = content.lstrip("\0")
        opening["content"] = content.removesuffix(words) + f"{prompt}\n\n{words}".strip()
