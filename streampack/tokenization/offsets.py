"""Offsets and words, worked out from a fast engine's ids."""

import unicodedata
from abc import abstractmethod
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tokenizers

from .._util.arrays import Array, any_in, run_indices, starts_of
from .adapter import TokenizerAdapter
from .encoded import Encoded
from .engines import Engine, Tokenizers, by_either, description_of, steps_of
from .spelling import SPELLING
from .word_patterns import CLASSES, EDGE, GPT2, OTHER, WORD_STARTS

_CONTINUATIONS = "".join(SPELLING[byte] for byte in range(0x80, 0xC0))  # the bytes of a character after its first
_TRIMMED = SPELLING[ord(" ")] + " \t\n\r"

# What BERT's normalizer makes of a character. From _LETTERS on, the number also tells how many characters it becomes.
_ODD, _REMOVED, _SPACE, _ALONE, _LETTERS = range(1, 6)


class Detailed(Engine):
    """A fast engine with what `tokenizers` gives beside the ids. It raises ValueError if that cannot be worked out."""

    def __init__(self, fast: Engine, reference: Tokenizers) -> None:
        self._fast, self._reference, self.name = fast, reference, fast.name
        self.job_bytes = 256 << 10  # so that the arrays with an entry for each character stay in the CPU's cache

    def encode(self, texts: list[str]) -> Encoded:
        return self._fast.encode(texts)

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        encoded = self._fast.encode(texts)
        if not len(encoded.ids):
            return self._reference.encode_in_detail(texts)
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        characters = np.frombuffer(b"".join([text.encode("utf-32-le") for text in texts]), "<u4")
        is_odd = self._add_details(encoded, texts, characters, sizes)
        if not is_odd.any():
            return encoded
        return by_either(is_odd, self.encode_in_detail, self._reference.encode_in_detail, texts)

    @abstractmethod
    def _add_details(self, encoded: Encoded, texts: list[str], characters: Array, sizes: Array) -> Array:
        """Add the two columns, unless some texts do not allow it. Gives, for each text, whether it is such a one."""


class _CharacterTable:
    """A number above 0 for each character. The reference is asked about each new one, so Unicode's version agrees."""

    def __init__(self, find: Callable[[str], int]) -> None:
        self._find, self._table = find, np.zeros(0x110000, np.uint8)

    def of(self, characters: Array) -> Array:
        found = self._table.take(characters)
        if not found.all():
            new = np.flatnonzero(found == 0)
            for code in np.unique(characters[new]).tolist():
                self._table[code] = self._find(chr(code))
            found[new] = self._table[characters[new]]
        return found


def _with_gaps(values: Array, sizes: Array, last: int) -> Array:
    """The runs of these sizes, each after a 0, and with `last` more at the end. It is quicker than `np.insert`."""
    view, zero, width = values.data.cast("B"), bytes(values.itemsize), values.itemsize
    runs = [view[start * width : end * width] for start, end in pairwise(accumulate(sizes.tolist(), initial=0))]
    return np.frombuffer(bytearray(zero).join([b"", *runs, zero * (last - 1)]), values.dtype)


def _as_offsets(starts: Array, ends: Array) -> Array:
    offsets = np.empty((len(starts), 2), np.int32)
    offsets[:, 0], offsets[:, 1] = starts, ends
    return offsets


