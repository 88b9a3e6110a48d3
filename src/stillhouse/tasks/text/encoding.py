"""Records to examples: documents become blocks in which every token is a target; in chats only the replies are."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stillhouse.config.schema import Data
from stillhouse.data.example import Example, group_of
from stillhouse.data.readers.plain_text import pieces
from stillhouse.data.records import Problem, Record, UnusableRow, task_name
from stillhouse.errors import InputError
from stillhouse.tasks.text.chat import ChatTemplate, Transcript, plain_template
from stillhouse.tasks.text.formats import TURNS, Chat, as_text, read_chat, read_ids

REVISION = 3  # raise it when the same records would give other examples
# A tokenizer takes over 100 bytes for each character, and a chat, unlike a document, must be given to it whole.
MAX_CHAT_SIZE = 4_000_000
PLAIN_TEMPLATE = "The model has no chat template, so a plain one is used."


class TextEncoder:
    def __init__(self, tokenizer: Any, data: Data, max_length: int) -> None:
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise InputError("model.name: the tokenizer needs a tokenizer.json and an end-of-text token. Add them.")
        self.tokenizer, self.data, self.max_length = tokenizer, data, max_length
        first = tokenizer("a")["input_ids"][:1]  # none, where the vocabulary has no letters
        self.start: list[int] = first if first == [tokenizer.bos_token_id] else []
        self.has_template = tokenizer.chat_template is not None
        self.aligner: Any = None  # adds what a teacher with another tokenizer reads
        self._chats = 0

    @cached_property
    def template(self) -> ChatTemplate:
        if self.has_template:
            return ChatTemplate(self.tokenizer, self.tokenizer.get_chat_template())
        return ChatTemplate(self.tokenizer, plain_template(self.tokenizer.bos_token if self.start else ""))

    def fingerprint(self) -> Any:
        tokenizer = self.tokenizer
        vocabulary = hashlib.blake2b(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
        prompts = {name: task.prompt for name, task in self.data.tasks.items()}
        special = [str(tokenizer.special_tokens_map), self.start]
        settings = [self.max_length, self.data.overlong, self.data.mode, prompts]
        settings += [self.aligner.teacher.fingerprint()] if self.aligner else []
        return [REVISION, vocabulary, special, tokenizer.chat_template, *settings]

    def notices(self) -> list[str]:
        if not self._chats:
            return []
        plain = [] if self.has_template else [PLAIN_TEMPLATE]
        return plain + sorted(self.template.notices)

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        carried: list[int] | None = None  # the unfinished block of a document that comes in pieces
        self._chats = 0
        for record in records:
            fields = record.fields
            own = task_name(fields.get("task"), self.data.tasks)
            labels = {
                "task": task or (own if own in self.data.tasks else ""),
                "difficulty": str(fields.get("difficulty") or "").strip().lower() if self.data.curriculum else "",
            }
            try:
                if chat := read_chat(fields):
                    yield from self._chat(chat, record, labels)
                    continue
                ids, wanted = read_ids(fields) if fields.get("input_ids") is not None else (None, None)
                if ids is not None and wanted is not None and not wanted[1:].all() and self.data.mode != "pretrain":
                    yield from self._limited([(ids, wanted)], record, group_of(ids.tobytes()), labels, None)
                    continue
                tokens = self._document(fields, carried is None, not record.continues) if ids is None else ids.tolist()
                if self.data.mode == "sft" and task != "mix":
                    if record.continues:  # a document is listed once, at its last piece
                        continue
                    raise UnusableRow("it is a document, with no reply for data.mode=sft; use pretrain or auto")
                tokens = (carried or []) + tokens
                # Blocks overlap by one token, so that every token but the document's first is a target once.
                stride = self.max_length - 1
                last = (len(tokens) - 1) // stride * stride if record.continues else len(tokens) - 1
                carried = tokens[last:] if record.continues else None
                for start in range(0, last, stride):
                    block = np.array(tokens[start : start + self.max_length], np.int32)
                    supervised = np.arange(len(block)) > 0
                    yield self._aligned(_example(block, supervised, record, group_of(block.tobytes()), labels))
            except UnusableRow as error:
                yield Problem(record.file, record.line, str(error))

    def _document(self, fields: dict[str, Any], starts: bool, ends: bool) -> list[int]:
        if "text" not in fields:
            if turns := next((name for name in TURNS if name in fields), None):
                raise UnusableRow(f"'{turns}' is empty")
            filled = [name for name, value in fields.items() if value is not None]
            raise UnusableRow(
                f"its fields ({', '.join(filled[:8])}) are no known layout; name them with data.columns, such as "
                "data.columns.prompt=... data.columns.completion=... or data.columns.text=..."
            )
        text = as_text(fields["text"], "text")
        if starts and ends and not text.strip():
            raise UnusableRow("its text is empty")
        encoded = (self.tokenizer(piece, add_special_tokens=False, verbose=False) for piece in pieces(text))
        tokens = [token for piece in encoded for token in piece["input_ids"]]
        if starts and tokens[:1] != self.start:
            tokens = self.start + tokens
        if ends and tokens[-1:] != [self.tokenizer.eos_token_id]:
            tokens.append(self.tokenizer.eos_token_id)
        if starts and ends and len(tokens) < 2:
            raise UnusableRow("its text is empty")
        return tokens

    def _chat(self, chat: Chat, record: Record, labels: dict[str, str]) -> list[Example | Problem]:
        self._chats += 1
        opening = next((message for message in chat.messages if message["role"] == "user"), chat.messages[0])
        group = group_of(opening["content"])  # branches of one conversation share their opening
        task = self.data.tasks.get(labels["task"])
        if task and task.prompt:
            opening["content"] = f"{task.prompt}\n\n{opening['content']}".strip()
        if opening["role"] == "user" and not any(
            m["content"].strip() for m in chat.messages if m["role"] != "assistant"
        ):
            raise UnusableRow("its prompt is empty")  # in a CSV file, that is how a missing one looks
        transcripts = self.template.transcripts(chat)
        if self.data.mode == "pretrain":  # the last one holds every turn
            transcripts = transcripts[-1:]
        return self._limited(list(map(self.tokenize, transcripts)), record, group, labels, chat)

    def _limited(
        self,
        rows: list[tuple[np.ndarray, np.ndarray]],
        record: Record,
        group: int,
        labels: dict[str, str],
        chat: Chat | None,
    ) -> list[Example | Problem]:
        items: list[Example | Problem] = []
        longest, limit = 0, self.max_length
        for tokens, supervised in rows:
            longest = max(longest, len(tokens))
            if len(kept := np.flatnonzero(supervised[:limit])):
                end = kept[-1] + 1
                example = _example(tokens[:end], supervised[:end], record, group, labels)
                items.append(self._aligned(replace(example, details={"chat": 1} if chat else {}), chat))
        if not items:
            raise UnusableRow(f"its prompt leaves no room for a reply within data.max_length={limit}")
        if longest > limit:
            reason = f"it has {longest} tokens, over data.max_length={limit}"
            if self.data.overlong == "skip":
                raise UnusableRow(reason)
            items.append(Problem(record.file, record.line, reason, cut=True))
        return items

    def _aligned(self, example: Example, chat: Chat | None = None) -> Example:
        if not self.aligner:
            return example
        return (
            self.aligner.chat(example, chat)
            if chat and self.data.mode != "pretrain"
            else self.aligner.document(example)
        )

    def tokenize(self, transcript: Transcript) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and which of them overlap a reply. The template alone adds special tokens, as in generation."""
        if len(transcript.text) > (most := max(MAX_CHAT_SIZE, 20 * self.max_length)):
            raise UnusableRow(f"it has {len(transcript.text):,} characters, over a chat's limit of {most:,}")
        encoded = self.tokenizer(transcript.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"]).T
        supervised = np.any([(ends > start) & (starts < end) for start, end in transcript.replies], axis=0)
        supervised |= self.data.mode == "pretrain"
        supervised[0] = False
        return np.array(encoded["input_ids"], np.int32), supervised


def _example(tokens: np.ndarray, supervised: np.ndarray, record: Record, group: int, labels: dict[str, str]) -> Example:
    task, difficulty = labels["task"], labels["difficulty"]
    return Example(tokens, supervised, record.file, record.line, group, task=task, difficulty=difficulty)
