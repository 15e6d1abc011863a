"""Engines that give the ids of the reference in less time, and the test that one must pass before it is used.

Each of the three is the fastest for its family in benchmarks/engines.py. gigatoken loads sooner, but its cache of words
grows without bound. `tokenizers` 1.0 is slower on every family, and transformers does not admit it yet.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import msgspec
import numpy as np

from .._util.arrays import any_in, run_indices, run_sums, starts_of
from ..errors import logger, warn_once
from .adapter import FINGERPRINT, TokenizerAdapter
from .encoded import Encoded
from .engines import (
    Encode,
    Engine,
    Tokenizers,
    by_either,
    description_of,
    hidden_name,
    is_byte_level,
    load_once,
    parts_of,
    steps_of,
)
from .libraries import Library, SentencePiece, Tiktoken, merges_of
from .offsets import ByteLevelDetails, WordPieceDetails
from .sentencepiece_bpe import SPACE, rewrite
from .word_patterns import GPT2, LLAMA3

_SAME_IN_SPLINTR = ("Precompiled", "Replace", "WhitespaceSplit", "Metaspace")
_UNUSED = "\U0010ffff"  # Unicode promises never to assign it
_SCORE_SCALE = 2.0**56
_UNKNOWN_PENALTY = 10  # `tokenizers` scores an unknown character so far below the worst token
_PASSAGE = re.compile(r".{256,}?[a-z](?= [a-z])|.+", re.DOTALL)  # ends before a plain space between two letters
# fastokens is several times as fast with a pattern that it knows. These are tiktoken's ways to write two of them.
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|"
    r"\s+(?!\S)|\s"
)

# A fast engine is used only if it gets all of these right.
PROBES = (
    *FINGERPRINT,
    "",
    " ",
    "a",
    " a",
    "\n",
    "a \n b\r\nc\rd\x0be\x0cf\x1cg\x85h\u00a0i\u2028j\u2029k\u3000l\u200bm\ufeffn\u00ado",
    "x" + " " * 70 + "y" + "\n" * 40 + "\t" * 20 + " \n \n  z   ",
    "I'LL we'Re 'tis o'clock''s \u2019s 'ſ 'd'd",
    "0 12 345 6789 00000000001 3.14e-10 \u0661\u0662\u0663 \u00b2\u00bd \u2167",
    "\x00\x01\x7f\x9f\ufffd\uffff\ue000\U0010ffff",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7 \u2764\ufe0f \U0001fae8 \U00020bb7\U0002ebf0",
    "\u0130stanbul \u0131 \u03a3\u039f\u03a6\u039f\u03a3 \u01c5 \u1e9e \u212b a\u0323\u0307\u0301 \u1112\u1161\u11ab",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u05e9\u05c1\u05b8\u05dc",
    "\u30ac\uff76\uff9e",
    "a" * 99 + " " + "b" * 100 + " " + "c" * 101 + " " + "ab" * 150,
    "=" * 130 + "-->!!!???...///\\\\ ##ing #x ## $5^`~ https://example.org/a_b?c=d&e=%20",
    # Unigram scores several splits of these alike, so the last digit of a score decides.
    " ".join(mark * count for mark in "-.=*0_" for count in (*range(2, 24), 33, 47, 70, 79)),
    # SentencePiece BPE merges across spaces, and spells a character that has no token in bytes.
    "\u2581a\u2581 \u2581\u2581 b",
    "  a   (b)    c > </d>\r\n;\r\n\t\te <0x0A> \u4e00\u4e02\u4e04\u9fa0 \U0001f600\U0001f63f\U0001f9ff",
    *(f"a{' ' * count}b{' ' * count}\n" for count in range(2, 50)),  # Mistral's runs of spaces all have one score
    # What follows a mark, a line end or an apostrophe decides where a word begins.
    "a.\n\n b,c;;d !\n \n  e\t(f) \u00a0g 'll''S'sx 'Ve.'d 1'M \r\n 12345 \u00e9\u00e9 \ud55c\uad6d ",
)


class FastEngine(Engine):
    """It is made from the reference, and raises ValueError if it cannot run that tokenizer."""

    details: type[ByteLevelDetails | WordPieceDetails] | None = None  # what adds offsets and words to its ids

    def __init__(self, reference: Any) -> None:
        self._reference = reference


class Fastokens(FastEngine):
    """For byte-level BPE, such as GPT-2's."""

    name = "fastokens"
    details: type[ByteLevelDetails] | None = ByteLevelDetails
    job_bytes = 2 << 20  # the reading between two jobs pushes its words out of the CPU's cache

    def __init__(self, reference: Tokenizers) -> None:
        super().__init__(reference)
        self._tokenizer = self._load()

    def _load(self) -> Any:
        return load_once(_byte_level_in_fastokens, self._reference.backend.to_str().encode())

    def encode(self, texts: list[str]) -> Encoded:
        return _by_fastokens(self._tokenizer, texts, self._reference.splits)