class ByteLevelDetails(Detailed):
    """For byte-level BPE. A token stands for known bytes, so its offset is a running sum.

    A text goes to the reference if its tokens do not add up to it, as when it is not in normal form.
    """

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
        self._classes = _CharacterTable(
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
        classes = _with_gaps(self._classes.of(characters), sizes, last=3)
        places = starts + owners + 1
        added = np.flatnonzero(self._is_added.take(ids))
        classes[run_indices(places[added], own_sizes[added])] = EDGE
        steps = self._word_starts(_with_gaps(characters, sizes, last=3), classes).take(places) & ~is_inside
        steps[added] = True

        origins = np.repeat(starts_of(sizes).astype(np.int32), lengths)
        starts, ends = starts - is_inside - origins, ends - origins
        if self._trims:
            leading = self._leading.take(ids)
            if self._keeps_first_space:
                leading *= (starts > 0) | (leading > 1)
            starts = np.minimum(starts + leading, ends)
            ends = np.maximum(ends - self._trailing.take(ids), starts)
        encoded.columns |= {"offsets": _as_offsets(starts, ends), "word_steps": steps.astype(np.int32)}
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


class WordPieceDetails(Detailed):
    """For WordPiece. A token without "##" begins a word, and the pieces of a word add up to its normalized characters.

    An unknown token stands for a whole word. A text with an added token goes to the reference.
    """

    def __init__(self, fast: Engine, reference: Tokenizers, tokenizer: TokenizerAdapter) -> None:
        super().__init__(fast, reference)
        backend = reference.backend
        steps = [(description_of(step) or {}).get("type") for step in (backend.normalizer, backend.pre_tokenizer)]
        if steps != ["BertNormalizer", "BertPreTokenizer"] or not (prefix := backend.model.continuing_subword_prefix):
            raise ValueError("its normalizer or pre-tokenizer is not BERT's")
        self._classes, self._unknown = _CharacterTable(self._class_of), backend.token_to_id(backend.model.unk_token)
        self._is_first = np.array([not token.startswith(prefix) for token in tokenizer.tokens])
        self._sizes = np.array([len(token.removeprefix(prefix)) for token in tokenizer.tokens], np.int32)
        self._is_added = np.zeros(len(tokenizer.tokens), bool)
        self._is_added[[id for id in tokenizer.added_tokens_by_id if id != self._unknown]] = True
        self._reorders = len(backend.normalizer.normalize_str("e\u0301")) == 1  # stripping accents sorts the marks

    def _class_of(self, character: str) -> int:
        backend = self._reference.backend
        if not (normal := backend.normalizer.normalize_str(character)):
            return _REMOVED
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(f"a{normal}a")]
        if words == ["a", "a"]:
            return _SPACE
        if len(words) == 3 and words == ["a", normal.strip(), "a"] and len(words[1]) == 1:
            return _ALONE
        is_movable = self._reorders and any(
            unicodedata.combining(own) or unicodedata.category(own) == "Cn" for own in normal
        )
        return _LETTERS + len(normal) - 1 if len(words) == 1 and not is_movable else _ODD

    def _add_details(self, encoded: Encoded, texts: list[str], characters: Array, sizes: Array) -> Array:
        ids, lengths, classes = encoded.ids.astype(np.intp), encoded.lengths, self._classes.of(characters)
        is_odd: Array = any_in(classes == _ODD, sizes) | any_in(self._is_added.take(ids), lengths)

        # Each normalized character but the spaces, as the place in the texts that it comes from.
        places = np.flatnonzero(classes != _REMOVED)
        kinds = classes.take(places)
        is_first = np.ones(len(places) + 1, bool)
        is_first[1:-1] = (kinds[1:] < _LETTERS) | (kinds[:-1] < _LETTERS)
        is_first[np.searchsorted(places, starts_of(sizes))] = True
        kept = np.flatnonzero(kinds != _SPACE)
        if kinds.max(initial=0) > _LETTERS:
            kept = np.repeat(kept, np.maximum(kinds.take(kept), _LETTERS) - _LETTERS + 1)
            is_first = is_first.take(kept) & (np.diff(kept, prepend=-1) > 0)
        else:
            is_first = is_first.take(kept)
        places, word_starts = places.take(kept), np.flatnonzero(is_first)

        steps = self._is_first.take(ids)
        firsts = np.flatnonzero(steps)
        words_so_far = np.searchsorted(places.take(word_starts), np.cumsum(sizes))
        is_odd |= np.diff(words_so_far - np.searchsorted(firsts, np.cumsum(lengths)), prepend=0) != 0
        if is_odd.any():
            return is_odd
        own_sizes, word_sizes = self._sizes.take(ids), np.diff(word_starts, append=len(places))
        unknown = np.flatnonzero(ids.take(firsts) == self._unknown)
        own_sizes[firsts[unknown]] = word_sizes[unknown]
        ends = np.cumsum(own_sizes)
        if ends[-1] != len(places) or not np.array_equal((ends - own_sizes).take(firsts), word_starts):
            return np.ones(len(texts), bool)
        origins = np.repeat(starts_of(sizes), lengths)
        offsets = _as_offsets(places.take(ends - own_sizes) - origins, places.take(ends - 1) + 1 - origins)
        encoded.columns |= {"offsets": offsets, "word_steps": steps.astype(np.int32)}
        return is_odd
