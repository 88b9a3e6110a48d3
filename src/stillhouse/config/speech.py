"""The `speech` keys, for speech models."""

from typing import Literal

from pydantic import Field

from stillhouse.config.section import Section


class Speech(Section):
    task: Literal["transcribe", "translate"] = "transcribe"
    """What the text is, for rows whose `task` does not say: the words spoken, or their English translation."""
    lowercase: bool = False
    """Put transcripts that are all in capitals, as LibriSpeech's are, in lower case."""
    keep_empty: bool = False
    """Train rows whose text is empty as clips without speech. A missing or null text is unusable either way."""
    join_cues: bool = False
    """Join cues or segments that follow each other in one recording into clips of up to the model's window."""
    align: bool | None = None
    """Cut a recording that is longer than the window at pauses, and divide its transcript. Default: true."""
    timestamps: float | None = Field(default=None, ge=0, le=1)
    """The share of rows trained with timestamps, in a window filled with the next clips. Default: 0.25."""
    previous_text: float = Field(default=0.5, ge=0, le=1)
    """The share of the rows with timestamps that are also given the text of the clips before them."""
    spec_augment: float = Field(default=0.0, ge=0, le=0.5)
    """SpecAugment: the share of each clip's frames, and of its mel bins, that is masked in training (usually 0.05)."""
    normalizer: Literal["multilingual", "english", "none"] = "multilingual"
    """How texts are compared for WER and CER. `multilingual` ignores case and punctuation; `english` is Whisper's."""