class _RewrittenBPE:
    """A SentencePiece BPE in fastokens, for texts that have their first space already."""

    def __init__(self, description: dict[str, Any]) -> None:
        rewritten, self.prefix, self._first_partial, partials = rewrite(description)
        self._tokenizer = _in_fastokens(rewritten)
        self._partial_sizes = np.array(list(map(len, partials)), np.int64)
        self._partial_ids = np.array([id for ids in partials for id in ids], np.int32)

    def encode(self, texts: list[str], splits: bool) -> Encoded:
        encoded = _by_fastokens(self._tokenizer, texts, splits)
        ids = encoded.ids
        if not len(places := np.flatnonzero(ids >= self._first_partial)):
            return encoded
        partials = ids[places] - self._first_partial
        sizes = self._partial_sizes[partials]
        ids = np.insert(ids, np.repeat(places, sizes - 1), 0)
        places_now = run_indices(places + starts_of(sizes - 1), sizes)
        ids[places_now] = self._partial_ids[run_indices(starts_of(self._partial_sizes)[partials], sizes)]
        owners = np.searchsorted(np.cumsum(encoded.lengths), places, side="right")
        return Encoded({"ids": ids}, encoded.lengths + np.bincount(owners, sizes - 1, len(texts)).astype(np.int64))


class FastokensForSentencePiece(Fastokens):
    """For SentencePiece BPE, such as Mistral's."""

    details = None
    job_bytes = FastEngine.job_bytes

    def _load(self) -> Any:
        tokenizer = load_once(_sentencepiece_in_fastokens, self._reference.backend.to_str().encode())
        self._prefix = tokenizer.prefix
        plain, doubtful = [], [SPACE]
        for token in self._reference.tokens_looked_for():
            words = re.split(f"[ {SPACE}]", token["content"])
            is_changed = token["normalized"] and self._reference.backend.normalizer and len(words) > 1
            if self._prefix != "never" and token["content"].startswith(" "):  # it would take in the space that we add
                doubtful.append(max(words, key=len) if is_changed else token["content"][1:])
            elif self._prefix in ("never", "first") and not (is_changed or token["lstrip"] or token["single_word"]):
                plain.append(token["content"])
            else:  # where the spaces go around it is the reference's business
                doubtful.append(max(words, key=len) if is_changed else token["content"])
        self._needs_no_prefix = () if self._prefix == "even before a space" else (" ", *plain)
        self._is_doubtful = _finder_of(doubtful)
        return tokenizer

    def encode(self, texts: list[str]) -> Encoded:
        return by_either(map(self._is_doubtful, texts), self._encode, self._reference.encode, texts)

    def _encode(self, texts: list[str]) -> Encoded:
        if self._prefix != "never":
            texts = [text if not text or text.startswith(self._needs_no_prefix) else " " + text for text in texts]
        encoded: Encoded = self._tokenizer.encode(texts, self._reference.splits)
        return encoded


class FastokensForTiktoken(FastEngine):
    """For a `tiktoken.Encoding`."""

    name, job_bytes = Fastokens.name, Fastokens.job_bytes

    def __init__(self, reference: Tiktoken) -> None:
        super().__init__(reference)
        self._tokenizer = reference.load_once(self._load)

    def _load(self) -> Any:
        reference = self._reference
        ids = {token: id for id, token in enumerate(reference.tokens) if token and id not in reference.added}
        merges = merges_of(list(ids), ids)
        ids |= {f"unused {id}": id for id in set(range(len(reference.tokens))).difference(ids.values())}
        pattern = {_R50K: GPT2, _CL100K: LLAMA3}.get(reference.pattern, reference.pattern)
        step: Any = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": pattern == GPT2,
        }
        if pattern != GPT2:
            split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            step = {"type": "Sequence", "pretokenizers": [split, step]}
        model = {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True}
        return _in_fastokens({"added_tokens": [], "pre_tokenizer": step, "model": model})

    def encode(self, texts: list[str]) -> Encoded:
        encoded: Encoded = self._reference.around_names(self._encode_text, texts)
        return encoded

    def _encode_text(self, texts: list[str]) -> Encoded:
        fast = partial(_by_fastokens, self._tokenizer)
        return by_either(map(self._is_doubtful, texts), fast, self._reference.encode_text, texts)

    def _is_doubtful(self, text: str) -> bool:
        """To fastokens U+180E can be a space. And only cl100k keeps a last line of spaces with the line end before."""
        if self._reference.pattern == _CL100K and text[-1:].isspace() and text[-1] not in "\r\n":
            return "\u180e" in text or not {"\r", "\n"}.isdisjoint(text[len(text.rstrip()) :])
        return "\u180e" in text


