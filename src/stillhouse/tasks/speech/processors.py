"""What comes with a Whisper model: its tokenizer, feature extractor, prompts and generation settings."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoFeatureExtractor, AutoTokenizer, GenerationConfig

from stillhouse.errors import InputError
from stillhouse.models.files import optional_file
from stillhouse.models.hub import revision_of
from stillhouse.models.loading import ModelSource, explained
from stillhouse.tasks.speech.features import STRIDE
from stillhouse.tasks.speech.prompts import Prompts


@dataclass
class Processors:
    tokenizer: Any
    extractor: Any
    prompts: Prompts
    generation: Any  # None if the model has no generation_config.json

    @classmethod
    def of(cls, source: ModelSource) -> "Processors":
        tokenizer, config, where = source.processor(AutoTokenizer), source.config, f"{source.key}.name: {source.base}"
        name = source.holder_of("preprocessor_config.json", "processor_config.json")
        with explained(f"{source.key}.name", f"the feature extractor of {source.base}"):
            extractor = AutoFeatureExtractor.from_pretrained(
                name, revision=revision_of(name), trust_remote_code=source.trust_remote_code
            )
        extractor.dither = 0.0  # noise from torch's global generator, which is not seeded while batches are collated
        takes = config.num_mel_bins, config.max_source_positions * STRIDE
        if (gives := (extractor.feature_size, extractor.nb_max_frames)) != takes:
            raise InputError(
                f"{where} takes {takes} mel bins and frames, but its feature extractor makes {gives}. Save the right "
                "preprocessor_config.json beside it."
            )
        generation = _generation(source)
        return cls(tokenizer, extractor, Prompts(tokenizer, config, generation, where), generation)

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(tokens).strip()


def _generation(source: ModelSource) -> Any:
    """Read apart from the weights: it says whether the model is multilingual, and random weights need it too."""
    with explained(f"{source.key}.name", f"the generation settings of {source.base}"):
        name = source.holder_of(file := "generation_config.json")
        return GenerationConfig.from_pretrained(name, revision=revision_of(name)) if optional_file(name, file) else None
