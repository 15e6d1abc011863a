"""tiktoken and SentencePiece, each as the reference for its own tokenizers. Neither has to be installed."""

import copy
import importlib
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from tokenizers import AddedToken

from .._util.arrays import Array, starts_of
from .._util.threads import cached
from .encoded import Encoded
from .engines import Encode, Engine, T, from_lists
from .spelling import SPACE, SPELLING

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # the kinds of SentencePiece's pieces
_UNIGRAM, _BPE = 1, 2  # and of its models


class Library(Engine):
    """It takes all characters for text. `finding` gives a copy that knows control tokens too."""

    job_bytes = 256 << 10
    how_to_add: str  # tokens to such a tokenizer, with a place for their names
    is_bpe = True
    backend: Any
    tokens: list[str]  # by id, spelt as transformers would; empty where an id is unused
    added: dict[int, AddedToken]  # those that are not made by the model
    roles: dict[str, int]  # the ids that the library itself calls "bos", "eos" or "pad"
    frame: tuple[list[int], list[int]]  # what it puts before and after a text

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}  # of the names at which a text is parted
        self._names = re.compile("(?!)")
        self.renamed: dict[int, str | None] = {}  # tokens that the model itself would find, and their new names
        self.loaded: dict[Any, Any] = {}  # see `load_once`; all the copies share it

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "loaded": {}}

    def load_once(self, load: Callable[[], T]) -> T:
        """As for `Tokenizers`."""
        if (key := tuple(self.renamed.items())) not in self.loaded:
            self.loaded[key] = load()
        loaded: T = self.loaded[key]
        return loaded

    def finding(self, names: Mapping[int, str | None]) -> "Library":
        """A copy that finds each of these tokens by this name, or with None not at all."""
        other = copy.copy(self)
        other.loaded = self.loaded
        other._find(names)  # noqa: SLF001
        return other

    def _find(self, names: Mapping[int, str | None]) -> None:
        self._ids = {name: id for id, name in names.items() if name}
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or '(?!)'})")

    @abstractmethod
    def encode_text(self, texts: list[str]) -> Encoded:
        """By the library, which looks for no control token."""

    @abstractmethod
    def _details(self, text: str) -> tuple[Sequence[int], Array, Array]:
        """The ids, the byte at which each starts and ends, and whether each starts a word."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """With the names of the control tokens."""

    def encode(self, texts: list[str]) -> Encoded:
        return self.around_names(self.encode_text, texts)

    def encode_in_detail(self, texts: list[str]) -> Encoded:
        return self.around_names(self._encode_text_in_detail, texts)

    def around_names(self, encode: Encode, texts: list[str]) -> Encoded:
        """What stands between two control tokens is a text of its own, as it is for the users of both libraries."""
        if not self._ids or not any(map(self._names.search, texts)):
            return encode(texts)
        by_text = [self._names.split(text) for text in texts]  # a part, a name, a part and so on
        counts = np.array(list(map(len, by_text)))
        is_name = np.array([at % 2 == 1 for own in by_text for at in range(len(own))])
        names = [name for own in by_text for name in own[1::2]]
        parts = encode([part for own in by_text for part in own[::2]])
        lengths = np.ones(len(is_name), np.int64)
        lengths[~is_name] = parts.lengths
        places = (starts_of(lengths) - np.cumsum(is_name) + 1)[is_name]
        own: dict[str, Any] = {"ids": [self._ids[name] for name in names]}
        own |= {"offsets": [(0, len(name)) for name in names], "word_steps": 1}
        columns = {name: np.insert(column, places, own[name], axis=0) for name, column in parts.columns.items()}
        starts = [start for own in by_text for start in accumulate(map(len, own[:-1]), initial=0)]
        return Encoded(columns, lengths).joined(counts, np.array(starts))

    def _encode_text_in_detail(self, texts: list[str]) -> Encoded:
        lists, offsets, steps = [], [np.zeros((0, 2), np.int32)], [np.zeros(0, np.int32)]
        for text in filter(None, texts):
            ids, spans, starts_word = self._details(text)
            # A token stands for each character that it has a byte of. One that has none goes with the next.
            begun = np.cumsum(np.frombuffer(text.encode() + b" ", np.uint8) & 0xC0 != 0x80)
            starts, ends = begun[spans[:, 0]] - 1, begun[np.maximum(spans[:, 1] - 1, spans[:, 0])]
            starts_word[:1] = True
            lists.append(ids)
            offsets.append(np.minimum(np.column_stack([starts, ends]), len(text)).astype(np.int32))
            steps.append(starts_word.astype(np.int32))
        filled = iter(lists)
        encoded = from_lists([next(filled) if text else () for text in texts])
        encoded.columns |= {"offsets": np.concatenate(offsets), "word_steps": np.concatenate(steps)}
        return encoded


class Tiktoken(Library):
    """A `tiktoken.Encoding`."""

    name, takes_long_words = "tiktoken", False
    how_to_add = "Make the Encoding again with {} among its special_tokens"

    def __init__(self, encoding: Any) -> None:
        super().__init__()
        # Another object, since tiktoken pickles those that it knows by name, and a worker would download them again.
        self.backend = object.__new__(type(encoding))
        vars(self.backend).update(vars(encoding))
        self.pattern, ranks, special = (
            vars(encoding)[key] for key in ("_pat_str", "_mergeable_ranks", "_special_tokens")
        )
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise ValueError(f"This Encoding has no token for the byte {missing[0]}. Give it one for each of the 256.")
        self.added = {id: AddedToken(name, special=True) for name, id in reversed(special.items())}
        self.tokens = [""] * encoding.n_vocab
        for token, id in ranks.items():
            self.tokens[id] = token.decode("latin-1").translate(SPELLING)
        for id, token in self.added.items():
            if self.tokens[id]:
                raise ValueError(
                    f"In this Encoding, {token.content} has the id {id} of another token. Give it a new one."
                )
            self.tokens[id] = token.content
        self.roles = {"eos": special["<|endoftext|>"]} if "<|endoftext|>" in special else {}
        self.frame = [], []

    def encode_text(self, texts: list[str]) -> Encoded:
        return from_lists(list(map(self.backend.encode_ordinary, texts)))

    @cached
    def _sizes(self) -> Array:
        return np.fromiter(map(len, self.tokens), np.int64)

    def _details(self, text: str) -> tuple[Sequence[int], Array, Array]:
        import regex  # which tiktoken depends on

        ids = self.backend.encode_ordinary(text)
        sizes = self._sizes[ids]
        if sizes.sum() != len(text.encode()):
            raise ValueError(f"The Encoding's pat_str passes over some of {text!r:.60}, so its tokens have no offsets.")
        starts = starts_of(sizes)
        words = list(accumulate(len(word[0].encode()) for word in regex.finditer(self.pattern, text)))
        return ids, np.column_stack([starts, starts + sizes]), np.isin(starts, words)

    def decode(self, ids: list[int]) -> str:
        return str(self.backend.decode(ids))


class SentencePiece(Library):
    """A `SentencePieceProcessor`. Its user-defined symbols are added tokens, which the library finds by itself."""

    name = "sentencepiece"
    how_to_add = "Train the model with {} among its control_symbols, or load it in transformers and add that there"

    def __init__(self, processor: Any) -> None:
        super().__init__()
        options = vars(processor)
        if options["_enable_sampling"] or options["_reverse"]:
            raise ValueError(
                "This SentencePieceProcessor samples or reverses its tokens, so no resume or cut could be exact. "
                "Make it without enable_sampling= and reverse=."
            )
        self._serialized = processor.serialized_model_proto()
        if not self._serialized:
            raise ValueError("This SentencePieceProcessor has no model. Make it with model_file=.")
        model = self._model()
        self._kinds = [piece.type for piece in model.pieces]
        self.tokens = [piece.piece for piece in model.pieces]
        self.added = {
            id: AddedToken(self.tokens[id], special=kind != _USER_DEFINED)
            for id, kind in enumerate(self._kinds)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        }
        self.roles = {role: id for role in ("bos", "eos", "pad") if (id := getattr(processor, f"{role}_id")()) >= 0}
        before, after = ([self.roles[n]] if options[f"_add_{n}"] and n in self.roles else [] for n in ("bos", "eos"))
        self.frame = before, after
        # Unigram adds up a text's scores with seven digits, so all that comes before a tie decides it.
        self.is_local = model.trainer_spec.model_type != _UNIGRAM
        self.is_bpe = model.trainer_spec.model_type == _BPE
        self.backend = self._processor(self._serialized)
        sample = " Two  words. "
        if processor.encode(sample, out_type=int, add_bos=False, add_eos=False) != self.backend.encode(sample):
            raise ValueError(
                "This SentencePieceProcessor was changed after loading, as set_encode_extra_options does, so a copy "
                "gives other ids. Pass a new one, with add_bos=True if you want that."
            )

    def _model(self) -> Any:
        model = _messages("sentencepiece_model_pb2").ModelProto.FromString(self._serialized)
        for id, name in self.renamed.items():
            model.pieces[id].piece, model.pieces[id].type = (
                (name, _USER_DEFINED) if name else (self.tokens[id], _CONTROL)
            )
        return model

    @staticmethod
    def _processor(serialized: bytes) -> Any:
        return importlib.import_module("sentencepiece").SentencePieceProcessor(model_proto=serialized)

    def _find(self, names: Mapping[int, str | None]) -> None:
        super()._find({id: name for id, name in names.items() if self._kinds[id] != _USER_DEFINED})
        renamed = {  # a single character stays, since there would be no other way to write it
            id: name
            for id, name in names.items()
            if self._kinds[id] == _USER_DEFINED and name != self.tokens[id] and len(self.tokens[id]) > 1
        }
        if renamed != self.renamed:
            self.renamed = renamed
            self.backend = self._processor(self._model().SerializeToString())

    def encode_text(self, texts: list[str]) -> Encoded:
        return from_lists([self.backend.encode(str(text)) for text in texts])  # a batch would start threads

    def _details(self, text: str) -> tuple[Sequence[int], Array, Array]:
        found = self.backend.encode(str(text), out_type="serialized_proto")
        pieces = _messages("sentencepiece_pb2").SentencePieceText.FromString(found).pieces
        ids = [piece.id for piece in pieces]
        spans = np.array([(piece.begin, piece.end) for piece in pieces], np.int64).reshape(-1, 2)
        return ids, spans, np.array([self.tokens[id].startswith(SPACE) for id in ids], bool)

    def decode(self, ids: list[int]) -> str:
        runs = groupby(ids, lambda id: self._kinds[id] in (_UNKNOWN, _CONTROL))
        return "".join(
            "".join(self.tokens[id] for id in run) if is_named else self.backend.decode(list(run))
            for is_named, run in runs
        )

    def as_bpe(self) -> tuple[dict[str, Any], str | None]:
        """As in a `tokenizer.json`; and what goes before each text, or None if the library must normalize it.

        Raises ValueError, with the reason, if no such BPE gives its ids.
        """
        model = self._model()
        rules, pieces = model.normalizer_spec, list(enumerate(model.pieces))
        if not rules.escape_whitespaces or _UNUSED in self._kinds:
            raise ValueError("it has unused pieces, or plain spaces")
        scores = {piece.piece: piece.score for _, piece in pieces if piece.type == _NORMAL}
        if not scores.keys() >= set("".join(scores)):
            raise ValueError("some of its pieces hold a character that is no piece")
        # Of two merges with one score, the library takes the left one. In a run of spaces, that is the longer one.
        order = sorted((token for token in scores if len(token) > 1), key=lambda token: (-scores[token], -len(token)))
        if any(len(tied := list(own)) > 1 and len(set("".join(tied))) > 1 for _, own in groupby(order, scores.get)):
            raise ValueError("some of its pieces have the same score")
        vocabulary = {piece.piece: id for id, piece in pieces if piece.type in (_NORMAL, _BYTE)}
        vocabulary["the unknown token"] = self.backend.unk_id()  # no text spells a name with a space
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        symbols = [(id, piece.piece) for id, piece in pieces if piece.type == _USER_DEFINED and " " not in piece.piece]
        description = {
            "added_tokens": [{"id": id, "content": name.replace(SPACE, " "), **flags} for id, name in symbols],
            "normalizer": None,
            "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "never", "split": False},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges_of(order, scores), "fuse_unk": True}
            | {"unk_token": "the unknown token", "byte_fallback": _BYTE in self._kinds},
        }
        changes = rules.precompiled_charsmap or rules.remove_extra_whitespaces
        return (
            description,
            None if changes or model.trainer_spec.treat_whitespace_as_suffix else " " * rules.add_dummy_prefix,
        )


def merges_of(tokens: Sequence[str], known: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Both libraries merge any two neighbours that spell a token, and the best token first."""
    return [
        (token[:at], token[at:])
        for token in tokens
        for at in range(1, len(token))
        if token[:at] in known and token[at:] in known
    ]


def _messages(module: str) -> Any:
    try:
        return importlib.import_module(f"sentencepiece.{module}")
    except ImportError as error:
        raise ImportError("A SentencePiece model needs two packages: pip install sentencepiece protobuf") from error


def library_of(tokenizer: Any) -> Library | None:
    """Whoever holds such a tokenizer has imported its library."""
    for kind, name in ((Tiktoken, "Encoding"), (SentencePiece, "SentencePieceProcessor")):
        if isinstance(tokenizer, getattr(sys.modules.get(kind.name), name, ())):
            return kind(tokenizer)
    return None


def load_sentencepiece(path: str) -> Any:
    with open(path, "rb") as file:
        serialized = file.read()
    if re.match(rb"[\w+/=]+ \d+\r?\n", serialized):
        raise ValueError(
            f"{path} lists tiktoken's ranks, as Llama 3's file does, without the pattern and the special tokens. "
            "Pass the tiktoken.Encoding that your code makes of it, or the model's name on the Hub."
        )
    _messages("sentencepiece_model_pb2")
    processor = sys.modules["sentencepiece"].SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(serialized)
    except (RuntimeError, OSError, ValueError) as error:
        raise ValueError(f"{path} is no SentencePiece model, and its name does not end in .json.") from error
    return processor