class FastokensForPieces(FastEngine):
    """For a `SentencePieceProcessor` with a BPE model."""

    name = Fastokens.name

    def __init__(self, reference: SentencePiece) -> None:
        super().__init__(reference)

        def load() -> tuple[_RewrittenBPE, str | None]:
            description, prefix = reference.as_bpe()
            return _RewrittenBPE(description), prefix

        self._tokenizer, self._prefix = reference.load_once(load)

    def encode(self, texts: list[str]) -> Encoded:
        encoded: Encoded = self._reference.around_names(self._encode_text, texts)
        return encoded

    def _encode_text(self, texts: list[str]) -> Encoded:
        processor = self._reference.backend
        if self._prefix is None:
            texts = [processor.normalize(str(text)) for text in texts]
        prefix = self._prefix or ""
        encoded = self._tokenizer.encode([text and prefix + text.replace(SPACE, " ") for text in texts], False)
        if not (is_unknown := encoded.ids >= len(processor)).any():
            return encoded
        # Without byte fallback, each run of unknown characters is one token.
        is_kept = ~(is_unknown & np.roll(is_unknown, 1))
        is_kept[starts_of(encoded.lengths)[encoded.lengths > 0]] = True
        ids = np.where(is_unknown, np.int32(processor.unk_id()), encoded.ids)
        return Encoded({"ids": ids[is_kept]}, run_sums(is_kept, encoded.lengths))


class Nanotoken(FastEngine):
    """For WordPiece, such as BERT's."""

    name = "nanotoken"
    details = WordPieceDetails

    def __init__(self, reference: Tokenizers) -> None:
        from nanotoken.nanotoken_rs import WordPieceTokenizer, set_cache_entries

        super().__init__(reference)
        if "NANOTOKEN_CACHE_ENTRIES" not in os.environ:
            set_cache_entries(1 << 18)  # four times as many, its default, take 100 MB more and are no faster
        description = parts_of(reference.backend.to_str())
        description |= {"added_tokens": reference.tokens_looked_for(), "post_processor": None}
        self._tokenizer = load_once(WordPieceTokenizer.from_json, msgspec.json.encode(description))

    def encode(self, texts: list[str]) -> Encoded:
        ids, edges = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Encoded({"ids": ids.view(np.int32)}, np.diff(edges))


class Splintr(FastEngine):
    """For Unigram, such as T5's.

    Its JSON parser rounds the scores, and ties then break differently, so it gets them as whole numbers. It has its own
    ways with added tokens, so it gets no passage that holds one. It holds the GIL for the length of a text.
    """

    name = "splintr"

    def __init__(self, reference: Tokenizers) -> None:
        super().__init__(reference)
        backend, added = reference.backend, reference.tokens_looked_for()
        if backend.normalizer and (found := [token["content"] for token in added if token["normalized"]]):
            raise ValueError(f"the added token {found[0]!r} is looked for after the text is normalized")
        steps = [step for own in (backend.normalizer, backend.pre_tokenizer) for step in steps_of(description_of(own))]
        if odd := [step["type"] for step in steps if step["type"] not in _SAME_IN_SPLINTR]:
            raise ValueError(f"its step {odd[0]} may follow another version of Unicode there")
        loaded = load_once(_unigram_in_splintr, backend.to_str().encode(), tuple(reference.unwanted))
        self._tokenizer, unknown, self._spelt_unknown = loaded
        self._is_doubtful = _finder_of([unknown, *(token["content"] for token in added)])
        self._can_cut = _takes_words_alone(backend)

    def encode(self, texts: list[str]) -> Encoded:
        slow = self._encode_by_passage if self._can_cut else self._reference.encode
        return by_either(map(self._is_doubtful, texts), self._encode, slow, texts)

    def _encode_by_passage(self, texts: list[str]) -> Encoded:
        """So that one `<s>` in a long text does not leave all of it to the slow reference."""
        by_text = [list(_PASSAGE.finditer(text)) for text in texts]
        passages = [match[0] for own in by_text for match in own]
        starts = [match.start() for own in by_text for match in own]
        encoded = by_either(map(self._is_doubtful, passages), self._encode, self._reference.encode, passages)
        return encoded.joined(np.array(list(map(len, by_text))), np.array(starts))

    def _encode(self, texts: list[str]) -> Encoded:
        parts = list(map(self._tokenizer.encode_flat, texts))  # its call for a batch hangs after a fork
        lengths = np.fromiter(map(len, parts), np.int64, len(parts)) // 4
        ids = np.frombuffer(b"".join(parts), "<i4")
        if (is_doubtful := any_in(ids == self._spelt_unknown, lengths)).any():
            return by_either(is_doubtful, self._encode, self._reference.encode, texts)
        return Encoded({"ids": ids}, lengths)


