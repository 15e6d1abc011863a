"""Offsets and words for byte-level BPE. A token stands for known bytes, so its offset is a running sum."""

import unicodedata
from typing import Any

import numpy as np
import tokenizers

from .._util.arrays import Array, any_in, run_indices, starts_of
from .adapter import TokenizerAdapter
from .details import CharacterTable, Detailed, as_offsets, with_gaps
from .encoded import Encoded
from .engines import Engine, Tokenizers, description_of, steps_of
from .sentencepiece_bpe import SPELLING
from .word_patterns import CLASSES, EDGE, GPT2, OTHER, WORD_STARTS

_CONTINUATIONS = "".join(SPELLING[byte] for byte in range(0x80, 0xC0))  # the bytes of a character after its first
_TRIMMED = SPELLING[ord(" ")] + " \t\n\r"


class ByteLevelDetails(Detailed):
    """A text goes to the reference if its tokens do not add up to it, as when it is not in normal form."""

    def __init__(self, fast: Engine, reference: Tokenizers, tokenizer: TokenizerAdapter) -> None:
        super().__init__(fast, reference)
        backend = reference.backend
        if (normalizer := description_of(backend.normalizer)) not in (None, {"type": "NFC"}):
            raise ValueError("its normalizer may change the length of a text")
        if (pattern := _pattern_of(description_of(backend.pre_tokenizer))) not in WORD_STARTS:
            raise ValueError("it does not find words as GPT-2, Llama 3 or Qwen do")
        self._normalizes, self._word_starts = bool(normalizer), WORD_STARTS[pattern]
        finders = {
            kind: tokenizers.pre_tokenizers.Split(tokenizers.Regex(members), "removed").pre_tokenize_str
            for kind, members in CLASSES.items()
        }
        self._classes = CharacterTable(
            lambda own: next((kind for kind, find in finders.items() if not find(own)), OTHER)
        )

        tokens, added = tokenizer.tokens, tokenizer.added_tokens_by_id
        without = dict.fromkeys(map(ord, _CONTINUATIONS))
        self._sizes = np.array([len(token.translate(without)) for token in tokens], np.int32)  # in characters begun
        self._is_inside = np.array([token[:1] in _CONTINUATIONS for token in tokens])  # whether it starts inside one
        self._is_added = np.zeros(len(tokens), bool)
        self._sizes[list(added)], self._is_inside[list(added)] = list(map(len, added.values())), False
        self._is_added[list(added)] = True
        # The model makes these ids by itself too, from other text: "\xe9" is also its name for one byte.
        self._is_ambiguous = np.zeros(len(tokens), bool)
        for id, token in added.items():
            is_own = backend.model.token_to_id(token) is not None and set(token) <= set(SPELLING.values())
            self._is_ambiguous[id] = is_own and not (token.isascii() and id in tokenizer.special_ids)
        trims = [own for own in steps_of(description_of(backend.post_processor)) if own.get("trim_offsets")]
        self._trims, self._keeps_first_space = bool(trims), any(own["add_prefix_space"] for own in trims)
        if trims:
            self._leading = np.array([len(token) - len(token.lstrip(_TRIMMED)) for token in tokens], np.int32)
            self._trailing = np.array([len(token) - len(token.rstrip(_TRIMMED)) for token in tokens], np.int32)

    def _add_details(self, encoded: Encoded, texts: list[str], characters: Array, sizes: Array) -> Array:
        ids, lengths = encoded.ids.astype(np.intp), encoded.lengths
        own_sizes = self._sizes.take(ids)
        ends = np.cumsum(own_sizes, dtype=np.int32)
        is_odd: Array = np.diff(np.append(0, ends)[np.cumsum(lengths)], prepend=0) != sizes
        if self._is_ambiguous.any():
            is_odd |= any_in(self._is_ambiguous.take(ids), lengths)
        if self._normalizes:
            is_odd |= [not unicodedata.is_normalized("NFC", text) for text in texts]
        if is_odd.any():
            return is_odd
        is_inside, owners = self._is_inside.take(ids), np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
        starts = ends - own_sizes

        # Each text gets an EDGE before it, which moves its characters by its number and one.
        classes = with_gaps(self._classes.of(characters), sizes, last=3)
        places = starts + owners + 1
        added = np.flatnonzero(self._is_added.take(ids))
        classes[run_indices(places[added], own_sizes[added])] = EDGE
        steps = self._word_starts(with_gaps(characters, sizes, last=3), classes).take(places) & ~is_inside
        steps[added] = True

        origins = np.repeat(starts_of(sizes).astype(np.int32), lengths)
        starts, ends = starts - is_inside - origins, ends - origins
        if self._trims:
            leading = self._leading.take(ids)
            if self._keeps_first_space:
                leading *= (starts > 0) | (leading > 1)
            starts = np.minimum(starts + leading, ends)
            ends = np.maximum(ends - self._trailing.take(ids), starts)
        encoded.columns |= {"offsets": as_offsets(starts, ends), "word_steps": steps.astype(np.int32)}
        return is_odd


def _pattern_of(step: Any) -> str:
    """The pattern by which this pre-tokenizer finds words; "" if it does more than that."""
    match steps_of(step):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return GPT2
        case [
            {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern
    return ""
