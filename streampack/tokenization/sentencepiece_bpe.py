"""SentencePiece BPE, as in Llama 2, Mistral and Gemma, rewritten as a byte-level BPE that gives the same ids.

Such a tokenizer merges characters over the whole text, with "▁" for a space. The fast engine merges bytes, a word at a
time, and remembers each word. Two changes bridge that. First merges build each character from its bytes. And the text
is cut into words wherever no token of the vocabulary could span the cut.
"""

import codecs
import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .engines import steps_of

SPACE = "\u2581"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in _PRINTABLE}  # GPT-2's character for each byte
SPELLING |= {byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_CLASSES = (string.ascii_letters, " ", string.punctuation, "\n", string.digits, "\t")  # and one for all the others
_REPLACES_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SPLITS_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


class Rewritten(NamedTuple):
    """A byte-level tokenizer, and what is left to do around it."""

    description: dict[str, Any]
    prefix: str  # when a space goes before the text: "never", "first", "always" or "even before a space"
    first_partial: int  # ids from here on stand for the first bytes of a character that has no token
    partials: list[list[int]]  # the byte tokens of each of those


def rewrite(description: dict[str, Any]) -> Rewritten:
    """Raises ValueError, with the reason, for a tokenizer that this cannot be done to."""
    model, (prefix, splits) = description["model"], _pipeline(description)
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix") or model.get("ignore_merges"):
        raise ValueError("its BPE has options beyond SentencePiece's")
    ids = {token: id for token, id in model["vocab"].items() if " " not in token}  # no text keeps a plain space
    bytes_ids = {int(token[3:5], 16): ids.pop(token) for token in list(filter(_BYTE_TOKEN.fullmatch, ids))}
    spelt = dict(zip(ids, _spell(ids), strict=True))
    vocabulary = {SPELLING[byte]: id for byte, id in bytes_ids.items()}
    vocabulary.update(zip(spelt.values(), ids.values(), strict=True))
    if SPACE not in ids or not vocabulary.keys() >= set(SPELLING.values()):
        raise ValueError("it has no token for some bytes")
    pairs = model["merges"]
    if len(ids) + len(bytes_ids) < len(model["vocab"]):
        pairs = [pair for pair in pairs if " " not in pair[0] + pair[1]]
    try:
        own_merges = [f"{spelt[first]} {spelt[second]}" for first, second in pairs]
    except KeyError:
        raise ValueError("it merges byte tokens") from None
    if not spelt.keys() >= set(map("".join, pairs)):
        raise ValueError("its merges make byte tokens")

    added = description["added_tokens"]
    first_partial = 1 + max([*model["vocab"].values(), *(token["id"] for token in added)])
    partials: list[list[int]] = []
    merges: dict[str, None] = {}
    for character in (spelt[token] for token in ids if len(token) == 1):
        for end in range(1, len(character)):
            merges[f"{character[:end]} {character[end]}"] = None
            if (start := character[: end + 1]) not in vocabulary:
                vocabulary[start] = first_partial + len(partials)
                partials.append([vocabulary[byte] for byte in start])
    # The engine wants a token for each id. No text spells these, since a byte-level spelling has no space.
    vocabulary |= {f"unused {id}": id for id in set(range(first_partial)).difference(vocabulary.values())}
    words = _word_pattern({first[-1] + second[0] for first, second in pairs}, splits)
    steps = [
        {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ]
    rewritten = {
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [*merges, *own_merges]},
    }
    return Rewritten(rewritten, prefix, first_partial, partials)


def _pipeline(description: dict[str, Any]) -> tuple[str, bool]:
    """When a space goes before the text, and whether the tokenizer itself begins a word at each space."""
    normalizers, step = steps_of(description["normalizer"]), description["pre_tokenizer"]
    if not normalizers and step and step["type"] == "Metaspace" and step["replacement"] == SPACE:
        return step["prepend_scheme"], step["split"]
    if step in (None, _SPLITS_AT_SPACES):  # Gemma has that step, which finds no space left to split at
        if normalizers == [_REPLACES_SPACES]:
            return "never", False
        if normalizers == [{"type": "Prepend", "prepend": SPACE}, _REPLACES_SPACES]:
            return "even before a space", False
    raise ValueError("its normalizer or pre-tokenizer is not that of Llama 2, Mistral or Gemma")


def _spell(tokens: Iterable[str]) -> list[str]:
    """All in one go, with a byte between them that UTF-8 never has."""
    joined = b"\xff".join(map(str.encode, tokens)).replace(SPACE.encode(), b" ")
    return codecs.charmap_decode(joined, "strict", SPELLING)[0].split(SPELLING[0xFF])


def _word_pattern(junctions: set[str], splits_at_spaces: bool) -> str:
    """Matches characters for as long as some merge joins their classes. `junctions` are the pairs that merges join.

    Each match costs time, and a cut may always be left out. So a word takes along what follows it and joins nothing,
    such as a line end, and a plain word has a short cut.
    """
    number = {character: at for at, members in enumerate(_CLASSES) for character in members} | {SPACE: 1}
    joins = np.zeros((len(_CLASSES) + 1,) * 2, bool)
    for pair in junctions:
        joins[number.get(pair[0], -1), number.get(pair[1], -1)] = True
    joins[:, 1] &= not splits_at_spaces
    members = ["".join(f"\\x{ord(character):02x}" for character in own) for own in _CLASSES]
    classes = [*(f"[{own}]" for own in members), f"[^{''.join(members)}]"]
    runs = [own + "++" * bool(joins[at, at]) for at, own in enumerate(classes)]
    loners = "".join(members[at] for at in range(3, len(members)) if not joins[at].any())
    np.fill_diagonal(joins, False)
    next_runs = ["|".join(runs[at] for at in np.flatnonzero(following)) or "(?!)" for following in joins]
    plain = "|".join(f"{classes[at]}++(?!{next_runs[at]})" for at in (0, 2))
    onward = [f"(?<={own})(?:{next_runs[at]})" for at, own in enumerate(classes) if joins[at].any()]
    any_word = f"(?:{'|'.join(runs)})(?:{'|'.join(onward) or '(?!)'})*+"
    return f"(?: {'?' if splits_at_spaces else '*'}+(?:{plain})|{any_word})" + f"[{loners}]*+" * bool(loners)
