"""The tokenizer's own engines. Each call works on the calling thread: streampack does the threading."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
import tokenizers

from .._util.arrays import Array, gather, starts_of
from .encoded import Encoded

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")

Encode = Callable[[list[str]], Encoded]
T = TypeVar("T")


def load_once(load: Callable[..., T], *arguments: Hashable) -> T:
    """A model takes seconds to load, so the datasets of a process share the last few. None is safe across a fork."""
    return cast(T, _loaded(os.getpid(), load, *arguments))


@lru_cache(maxsize=6)
def _loaded(process: int, load: Callable[..., Any], *arguments: Hashable) -> Any:
    return load(*arguments)


class Blueprint:
    """A tokenizer without its truncation and padding, safe from later changes to it, and exact when pickled.

    The library's own copies go through its JSON parser, which misreads the last digit of many Unigram scores. Ties
    then break differently: T5 splits a run of dashes another way.
    """

    def __init__(self, backend: Any) -> None:
        self._model = backend.model  # shared: it is large, and neither we nor transformers ever change one
        steps = tokenizers.Tokenizer(tokenizers.models.BPE())
        for name in _STEPS:
            if (step := getattr(backend, name)) is not None:
                setattr(steps, name, step)
        self._steps = steps.to_str()
        self.added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self.spelt: frozenset[int] = frozenset()  # the control tokens that the model also has as pieces
        if getattr(self._model, "dropout", None) or getattr(self._model, "alpha", None):
            raise ValueError(
                "This tokenizer samples its tokens (BPE dropout), so no resume could be exact. Turn that off."
            )

    def __getstate__(self) -> dict[str, Any]:
        is_unigram = isinstance(self._model, tokenizers.models.Unigram)
        model = json.loads(self._model.__getstate__()) if is_unigram else self._model
        return {**vars(self), "_model": model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._model, dict):
            self._model = _model_of(self._model)

    def build(self, splits: bool) -> Any:
        """With `splits`, the names of the control tokens are ordinary characters."""
        backend = tokenizers.Tokenizer.from_str(self._steps)
        backend.model = self._model
        backend.add_tokens(list(self.added.values()))
        if moved := [token.content for id, token in self.added.items() if backend.token_to_id(token.content) != id]:
            raise ValueError(
                f"The id of the added token {moved[0]!r} does not fit the tokenizer's model, and would change if the "
                "tokenizer were saved and loaded. Do that first."
            )
        backend.encode_special_tokens = splits
        if splits and self.spelt:  # only now, since the added tokens take their ids from the model
            names = tuple((self._model.id_to_token(id), f"control {id}") for id in sorted(self.spelt))
            backend.model = load_once(_renamed, self._model.__getstate__(), names)
        return backend

    def set_control_tokens(self, ids: Collection[int]) -> None:
        """From now on, these added tokens are the special ones."""
        self.added = {id: changed(token, special=id in ids) for id, token in self.added.items()}
        self.spelt = frozenset(id for id in ids if _can_spell(self._model, id))


def changed(token: Any, **fields: Any) -> Any:
    """A copy of an `AddedToken`."""
    return tokenizers.AddedToken(**(token.__getstate__() | fields))


def _can_spell(model: Any, id: int) -> bool:
    """Whether the model itself makes this token of its characters, as T5's does with "</s>".

    A token of one character does not count, since there would be no other way to write that character.
    """
    name = model.id_to_token(id) or ""
    if len(name) < 2 or not isinstance(model, tokenizers.models.BPE):
        return len(name) > 1
    try:
        return [token.id for token in model.tokenize(name)] == [id]
    except Exception:  # it has no token for some character, and no unknown token
        return False


def _renamed(model: bytes, new_names: Iterable[tuple[str, str]]) -> Any:
    """A saved model with other names for some tokens. No text spells a name with a space, since no word holds one."""
    description, names = json.loads(model), dict(new_names)
    if description["type"] == "Unigram":
        description["vocab"] = [(names.get(token, token), score) for token, score in description["vocab"]]
        return _model_of(description)
    description["vocab"] = {names.get(token, token): id for token, id in description["vocab"].items()}
    description["unk_token"] = names.get(description["unk_token"], description["unk_token"])
    if "merges" in description:
        skipped = len(description["continuing_subword_prefix"] or "")
        merges = description["merges"]
        description["merges"] = [
            pair for pair in merges if names.keys().isdisjoint([*pair, pair[0] + pair[1][skipped:]])
        ]
    return _model_of(description)


def _model_of(description: dict[str, Any]) -> Any:
    if description["type"] == "Unigram":
        scores = list(map(tuple, description["vocab"]))
        return tokenizers.models.Unigram(scores, description["unk_id"], description["byte_fallback"])
    return tokenizers.Tokenizer.from_str(json.dumps({"model": description})).model


class Engine(ABC):
    """A library that can run a tokenizer."""

    name: str
    job_bytes = 1 << 20  # text for one task: enough to be worth a hand-over, little enough to stop soon
    is_local = True  # whether the tokens of a word never depend on text far before it

    @abstractmethod
    def encode(self, texts: list[str]) -> Encoded:
        """The ids of each text, without special tokens."""

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        """The same with offsets and words."""
        raise NotImplementedError


def _flat(lists: list[Any], total: int) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int32, total)


def from_lists(ids: list[Any]) -> Encoded:
    lengths = np.fromiter(map(len, ids), np.int64, len(ids))
    return Encoded({"ids": _flat(ids, int(lengths.sum()))}, lengths)


class Tokenizers(Engine):
    """Hugging Face's own engine: the reference for the others.

    It gets batches of one. A batch releases the GIL, and one of one stays out of the library's thread pool,
    which ignores our share of the CPUs and hangs after a fork. `splits` is as in `Blueprint.build`.
    """

    name = "tokenizers"
    job_bytes = 64 << 10

    def __init__(self, blueprint: Blueprint, splits: bool = False) -> None:
        self.blueprint, self.splits, self.backend = blueprint, splits, blueprint.build(splits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizers, (self.blueprint, self.splits)

    def tokens_looked_for(self) -> list[dict[str, Any]]:
        """The added tokens that it finds in a text, as they are in `tokenizer.json`."""
        added = self.blueprint.added.items()
        return [{"id": id, **token.__getstate__()} for id, token in added if not (self.splits and token.special)]

    def encode(self, texts: list[str]) -> Encoded:
        encode = self.backend.encode_batch_fast
        return from_lists([encode([text], add_special_tokens=False)[0].ids for text in texts])

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        encodings = [self.backend.encode_batch([text], add_special_tokens=False)[0] for text in texts]
        encoded = from_lists([encoding.ids for encoding in encodings])
        total = len(encoded.ids)
        offsets = _flat([chain.from_iterable(encoding.offsets) for encoding in encodings], 2 * total)
        words = _flat([encoding.word_ids for encoding in encodings], total)
        steps = np.diff(words, prepend=np.int32(0))
        firsts = starts_of(encoded.lengths)[encoded.lengths > 0]
        steps[firsts] = words[firsts] + 1
        encoded.columns |= {"offsets": offsets.reshape(-1, 2), "word_steps": steps}
        return encoded


class PythonTokenizer(Engine):
    """A transformers tokenizer that has no `tokenizers` backend."""

    name = "transformers"
    job_bytes = 16 << 10

    def __init__(self, tokenizer: Any, as_text: re.Pattern[str] | None = None) -> None:
        self.backend, self._as_text = tokenizer, as_text

    def encode(self, texts: list[str]) -> Encoded:
        return from_lists(list(map(self._encode, texts)))

    def _encode(self, text: str) -> Any:
        options = {"add_special_tokens": False, "truncation": False, "padding": False, "verbose": False}
        if self._as_text and self._as_text.search(text):  # only then, since it splits the other added tokens too
            options["split_special_tokens"] = True
        return self.backend(str(text), **options)["input_ids"]


def is_byte_level(backend: Any) -> bool:
    """Whether it is a BPE whose tokens have a character for each byte."""
    is_bpe = type(backend.model).__name__ == "BPE"
    return bool(is_bpe and backend.pre_tokenizer and b"ByteLevel" in backend.pre_tokenizer.__getstate__())


def description_of(step: Any) -> Any:
    """A normalizer, pre-tokenizer or post-processor as it is in `tokenizer.json`."""
    return None if step is None else msgspec.json.decode(step.__getstate__())


def steps_of(description: Any) -> list[Any]:
    """Those of a sequence, or else the one, or none."""
    keys = ("normalizers", "pretokenizers", "processors")
    return next((description[key] for key in keys if key in description), [description]) if description else []


def by_either(is_doubtful: Iterable[bool], fast: Encode, reference: Encode, texts: list[str]) -> Encoded:
    """The few texts for which a fast way is not known to be right go to the reference."""
    doubtful = np.flatnonzero(np.fromiter(is_doubtful, bool, len(texts)))
    if not len(doubtful):
        return fast(texts)
    others = np.delete(np.arange(len(texts)), doubtful)
    both = Encoded.concatenate(
        [encode([texts[row] for row in rows.tolist()]) for encode, rows in ((fast, others), (reference, doubtful))]
    )
    order = np.argsort(np.append(others, doubtful))
    starts, lengths = starts_of(both.lengths)[order], both.lengths[order]
    return Encoded({name: gather(column, starts, lengths) for name, column in both.columns.items()}, lengths)
