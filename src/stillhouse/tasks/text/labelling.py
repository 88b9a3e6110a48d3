"""Prompts and chats to replies. Whatever its layout was, a row comes out as `messages`."""

from collections.abc import Sequence
from typing import Any

from stillhouse.data.records import Record, UnusableRow, task_name
from stillhouse.tasks.labeller import Fields, Label, Labeller, Question
from stillhouse.tasks.text.encoding import PLAIN_TEMPLATE
from stillhouse.tasks.text.formats import Chat, Message, as_text, read_chat
from stillhouse.tasks.text.generation import generate
from stillhouse.tasks.text.task import Text

TURNS = ("messages", "conversations", "conversation")
ASKS = ("instruction", "prompt", "question", "query", "problem", "input", "text")
REPLIES = ("output", "completion", "answer", "response")
READ = {*TURNS, *ASKS, *REPLIES, "context", "history", "system", "system_prompt", "tools", "functions"}


class TextLabeller(Labeller):
    name = "text"
    batch_size = 32
    task: Text

    def fields_of(self, line: str) -> Fields:
        return {"prompt": line}

    def questions(self, record: Record) -> list[Question]:
        fields = record.fields
        if not filled(fields, (*TURNS, *ASKS)):
            if empty := next((name for name in (*TURNS, *ASKS) if name in fields), None):
                raise UnusableRow(f"'{empty}' is empty")
            raise UnusableRow(
                f"its fields ({', '.join(list(fields)[:8])}) hold no prompt; set data.columns.prompt to one of them"
            )
        chat = read_chat(as_exchange(fields, ASKS, REPLIES)) or Chat([])
        reference = open_last_turn(chat, self.prompt)
        asked: Fields = {"messages": chat.messages} | ({"tools": chat.tools} if chat.tools else {})
        asked |= task_of(fields, self.task.recipe.data.task)
        rest = {name: value for name, value in fields.items() if name not in READ}
        return [Question(record, asked, rest, reference, sum(len(str(one["content"])) for one in chat.messages))]

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        labels, prompts = {}, {}
        for number, question in enumerate(questions):
            try:
                prompts[number] = self._tokens(question.asked)
            except UnusableRow as reason:
                labels[number] = Label(problem=str(reason))
        replies = generate(model, list(prompts.values()), self.task.stops(model, True), self.most, batch_size)
        for number, reply in zip(prompts, replies, strict=True):
            labels[number] = Label(self.task.tokenizer.decode(reply.content).strip(), reply.confidence, reply.ended)
        encoder = self.task.encoder
        self.notices |= encoder.template.notices | (set() if encoder.has_template else {PLAIN_TEMPLATE})
        return [[labels[number]] for number in range(len(questions))]

    def row(self, question: Question, label: Label) -> Fields:
        return answered(question.asked, label.text)

    def _tokens(self, asked: Fields) -> list[int]:
        encoder, messages = self.task.encoder, [dict(message) for message in asked["messages"]]
        if (task := encoder.data.tasks.get(task_name(asked.get("task"), encoder.data.tasks))) and task.prompt:
            _put_first(messages, task.prompt)
        text = encoder.template.prompt(Chat(messages, asked.get("tools")))
        tokens = encoder.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= (limit := encoder.max_length):
            raise UnusableRow(f"its prompt has {len(tokens)} tokens, which leaves no room in data.max_length={limit}")
        return tokens


def filled(fields: Fields, names: Sequence[str]) -> str | None:
    """The first of these names whose field is not blank."""
    values = ((name, fields.get(name)) for name in names)
    return next((name for name, v in values if v == v and v is not None and v != [] and str(v).strip()), None)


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


def open_last_turn(chat: Chat, prompt: str) -> str | None:
    """Takes the last reply away, and returns it. Earlier ones are not this model's, so they become mere context."""
    last = chat.messages.pop()["content"] if chat.messages[-1]["role"] == "assistant" else ""
    if not chat.messages or chat.messages[-1]["role"] not in ("user", "tool"):
        raise UnusableRow("its last turn before the reply is not a user's or a tool's, so there is nothing to answer")
    for message in chat.messages:
        message.pop("weight", None)
        message |= {"weight": 0} if message["role"] == "assistant" else {}
    if prompt:
        _put_first(chat.messages, prompt)
    return as_text(last, "reply").strip() or None


def task_of(fields: Fields, named: str | None) -> Fields:
    task = named or (str(fields["task"]).strip() if filled(fields, ["task"]) else "")
    return {"task": task} if task else {}


def answered(asked: Fields, text: str) -> Fields:
    return asked | {"messages": [*asked["messages"], {"role": "assistant", "content": text}]}


def _put_first(messages: list[Message], prompt: str) -> None:
    """Before the words of the first user turn, but after the images that open it, which stand as NULs."""
    opening = next((message for message in messages if message["role"] == "user"), messages[0])
    words = opening["content"].lstrip("\0")
    opening["content"] = opening["content"].removesuffix(words) + f"{prompt}\n\n{words}".strip()
