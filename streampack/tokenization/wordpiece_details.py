"""Offsets and words for WordPiece, as BERT has it."""

import unicodedata

import numpy as np

from .._util.arrays import Array, any_in, starts_of
from .adapter import TokenizerAdapter
from .details import CharacterTable, Detailed, as_offsets
from .encoded import Encoded
from .engines import Engine, Tokenizers, description_of

# What normalizing makes of a character. From _LETTERS on, the number also tells how many characters it becomes.
_ODD, _REMOVED, _SPACE, _ALONE, _LETTERS = range(1, 6)


class WordPieceDetails(Detailed):
    """A token without "##" begins a word, and the pieces of a word add up to its normalized characters.

    An unknown token stands for a whole word. A text with an added token goes to the reference.
    """

    def __init__(self, fast: Engine, reference: Tokenizers, tokenizer: TokenizerAdapter) -> None:
        super().__init__(fast, reference)
        backend = reference.backend
        steps = [(description_of(step) or {}).get("type") for step in (backend.normalizer, backend.pre_tokenizer)]
        if steps != ["BertNormalizer", "BertPreTokenizer"] or not (prefix := backend.model.continuing_subword_prefix):
            raise ValueError("its normalizer or pre-tokenizer is not BERT's")
        self._classes, self._unknown = CharacterTable(self._class_of), backend.token_to_id(backend.model.unk_token)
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
        offsets = as_offsets(places.take(ends - own_sizes) - origins, places.take(ends - 1) + 1 - origins)
        encoded.columns |= {"offsets": offsets, "word_steps": steps.astype(np.int32)}
        return is_odd
