"""Where the usual patterns of byte-level BPE begin a word, for all the characters of a text at once.

Each function takes the characters and their classes, and mirrors its regular expression. EDGE stands for what the
expression never sees: the end of a text, and an added token. The arrays have one before the text and three after it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._util.arrays import Array

EDGE, LETTER, NUMBER, OTHER, SPACE, NEWLINE, BLANK = range(7)  # the last three are all the whitespace
CLASSES = {NEWLINE: r"[\r\n]", SPACE: " ", BLANK: r"\s", LETTER: r"\p{L}", NUMBER: r"\p{N}"}  # the first that fits

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _as_gpt2(characters: Array, classes: Array) -> Array:
    starts = np.ones(len(classes), bool)
    before, own, after = classes[:-2], classes[1:-1], classes[2:]
    is_white, goes_on = own >= SPACE, (after >= SPACE) | (after == EDGE)
    starts[1:-1] = is_white & ((before < SPACE) | ~goes_on) | ~is_white & (before != own) & (before != SPACE)
    return _with_contractions(starts, characters, classes, any_case=False)


def _as_llama3(characters: Array, classes: Array, digits: int) -> Array:
    starts = np.ones(len(classes), bool)
    before, own = classes[:-1], classes[1:]
    is_letter = own == LETTER
    starts[1:] = (before != own) & ~((before == SPACE) & (own == OTHER))
    starts[1:] &= ~(is_letter & ((before == SPACE) | (before == BLANK)))
    starts[1:] &= ~(is_letter & (before == OTHER) & starts[:-1])  # a lone mark goes with the letters after it

    numbers = np.flatnonzero(classes == NUMBER)
    starts[numbers] = (numbers - np.maximum.accumulate(numbers * starts[numbers])) % digits == 0

    is_white = classes >= SPACE
    starts[1:] &= ~(is_white[1:] & is_white[:-1])
    # A run of whitespace has up to three parts: the line ends that a mark takes, all up to its last line end, the rest.
    ends = np.flatnonzero(is_white[:-1] & ~is_white[1:] & (classes[:-1] != NEWLINE) & (own != EDGE) & ~starts[:-1])
    starts[ends] = True  # of the rest, the last character is left for the next word
    is_newline = classes == NEWLINE
    edges = np.flatnonzero(is_newline[1:] != is_newline[:-1]) + 1
    firsts, afters = edges[::2], edges[1::2]
    is_taken = classes[firsts - 1] == OTHER
    starts[firsts[is_taken]] = False
    runs = np.searchsorted(np.flatnonzero(is_white[1:] & ~is_white[:-1]), firsts)
    starts[afters[is_taken | (np.diff(runs, append=-1) != 0)]] = True
    return _with_contractions(starts, characters, classes, any_case=True)


def _with_contractions(starts: Array, characters: Array, classes: Array, any_case: bool) -> Array:
    """An apostrophe that begins a word takes an ending such as "s" or "ll", and the next word begins after that."""
    at = np.flatnonzero(characters == ord("'"))
    at = at[starts[at] & (classes[at] == OTHER)]
    first, second = (np.where(classes[at + step] == LETTER, characters[at + step], 0) for step in (1, 2))
    if any_case:
        first, second = np.where(first == 0x17F, ord("s"), first | 32), second | 32  # the long s counts as an s
    is_long = np.isin(first.astype(np.int64) << 32 | second, [ord(a) << 32 | ord(b) for a, b in ("re", "ve", "ll")])
    is_found = is_long | np.isin(first, list(b"stmd"))
    starts[at[is_found] + 1] = False
    starts[(at + 2 + is_long)[is_found]] = True
    return starts


WORD_STARTS: dict[str, Callable[[Array, Array], Array]] = {
    GPT2: _as_gpt2,
    LLAMA3: partial(_as_llama3, digits=3),
    LLAMA3.replace("{1,3}", ""): partial(_as_llama3, digits=1),  # Qwen's
}
