"""Pairs the tokens of two tokenizations of one text."""

from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix

# What may come before the text for one model only: white space, and the rest of a character that a block has cut.
LEAD = b" \t\r\n" + bytes(range(0x80, 0xC0))


def spans(ours: Sequence[bytes], theirs: Sequence[bytes]) -> list[tuple[int, int]]:
    """The pairs of tokens that begin at the same byte, for as long as the texts agree. An end token has no bytes."""
    texts = [b"".join(tokens) for tokens in (ours, theirs)]
    leads = [len(text) - len(text.lstrip(LEAD)) for text in texts]
    common = len(commonprefix([texts[0][: leads[0]][::-1], texts[1][: leads[1]][::-1]]))  # noqa: RUF071
    leads = [lead - common for lead in leads]
    agreed = len(commonprefix([texts[0][leads[0] :], texts[1][leads[1] :]]))  # noqa: RUF071
    starts = []
    for tokens, lead, text in zip((ours, theirs), leads, texts, strict=True):
        offsets = zip(accumulate(map(len, tokens), initial=-lead), tokens, strict=False)
        ending = len(text) - lead
        starts.append({at: n for n, (at, token) in enumerate(offsets) if token or (at, n + 1) == (ending, len(tokens))})
    whole = all(len(text) - lead == agreed for text, lead in zip(texts, leads, strict=True))
    return [(n, starts[1][at]) for at, n in starts[0].items() if 0 <= at < agreed + whole and at in starts[1]]
