"""The tokenizer's own engines. Each call works on the calling thread: streampack does the threading."""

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
from .._util.threads import cached
from .encoded import Encoded

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")

Encode = Callable[[list[str]], Encoded]
T = TypeVar("T")


def load_once(load: Callable[..., T], *arguments: Hashable) -> T:
    """A model takes a while to load, so the datasets of a process share the last few."""
    return cast(T, _loaded(load, *arguments))


@lru_cache(maxsize=6)
def _loaded(load: Callable[..., Any], *arguments: Hashable) -> Any:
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
        self.is_unigram = isinstance(self._model, tokenizers.models.Unigram)
        self._parts_punctuation = isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.BertPreTokenizer)
        self.added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self.spelt: dict[int, str] = {}  # the control tokens that the model also has as pieces
        if getattr(self._model, "dropout", None) or getattr(self._model, "alpha", None):
            raise ValueError(
                "This tokenizer samples its tokens (BPE dropout), so no resume could be exact. Turn that off."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": self._model.__getstate__() if self.is_unigram else self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_unigram:
            self._model = _renamed(self._model, ())

    def build(self, splits: bool, renames: bool) -> Any:
        """With `splits` it looks for no control token, and with `renames` its model makes none either."""
        backend = tokenizers.Tokenizer.from_str(self._steps)
        backend.model = self._model
        backend.add_tokens(list(self.added.values()))
        if moved := [token.content for id, token in self.added.items() if backend.token_to_id(token.content) != id]:
            raise ValueError(
                f"The id of the added token {moved[0]!r} does not fit the tokenizer's model, and would change if the "
                "tokenizer were saved and loaded. Do that first."
            )
        backend.encode_special_tokens = splits
        if renames and self.spelt:  # only now, since the added tokens take their ids from the model
            names = tuple((name, hidden_name(id)) for id, name in self.spelt.items())
            backend.model = load_once(_renamed, self._model.__getstate__(), names)
        return backend

    def set_control_tokens(self, ids: Collection[int]) -> None:
        """From now on, these added tokens are the special ones."""
        self.added = {id: changed(token, special=id in ids) for id, token in self.added.items()}
        names = {id: self._model.id_to_token(id) for id in sorted(ids) if _can_spell(self._model, id)}
        self.spelt = {id: name for id, name in names.items() if not (self._parts_punctuation and "[" in name)}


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


def hidden_name(id: int) -> str:
    """For a piece that the model is never to make. No text spells a name with a space, since no word holds one."""
    return f"control {id}"


def parts_of(saved: bytes | str | msgspec.Raw) -> dict[str, Any]:
    """A JSON object whose values are not parsed yet. Parsing a whole vocabulary takes tenths of a second."""
    return msgspec.json.decode(saved, type=dict[str, msgspec.Raw])


def _renamed(model: bytes, new_names: Iterable[tuple[str, str]]) -> Any:
    """A saved model with other names for some tokens."""
    description, names = parts_of(model), dict(new_names)
    if msgspec.json.decode(description["type"]) == "Unigram":
        pieces = msgspec.json.decode(description["vocab"], type=list[tuple[str, float]])
        pieces = [(names[piece[0]], piece[1]) if piece[0] in names else piece for piece in pieces]
        options = (msgspec.json.decode(description[name]) for name in ("unk_id", "byte_fallback"))
        return tokenizers.models.Unigram(pieces, *options)
    description = msgspec.json.decode(model)
    description["vocab"] = {names.get(token, token): id for token, id in description["vocab"].items()}
    description["unk_token"] = names.get(description["unk_token"], description["unk_token"])
    if "merges" in description:
        skipped = len(description["continuing_subword_prefix"] or "")
        merges = description["merges"]
        description["merges"] = [
            pair for pair in merges if names.keys().isdisjoint([*pair, pair[0] + pair[1][skipped:]])
        ]
    return tokenizers.Tokenizer.from_buffer(msgspec.json.encode({"model": description})).model


class Engine(ABC):
    """A library that can run a tokenizer."""

    name: str
    job_bytes = 1 << 20  # text for one task: enough to be worth a hand-over, little enough to stop soon
    is_local = True  # whether the tokens of a word never depend on text far before it
    takes_long_words = True  # False if a word twice as long may take it four times as long
    is_lean = False  # whether it takes `Utf8`, and little memory for a long text that does not go to its `fallback`
    fallback: Encode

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
    which ignores our share of the CPUs and hangs after a fork.

    With `splits`, the names of the control tokens are ordinary characters. That can take a second model, without those
    pieces. A Unigram model is large, and pieces that it did not choose make no difference to it, so there the second
    one is built only for the first text that needs it.
    """

    name = "tokenizers"
    job_bytes = 64 << 10

    def __init__(self, blueprint: Blueprint, splits: bool = False) -> None:
        self.blueprint, self.splits = blueprint, splits
        self.backend = blueprint.build(splits, renames=splits and not blueprint.is_unigram)
        self.unwanted = blueprint.spelt if splits and blueprint.is_unigram else {}  # pieces that `backend` still has
        if blueprint.is_unigram:  # it adds up the scores of a whole word, and their rounding then decides ties
            step = self.backend.pre_tokenizer
            self.is_local = bool(step) and len(step.pre_tokenize_str("a b")) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizers, (self.blueprint, self.splits)

    @cached
    def strict_backend(self) -> Any:
        """`backend` without the unwanted pieces."""
        return self.blueprint.build(self.splits, renames=True) if self.unwanted else self.backend

    @cached
    def _unwanted_names(self) -> re.Pattern[str]:
        """Of each, a part that no pre-tokenizer has written."""
        parts = (max(re.findall("[!-~]*", name), key=len) for name in self.unwanted.values())
        return re.compile("|".join(map(re.escape, parts)))

    def may_spell_unwanted(self, text: str) -> bool:
        normalize = self.backend.normalizer.normalize_str if self.backend.normalizer else str
        return bool(self.unwanted and self._unwanted_names.search(normalize(text)))

    def _encoding(self, way: str, text: str) -> Any:
        (encoding,) = getattr(self.backend, way)([text], add_special_tokens=False)
        # The ids alone do not tell, since that of "<unk>" also stands for any unknown character.
        if self.unwanted and not self.unwanted.keys().isdisjoint(encoding.ids) and self.may_spell_unwanted(text):
            (encoding,) = getattr(self.strict_backend, way)([text], add_special_tokens=False)
        return encoding

    def encode(self, texts: list[str]) -> Encoded:
        return from_lists([self._encoding("encode_batch_fast", text).ids for text in texts])

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        encodings = [self._encoding("encode_batch", text) for text in texts]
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
    job_bytes, takes_long_words = 16 << 10, False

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


def step_from(name: str, description: Any) -> Any:
    """The inverse of `description_of`, for a "normalizer" or a "pre_tokenizer"."""
    whole = {name: description, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return getattr(tokenizers.Tokenizer.from_buffer(msgspec.json.encode(whole)), name)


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
    ways = (fast, others), (reference, doubtful)
    sure, rest = (encode([texts[row] for row in rows.tolist()]) for encode, rows in ways)
    return interleaved(sure, rest, doubtful)


def interleaved(most: Encoded, others: Encoded, places: Array) -> Encoded:
    """The texts of both, with the `others` at these places."""
    both = Encoded.concatenate([most, others])
    order = np.argsort(np.append(np.delete(np.arange(len(both.lengths)), places), places))
    starts, lengths = starts_of(both.lengths)[order], both.lengths[order]
    return Encoded({name: gather(column, starts, lengths) for name, column in both.columns.items()}, lengths)
