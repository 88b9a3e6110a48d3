"""Records to examples: documents become blocks in which every token is a target; in chats only the replies are."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from stillhouse.config.schema import Data
from stillhouse.data.columns import CHAT, PROMPTS, TOKENS, TURNS
from stillhouse.data.example import Example, group_of
from stillhouse.data.readers.plain_text import PIECE_SIZE, pieces
from stillhouse.data.records import Problem, Record, Tally, UnusableRow, task_name
from stillhouse.data.switches import MEDIA_WORDS, label_column, stray_media
from stillhouse.data.workers import cores
from stillhouse.errors import InputError
from stillhouse.tasks.text.chat import ChatTemplate
from stillhouse.tasks.text.formats import Chat, as_text, read_chat, read_ids
from stillhouse.tasks.text.logprobs import TopTokens, is_stored
from stillhouse.tasks.text.template import plain_template
from stillhouse.tasks.text.tokenizing import MAX_CHAT_SIZE, Tokenized, Transcript, plain_ids

REVISION = 3  # raise it when the same records would give other examples
FIELDS = frozenset((*CHAT, *TOKENS, "logprobs"))
BATCH_ROWS = 128
MAX_PIECES = 8  # of a document, tokenized side by side. Each takes about 100 MB meanwhile
PLAIN_TEMPLATE = "The model has no chat template, so a plain one is used."


@dataclass
class _Row:
    """A record on its way through the tokenizer."""

    record: Record
    labels: dict[str, str]
    error: UnusableRow | None = None
    chat: Chat | None = None
    group: int = 0
    transcripts: list[Transcript] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # none where the row must be tokenized by itself
    ids: list[list[int]] = field(default_factory=list)  # of each text


class TextEncoder:
    def __init__(self, tokenizer: Any, data: Data, max_length: int) -> None:
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise InputError("model.name: the tokenizer needs a tokenizer.json and an end-of-text token. Add them.")
        self.tokenizer, self.data, self.max_length = tokenizer, data, max_length
        first = tokenizer("a")["input_ids"][:1]  # none, where the vocabulary has no letters
        self.start: list[int] = first if first == [tokenizer.bos_token_id] else []
        self.end, self.end_token = tokenizer.eos_token_id, tokenizer.eos_token
        self.has_template = tokenizer.chat_template is not None
        self.aligner: Any = None  # adds what a teacher with another tokenizer reads
        self.tally = Tally()

    @cached_property
    def template(self) -> ChatTemplate:
        plain = plain_template(self.tokenizer.bos_token if self.start else "")
        template = ChatTemplate(self.tokenizer, self.tokenizer.chat_template or plain, self.tally.notices)
        template.words.max_size = max(MAX_CHAT_SIZE, 20 * self.max_length)
        return template

    @cached_property
    def top_tokens(self) -> TopTokens:
        return TopTokens(self.tokenizer, self.template.end_token, self.tally.notices)

    def reads(self, name: str) -> bool:
        return name in FIELDS

    def check_columns(self, record: Record, key: str) -> None:
        """Rows for a classifier would be trained as documents."""
        fields = record.fields
        if "text" not in fields or self.data.mode == "pretrain" or key == "data.mix" or "input_ids" in fields:
            return
        with suppress(UnusableRow):
            if (label := label_column(fields)) and not read_chat(fields):
                raise InputError(
                    f"{key}: a language model would learn the texts of {record.file}, and drop their '{label}'. To "
                    f"learn it as the reply, set data.columns.prompt=text data.columns.completion={label}. To learn "
                    "the texts alone, set data.mode=pretrain."
                )

    @cached_property
    def _vocabulary_digest(self) -> str:
        return hashlib.blake2b(self.tokenizer.backend_tokenizer.to_str().encode()).hexdigest()

    def fingerprint(self) -> Any:
        tokenizer, vocabulary = self.tokenizer, self._vocabulary_digest
        prompts = {name: task.prompt for name, task in self.data.tasks.items()}
        special = [str(tokenizer.special_tokens_map), self.start]
        settings = [self.max_length, self.data.overlong, self.data.mode, prompts]
        settings += self.aligner.fingerprint() if self.aligner else []
        return [REVISION, vocabulary, special, tokenizer.chat_template, *settings]

    def notices(self) -> list[str]:
        plain = [PLAIN_TEMPLATE] if self.tally.counts["chats"] and not self.has_template else []
        return plain + sorted(self.tally.notices)

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        carried: list[int] | None = None  # the unfinished block of a document that comes in pieces
        self.tally.clear()
        for row in self._tokenized(records, task):
            record, fields, labels = row.record, row.record.fields, row.labels
            try:
                if row.error:
                    raise row.error
                if row.chat:
                    yield from self._chat(row)
                    continue
                ids, wanted = read_ids(fields) if fields.get("input_ids") is not None else (None, None)
                if ids is not None and wanted is not None and not wanted[1:].all() and self.data.mode != "pretrain":
                    yield from self._limited([(ids, wanted)], record, group_of(ids.tobytes()), labels, None)
                    continue
                tokens = self._document(record, carried is None, row.ids) if ids is None else ids.tolist()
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

    def _read_chat(self, fields: dict[str, Any]) -> Chat | None:
        """A document may name its source file. A reply that was written about a picture cannot be learnt without it."""
        is_pretraining = self.data.mode == "pretrain"
        is_document = is_pretraining and "text" in fields and fields.keys().isdisjoint((*TURNS, *PROMPTS, "input"))
        chat = None if is_document else read_chat(fields)
        if FIELDS.issuperset(fields):
            return chat
        others = {name: cell for name, cell in fields.items() if name not in FIELDS and (chat or name in MEDIA_WORDS)}
        if (chat or not is_pretraining) and (media := stray_media(others, read=self.data.group_by)):
            raise UnusableRow(
                f"a text model cannot read its '{media}'; choose a vision or speech model, or set data.ignore={media}"
            )
        return chat

    def _tokenized(self, records: Iterable[Record], task: str) -> Iterator[_Row]:
        """Rows are held back, as the tokenizer is faster on many texts at once, and gives each of its threads some."""
        held: list[_Row] = []
        size, most = 0, min(cores(), MAX_PIECES) * PIECE_SIZE * 0.9
        for record in chain(records, [None]):
            if record:
                held.append(self._read(record, task))
                size += sum(map(len, held[-1].texts))
            if not record or len(held) >= BATCH_ROWS or size >= most:
                texts = [text for row in held for text in row.texts]
                are_chats = texts and all(row.chat for row in held if row.texts)
                ids = iter(self.template.words.ids_of_plain(texts) if are_chats else plain_ids(self.tokenizer, texts))
                for row in held:
                    row.ids = list(islice(ids, len(row.texts)))
                yield from held
                held, size = [], 0

    def _read(self, record: Record, task: str) -> _Row:
        fields, data = record.fields, self.data
        own = task_name(fields.get("task"), data.tasks)
        difficulty = str(fields.get("difficulty") or "").strip().lower() if data.curriculum else ""
        row = _Row(record, {"task": task or (own if own in data.tasks else ""), "difficulty": difficulty})
        try:
            if chat := self._read_chat(fields):
                self._render(row, chat)
            elif "text" in fields and fields.get("input_ids") is None:
                parts = list(islice(pieces(as_text(fields["text"], "text")), 2))
                row.texts = parts if len(parts) == 1 else []
        except UnusableRow as error:
            row.error = error
        return row

    def _render(self, row: _Row, chat: Chat) -> None:
        self.tally.counts["chats"] += 1
        opening = next((message for message in chat.messages if message["role"] == "user"), chat.messages[0])
        row.chat, row.group = chat, group_of(opening["content"])  # branches of one conversation share their opening
        task = self.data.tasks.get(row.labels["task"])
        if task and task.prompt:
            opening["content"] = f"{task.prompt}\n\n{opening['content']}".strip()
        asked = (message["content"].strip() for message in chat.messages if message["role"] != "assistant")
        if opening["role"] == "user" and not any(asked):
            raise UnusableRow("its prompt is empty")  # in a CSV file, that is how a missing one looks
        row.transcripts = self.template.transcripts(chat)
        if all(map(self.template.words.is_plain, row.transcripts)):
            row.texts = [transcript.text for transcript in row.transcripts]

    def _document(self, record: Record, starts: bool, ids: list[list[int]]) -> list[int]:
        fields, ends = record.fields, not record.continues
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
        parts = ids or (plain_ids(self.tokenizer, [piece])[0] for piece in pieces(text))
        tokens = list(chain.from_iterable(parts))
        if starts and tokens[:1] != self.start:
            tokens = self.start + tokens
        # A chat that is rendered already has a line break after its end token.
        if ends and tokens[-1:] != [self.end] and not text[-200:].rstrip().endswith(self.end_token):
            tokens.append(self.end)
        if starts and ends and len(tokens) < 2:
            raise UnusableRow("its text is empty")
        return tokens

    def _chat(self, row: _Row) -> list[Example | Problem]:
        pairs = zip_longest(row.transcripts, row.ids)
        found = [(one.tokens, self.targets(one)) for pair in pairs for one in self.template.words.tokenize(*pair)]
        if self.data.mode == "pretrain":  # the last one holds every turn
            found = found[-1:]
        items = self._limited(found, row.record, row.group, row.labels, row.chat)
        if is_stored(stored := row.record.fields.get("logprobs", {})) and self.data.mode != "pretrain":
            last = [item for item in items if isinstance(item, Example)][-1]
            last.details |= self.top_tokens.details(last, stored)
        return items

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
            if len(kept := supervised[:limit].nonzero()[0]):
                end = kept[-1] + 1
                example = _example(tokens[:end], supervised[:end], record, group, labels)
                example.details = {"chat": 1} if chat else {}
                items.append(self._aligned(example, chat))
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

    def targets(self, chat: Tokenized) -> np.ndarray:
        return np.arange(len(chat.tokens)) > 0 if self.data.mode == "pretrain" else chat.supervised


def _example(tokens: np.ndarray, supervised: np.ndarray, record: Record, group: int, labels: dict[str, str]) -> Example:
    task, difficulty = labels["task"], labels["difficulty"]
    return Example(tokens, supervised, record.file, record.line, group, task=task, difficulty=difficulty)
