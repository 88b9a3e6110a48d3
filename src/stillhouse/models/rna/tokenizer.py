"""The RNA alphabet, and a tokenizer with one token per base that plain transformers can load."""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from stillhouse.models.rna.config import TOKENS

# What each token may be spelt as, in either case. X is what repeat maskers write for an unknown base.
SPELLINGS = {"A": "A", "C": "C", "G": "G", "U": "UT", "N": "NRYSWKMBDHVX"}
GAPS = "-.~ \t\r\n"


def rna_tokenizer(max_length: int) -> Any:
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(TOKENS)}, unk_token="<unk>"))
    spellings = [normalizers.Replace(Regex(f"[{text}{text.lower()}]"), base) for base, text in SPELLINGS.items()]
    core.normalizer = normalizers.Sequence([normalizers.Replace(Regex(f"[{GAPS}]"), ""), *spellings])
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    core.post_processor = processors.TemplateProcessing(
        single="<cls> $A <eos>",
        pair="<cls> $A <eos> $B <eos>",
        special_tokens=[(token, TOKENS.index(token)) for token in ("<cls>", "<eos>")],
    )
    core.decoder = decoders.Fuse()
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "cls", "eos", "unk", "mask")} | {"sep_token": "<eos>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=max_length, model_input_names=["input_ids", "attention_mask"], **roles
    )
