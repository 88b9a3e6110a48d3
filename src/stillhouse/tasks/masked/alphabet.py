"""From a string to a model's token ids, and which of those ids can be hidden and predicted."""

import re
from typing import Any

import numpy as np

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError
from stillhouse.models.rna.tokenizer import GAPS, SPELLINGS

MASK = re.compile(r"<mask>|\[mask\]", re.IGNORECASE)
NOT_RNA = re.compile(f"[^{re.escape(GAPS)}{''.join(SPELLINGS.values())}]", re.IGNORECASE | re.ASCII)
PLAIN = str.maketrans({letter: base for base, letters in SPELLINGS.items() for letter in letters} | dict.fromkeys(GAPS))


def plain_rna(text: str) -> str:
    """In the letters ACGUN, without gaps."""
    if odd := NOT_RNA.search(text):
        raise UnusableRow(f"{odd[0]!r} at position {odd.start() + 1} is not a base, an IUPAC code or a gap")
    return text.upper().translate(PLAIN)


class Alphabet:
    """Every model with one token per base reads RNA by our rules. Any other uses its own tokenizer."""

    def __init__(self, tokenizer: Any, key: str) -> None:
        if tokenizer.mask_token_id is None or tokenizer.pad_token_id is None:
            raise InputError(f"{key}.name: the tokenizer needs a mask token and a pad token. Add them.")
        self.tokenizer, self.mask, self.pad = tokenizer, tokenizer.mask_token_id, tokenizer.pad_token_id
        self.separator = tokenizer.eos_token_id if tokenizer.sep_token_id is None else tokenizer.sep_token_id
        around = tokenizer(tokenizer.mask_token)["input_ids"]
        self.opening, self.closing = around[: around.index(self.mask)], around[around.index(self.mask) + 1 :]
        self.overhead = len(around) - 1

        special = set(tokenizer.all_special_ids)
        plain = {token: number for token, number in tokenizer.get_vocab().items() if number not in special}
        words = [token for token in plain if len(token) > 1 and token[0] not in "<["]
        proteins = plain.keys() & set("EFLPQ")  # the amino acids' letters that are no IUPAC code for bases
        self.rna = plain.keys() >= set("ACG") and bool(plain.keys() & set("UT")) and not words and not proteins
        self.bases: dict[str, int] = {}
        if self.rna:
            unknown = self.mask if tokenizer.unk_token_id is None else tokenizer.unk_token_id
            spelt = {"U": plain.get("T", unknown), "N": unknown} | plain
            self.bases = {base: spelt[base] for base in SPELLINGS}
        # The tokens that can be targets and random replacements. N is neither: it says that the answer is unknown.
        self.targets = np.array([self.bases[base] for base in "ACGU"] if self.rna else sorted(plain.values()))

    def ids(self, text: str) -> np.ndarray:
        if not self.rna:
            return np.array(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
        table = np.zeros(128, np.int32)
        table[list(map(ord, self.bases))] = list(self.bases.values())
        return table[np.frombuffer(plain_rna(text).encode(), np.uint8)]

    def ids_with_masks(self, text: str) -> np.ndarray:
        """Reads `<mask>` and `[MASK]` alike as this model's mask token."""
        if not self.rna:
            return self.ids(MASK.sub(lambda _: self.tokenizer.mask_token, text))
        plain_rna(MASK.sub("N", text))  # so that a bad letter's position counts from the start
        return np.concatenate([[*self.ids(part), self.mask] for part in MASK.split(text)])[:-1].astype(np.int32)

    def text(self, ids: np.ndarray) -> str:
        letters = {number: base for base, number in self.bases.items()}
        return "".join(letters[number] for number in ids.tolist()) if self.rna else self.tokenizer.decode(ids.tolist())

    def wrapped(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([self.opening, ids, self.closing]).astype(np.int32)
