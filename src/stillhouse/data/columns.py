"""The names under which data sets keep each part of a row, in order of preference, and `data.columns`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from stillhouse.data.records import Record

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "query", "problem")
REPLIES = ("output", "completion", "answer", "response", "solution")
CONTEXTS = ("input", "context")  # they follow the prompt
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
TEMPLATE_ARGUMENTS = ("chat_template_kwargs", "enable_thinking", "reasoning_effort", "documents")
TOKENS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
CHAT = (*TURNS, *PROMPTS, *REPLIES, *CONTEXTS, *SYSTEM, *TOOLS, *TEMPLATE_ARGUMENTS, "history", "text")

IMAGES = ("images", "image", "frames", "image_paths", "image_path", "file_name")
VIDEOS = ("video", "videos", "video_path")
CAPTIONS = ("caption", "text")
FRAME_MASKS = ("image_mask", "images_mask", "frame_mask", "valid_mask", "valid", "mask")
WINDOW = ("start", "end", "video_start", "video_end", "start_time", "end_time", "frame_numbers")

# A hub row has `audio` with the bytes, and `path` from its maker's disk.
AUDIO = ("audio", "audio_filepath", "audio_path", "audio_file", "file_name", "path", "file", "filename", "wav")
TRANSCRIPTS = ("text", "sentence", "raw_transcription", "transcription", "transcript", "raw_text", "normalized_text")
CUES = ("subtitles", "subtitle", "srt", "vtt", "cues", "segments", "chunks")
LANGUAGE = ("language", "locale", "lang", "source_lang")

SEQUENCES = ("sequence", "seq", "rna", "text")

# For task models. In each list the first name is the one for `data.columns`, and it wins over the others.
INPUTS = {
    "text": (
        *("text", "sentence", "utterance", "content", "review", "message", "comment", "comment_text", "tweet"),
        *("document", "body", "input", "query", "question", "prompt", "sequence", "seq"),
    ),
    "image": ("image", "img", "image_path", "file_name", "filename", "path", "file"),
    "audio": ("audio", "audio_path", "audio_filepath", "file_name", "filename", "path", "file", "wav"),
}
PAIRS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("text1", "text2")),
    *(("text_a", "text_b"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
)
RETRIEVAL = (
    *(("query", "passage"), ("question", "passage"), ("anchor", "positive"), ("query", "positive")),
    *(("query", "document"), ("question", "context"), ("question", "answer"), ("query", "answer")),
)
WORDS = ("tokens", "words")
CLASSES = ("label", "labels", "label_text", "class", "category", "intent", "sentiment", "emotion", "topic")
NUMBERS = ("score", "similarity", "rating", "stars", "target", "value", "y")
TAGS = ("tags", "ner_tags", "ner", "labels", "label", "pos_tags", "upos", "structure")
SPANS = ("spans", "entities")

_WHOLE = (*TURNS, "text", "input_ids")


def is_filled(value: Any) -> bool:
    """A missing value is null in JSON, blank in CSV, and NaN from pandas."""
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value and value != []


def missing_column(fields: dict[str, Any], columns: dict[str, str]) -> str | None:
    """Our name for the first column of `data.columns` that the row lacks."""
    return next((ours for ours, theirs in columns.items() if theirs.strip().lower() not in fields), None)


def renamed(record: Record, columns: dict[str, str]) -> Record:
    """A mapped column wins over any that would play its part, or that would choose another layout."""
    if not columns or missing_column(record.fields, columns):
        return record
    theirs = {ours: name.strip().lower() for ours, name in columns.items()}
    maps_prompt, maps_reply, maps_whole = (bool(theirs.keys() & set(names)) for names in (PROMPTS, REPLIES, _WHOLE))
    dropped = set(theirs.values())
    if maps_prompt or maps_whole:
        dropped.update(PROMPTS, _WHOLE)
    if maps_reply or maps_whole:
        dropped.update(REPLIES, _WHOLE)
    if maps_prompt and maps_reply:
        dropped.update(CONTEXTS)
    rest = {name: value for name, value in record.fields.items() if name not in dropped}
    return replace(record, fields=rest | {ours: record.fields[name] for ours, name in theirs.items()})


def without(record: Record, ignored: Collection[str]) -> Record:
    """The row without the columns of `data.ignore`."""
    if not ignored:
        return record
    names = {name.strip().lower() for name in ignored}
    return replace(record, fields={name: value for name, value in record.fields.items() if name not in names})
