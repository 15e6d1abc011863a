"""The built-in engine for each kind of tokenizer, and the test that it must pass before it is used."""

from collections.abc import Sequence
from functools import cache
from itertools import filterfalse
from typing import Any

import msgspec
import numpy as np

from ..errors import logger, warn_once
from .adapter import FINGERPRINT, TokenizerAdapter
from .encoded import Encoded
from .engines import Encode, Engine, Tokenizers, interleaved, is_byte_level, load_once
from .libraries import Library, SentencePiece, Tiktoken, merges_of
from .native.splitters import Matches
from .native.tokenizer import Description, NativeTokenizer
from .offsets import ByteLevelDetails, WordPieceDetails
from .spelling import SPACE

_TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}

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

    name = "built-in"
    job_bytes = 4 << 20  # the reading between two jobs pushes its words out of the CPU's cache
    _tokenizer: NativeTokenizer

    def _encode(self, texts: list[str], reference: Encode, written: Sequence[str] | None = None) -> Encoded:
        """The engine gets the texts as `written`. The few that it gives up on go to the reference."""
        ids, lengths = self._tokenizer.encode(texts if written is None else written)
        if not len(left := np.flatnonzero(lengths < 0)):
            return Encoded({"ids": ids}, lengths)
        others = reference([texts[row] for row in left.tolist()])
        return interleaved(Encoded({"ids": ids}, lengths[lengths >= 0]), others, left)


class ForTokenizers(FastEngine):
    """For a tokenizer of transformers or `tokenizers`."""

    def __init__(self, reference: Tokenizers) -> None:
        saved, size = reference.backend.to_str(), reference.backend.get_vocab_size(with_added_tokens=False)
        self._tokenizer = load_once(_load, saved, reference.splits, tuple(reference.unwanted))
        if self._tokenizer.size != size:  # the description then has only one of them
            raise ValueError("two of its tokens have the same id")
        self.fallback, self.is_lean = reference.encode, not self._tokenizer.needs_help

    def encode(self, texts: list[str]) -> Encoded:
        return self._encode(texts, self.fallback)


def _load(saved: str, splits: bool, unwanted: tuple[int, ...]) -> NativeTokenizer:
    return NativeTokenizer(msgspec.json.decode(saved, type=Description), splits, unwanted)


def _parsed(description: dict[str, Any]) -> Description:
    return msgspec.json.decode(msgspec.json.encode(description), type=Description)


class ForTiktoken(FastEngine):
    """For a `tiktoken.Encoding`."""

    def __init__(self, reference: Tiktoken) -> None:
        self._reference = reference
        self._tokenizer = reference.load_once(self._load)

    def _load(self) -> NativeTokenizer:
        reference, kind = self._reference, type(self._reference.backend)
        ids = {token: id for id, token in enumerate(reference.tokens) if token and id not in reference.added}
        model = {"type": "BPE", "vocab": ids, "merges": merges_of(list(ids), ids), "ignore_merges": True}

        @cache
        def finder_of(atom: str) -> Any:
            ranks = {bytes([byte]): byte for byte in range(256)}
            return kind("one atom", pat_str=atom, mergeable_ranks=ranks, special_tokens={}).encode_ordinary

        words = Matches(reference.pattern, True, lambda atom, characters: bytes(finder_of(atom)(characters)).decode())
        description = _parsed({"model": model})
        description.pre_tokenizer = {"pretokenizers": [words, _TO_BYTES]}
        return NativeTokenizer(description)

    def encode(self, texts: list[str]) -> Encoded:
        return self._reference.around_names(lambda parts: self._encode(parts, self._reference.encode_text), texts)


class ForPieces(FastEngine):
    """For a `SentencePieceProcessor` with a BPE model."""

    def __init__(self, reference: SentencePiece) -> None:
        def load() -> tuple[NativeTokenizer, str | None]:
            description, prefix = reference.as_bpe()
            return NativeTokenizer(_parsed(description)), prefix

        self._reference = reference
        self._tokenizer, self._prefix = reference.load_once(load)

    def encode(self, texts: list[str]) -> Encoded:
        return self._reference.around_names(self._encode_text, texts)

    def _encode_text(self, texts: list[str]) -> Encoded:
        normal = map(self._reference.backend.normalize, map(str, texts)) if self._prefix is None else texts
        written = [text and (self._prefix or "") + text.replace(SPACE, " ") for text in normal]
        return self._encode(texts, self._reference.encode_text, written)


def _kind_for(reference: Engine) -> Any:
    if isinstance(reference, Library) and reference.is_bpe:
        return ForTiktoken if isinstance(reference, Tiktoken) else ForPieces
    is_known = isinstance(reference, Tokenizers) and type(reference.backend.model).__name__ != "WordLevel"
    return ForTokenizers if is_known else None


def _details_for(reference: Engine) -> type[ByteLevelDetails | WordPieceDetails] | None:
    """What adds offsets and words to the ids."""
    if not isinstance(reference, Tokenizers):
        return None
    if is_byte_level(reference.backend):
        return ByteLevelDetails
    return WordPieceDetails if type(reference.backend.model).__name__ == "WordPiece" else None


def fast_engine(tokenizer: TokenizerAdapter, in_detail: bool, parses: bool = True) -> Engine | None:
    """The engine for this tokenizer; or None, with the reason in the log, if only the tokenizer itself will do."""
    reference = tokenizer.reference if parses else tokenizer.text_reference
    kind, details = _kind_for(reference), _details_for(reference) if in_detail else None
    if kind is None or (in_detail and not details):
        what = "gives the offsets and words of" if in_detail else "runs"
        logger.info("streampack: using %s, as no faster engine %s this kind of tokenizer", reference.name, what)
        return None
    texts = [text for token in tokenizer.added_tokens for text in _probes_for(token)]
    if isinstance(reference, Tokenizers):  # for these the reference would have to build a second model
        texts = list(filterfalse(reference.may_spell_unwanted, texts))
    texts = [*PROBES, *texts]
    try:
        engine: Engine = kind(reference)
        if (text := _first_difference(engine.encode, reference.encode, texts)) is not None:
            reason = f"gives other ids for {text!r:.80}"
        elif not details:
            return engine
        else:
            assert isinstance(reference, Tokenizers)
            engine = details(engine, reference, tokenizer)
            if (text := _first_difference(engine.encode_in_detail, reference.encode_in_detail, texts)) is None:
                return engine
            reason = f"gives other offsets or words for {text!r:.80}"
    except ImportError:
        reason = "is not compiled for this machine. To compile it, repeat your `pip install` of streampack with "
        reason += "--force-reinstall --no-deps --no-cache-dir"
    except Exception as error:
        reason = f"cannot run this tokenizer{' with offsets or words' * in_detail} ({error})"
    warn_once(f"using the slower engine `{reference.name}`, because the built-in one {reason}")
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