class _Piece(msgspec.Struct, array_like=True, gc=False):
    """Of a Unigram model. As many lists would set off the garbage collector, which then takes most of the time."""

    name: str
    score: float


def _unigram_in_splintr(saved: bytes, unwanted: tuple[int, ...]) -> tuple[Any, str, int]:
    """The engine, the name of the unknown token, and the id that it gives where a text spells that name."""
    import splintr

    description = parts_of(saved)
    model = parts_of(description["model"])
    if (unknown := msgspec.json.decode(model["unk_id"])) is None:
        raise ValueError("it has no unknown token")
    pieces = msgspec.json.decode(model["vocab"], type=list[_Piece])
    if _UNUSED.encode() in bytes(model["vocab"]):
        raise ValueError(f"a token holds the character {_UNUSED!a}")
    for id in set(unwanted) - {unknown}:  # splintr knows the unknown token only by its name
        pieces[id].name = hidden_name(id)
    # Normalizing can spell the unknown token's name, which the reference scores otherwise. A new token shows where.
    pieces.append(_Piece(_UNUSED, 0))
    marking = {"type": "Replace", "pattern": {"String": pieces[unknown].name}, "content": _UNUSED}
    normalizers = [*steps_of(msgspec.json.decode(description["normalizer"])), marking]
    scores = np.array([piece.score for piece in pieces])
    scores[[unknown, -1]] = scores[:-1].min() - _UNKNOWN_PENALTY
    if (abs(scores) >= 128).any() or (scores * _SCORE_SCALE % 1).any():
        raise ValueError("its scores do not fit whole numbers")
    for piece, score in zip(pieces, (scores * _SCORE_SCALE).astype(np.int64).tolist(), strict=True):
        piece.score = score
    description |= {"added_tokens": [], "post_processor": None, "model": model | {"vocab": pieces}}
    description["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    return splintr.from_json_bytes(msgspec.json.encode(description)), pieces[unknown].name, len(pieces) - 1


def _byte_level_in_fastokens(saved: bytes) -> Any:
    description = parts_of(saved)
    description |= {"model": parts_of(description["model"]), "post_processor": None}  # it cannot load RoBERTa's
    return _in_fastokens(description)


def _as_strings(merges: bytes) -> bytes:
    """`[["a","b"]]` as `["a b"]`, with which fastokens loads a quarter sooner. Parsing them would cost half of that."""
    if b" " in merges:
        return merges
    unescaped = np.frombuffer(merges.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    opens, closes, reopens, ends = np.flatnonzero(unescaped == ord('"')).reshape(-1, 4).T
    characters = np.frombuffer(bytearray(merges), np.uint8)
    characters[closes] = ord(" ")
    return np.delete(characters, np.concatenate([opens - 1, closes + 1, reopens, ends + 1])).tobytes()


def _sentencepiece_in_fastokens(saved: bytes) -> _RewrittenBPE:
    return _RewrittenBPE(msgspec.json.decode(saved))


def _in_fastokens(description: dict[str, Any]) -> Any:
    import fastokens

    description["model"]["merges"] = msgspec.Raw(_as_strings(msgspec.json.encode(description["model"]["merges"])))
    with _default_variable("FASTOKENS_BPE_THREADS", "1"):  # read once, at its first use in the process
        tokenizer = fastokens.Tokenizer.from_json_str(msgspec.json.encode(description).decode())
        tokenizer.encode_batch_flat(["a few words " * 512] * 64, False)
    return tokenizer


def _by_fastokens(tokenizer: Any, texts: list[str], splits: bool = False) -> Encoded:
    ids, edges = tokenizer.encode_batch_flat(texts, False, splits)
    return Encoded({"ids": np.frombuffer(ids, "<i4")}, np.diff(np.frombuffer(edges, "<i8")))


def _kind_for(reference: Engine) -> type[FastEngine] | None:
    if isinstance(reference, Library) and reference.is_bpe:
        return FastokensForTiktoken if isinstance(reference, Tiktoken) else FastokensForPieces
    if not isinstance(reference, Tokenizers):
        return None
    if is_byte_level(backend := reference.backend):
        return Fastokens
    kinds = {"BPE": FastokensForSentencePiece, "WordPiece": Nanotoken, "Unigram": Splintr}
    return kinds.get(type(backend.model).__name__)


def _takes_words_alone(backend: Any) -> bool:
    """Whether the tokens on one side of a space never depend on what is on the other side."""
    normalizers, splitters = (steps_of(description_of(step)) for step in (backend.normalizer, backend.pre_tokenizer))
    return (
        all(step["type"] == "Precompiled" for step in normalizers)
        and (not normalizers or backend.normalizer.normalize_str(" ") == " ")
        and splitters[:1] == [{"type": "WhitespaceSplit"}]
        and all(step.get("prepend_scheme") != "first" for step in splitters)
        and not any(" " in token.content for token in backend.get_added_tokens_decoder().values())
    )


def _finder_of(parts: Iterable[str]) -> Callable[[str], bool]:
    """Whether a text holds any of them. A search is quick only if all that it looks for begins alike."""
    by_start: dict[str, list[str]] = {}
    for part in parts:
        by_start.setdefault(part[:1], []).append(re.escape(part))
    searches = [(start, re.compile("|".join(own)).search) for start, own in by_start.items()]
    return lambda text: any(start in text and search(text) for start, search in searches)


@contextmanager
def _default_variable(name: str, value: str) -> Iterator[None]:
    """For native code alone. A change of `os.environ` would break another thread that is going through it."""
    os.putenv(name, os.environ.get(name, value))
    try:
        yield
    finally:
        if name not in os.environ:
            os.unsetenv(name)


def fast_engine(tokenizer: TokenizerAdapter, in_detail: bool, parses: bool = True) -> Engine | None:
    """The engine for this tokenizer; or None, with the reason in the log, if only the tokenizer itself will do."""
    reference = tokenizer.reference if parses else tokenizer.text_reference
    kind = _kind_for(reference)
    if kind is None or (in_detail and not kind.details):
        what = "gives the offsets and words of" if in_detail else "runs"
        logger.info("streampack: using %s, as no faster engine %s this kind of tokenizer", reference.name, what)
        return None
    texts = [text for token in tokenizer.added_tokens for text in _probes_for(token)]
    if isinstance(reference, Tokenizers):  # splintr is given neither those tokens nor their pieces
        texts = list(filterfalse(reference.may_spell_unwanted, texts))
    texts = [*PROBES, *texts]
    try:
        engine: Engine = kind(reference)
        if (text := _first_difference(engine.encode, reference.encode, texts)) is not None:
            reason = f"gives other ids for {text!r:.80}"
        elif not (in_detail and kind.details):
            return engine
        else:
            assert isinstance(reference, Tokenizers)
            engine = kind.details(engine, reference, tokenizer)
            if (text := _first_difference(engine.encode_in_detail, reference.encode_in_detail, texts)) is None:
                return engine
            reason = f"gives other offsets or words for {text!r:.80}"
    except ImportError:
        reason = "is not installed (streampack brings it only on the platforms for which it has a wheel)"
    except Exception as error:
        reason = f"cannot run this tokenizer{' with offsets or words' * in_detail} ({error})"
    warn_once(f"using the slower engine `{reference.name}`, because {kind.name} {reason}")
    return None


def _first_difference(fast: Encode, reference: Encode, texts: list[str]) -> str | None:
    def differs(texts: list[str]) -> bool:
        found, expected = fast(texts), reference(texts)
        return not np.array_equal(found.lengths, expected.lengths) or not all(
            np.array_equal(found.columns[name], column) for name, column in expected.columns.items()
        )

    return next((text for text in texts if differs([text])), "several texts at once") if differs(texts) else None


def _probes_for(token: str) -> tuple[str, str]:
    """An added token among the neighbours that its flags care about, and after the space that a text may be given."""
    among = f"{token} a {token}  b{token}c\n{token}{token} {token.lower()} {token.upper()} {token[:-1]} {token}"
    return among, f"{token[1:]} a"
