"""A pre-tokenizer's description as the tables that splitter.h reads."""

import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import tokenizers

from ..._util.arrays import Array
from ..engines import step_from, steps_of
from ..spelling import SPACE
from ..word_patterns import GPT2
from . import library as c
from .models import Bpe
from .patterns import Pattern

Finder = Callable[[str, str], str]  # of some characters, those that fit an atom of a regular expression

NEVER, FIRST, ALWAYS = range(3)
_MOVE = np.dtype([("state", "<u2"), ("matched", "u1"), ("begins", "u1"), ("begins_later", "<u4")])
_STUCK, _MOST_STATES, _MOST_KINDS, _MOST_PAIRS = 0xFFFF, 4096, 255, 1 << 20
_WITHOUT_SPACES = {"BertPreTokenizer": "!|a+", "WhitespaceSplit": "a+", "Whitespace": "!+|a+"}  # see `_by_stand_ins`
_CLASSES = (string.ascii_letters, " " + SPACE, string.punctuation, "\n", string.digits, "\t")


class Splitter(ABC):
    """Finds words by going from state to state, by the kind of each character."""

    start: Hashable  # the state before a word
    end_of_text: Hashable  # a kind
    drops_unmatched = False

    def __init__(self) -> None:
        self._step, self._tables = cache(self.step), cache(self._make_tables)

    @abstractmethod
    def kinds_of(self, characters: str) -> Sequence[Hashable]:
        """One for each."""

    @abstractmethod
    def step(self, state: Any, kind: Any) -> tuple[Hashable, bool]:
        """As `Pattern.step`."""

    def tables(self, kinds: tuple[Hashable, ...], classes: Array) -> c.Splitter:
        """`classes` has for each character the number of its kind, counted from 1. Those of ASCII come first."""
        moves, pairs = self._tables(kinds, int(classes[:128].max()) + 1)
        offsets = np.zeros((2, 256), np.uint32)
        offsets[:, :128] = np.outer(pairs.strides[:2], classes[:128])
        return c.Splitter(classes, moves, pairs, offsets, moves.strides[0], self.drops_unmatched)

    def _make_tables(self, kinds: tuple[Hashable, ...], in_ascii: int) -> tuple[Array, Array]:
        numbers, states, rows = {self.start: 0}, [self.start], []
        for state in states:  # it grows
            rows.append([(_STUCK, self._step(state, self.end_of_text)[1], False, False)])
            for kind in kinds:
                following, has_matched = self._step(state, kind)
                begins = has_matched and not following and bool(following := self._step(self.start, kind)[0])
                if following and numbers.setdefault(following, len(states)) == len(states):
                    states.append(following)
                rows[-1].append(
                    (numbers[following] * _MOVE.itemsize if following else _STUCK, has_matched, begins, False)
                )
            if len(states) > _MOST_STATES or len(kinds) > _MOST_KINDS or len(states) * in_ascii**2 > _MOST_PAIRS:
                raise ValueError("The tokenizer's pattern is too intricate. Pass engine='tokenizers'.")
        moves = np.ascontiguousarray(np.array(rows, _MOVE).T)
        first = moves[:in_ascii, None]
        is_stuck = first["state"] == _STUCK
        pairs = moves[np.arange(in_ascii)[:, None] * ~is_stuck, first["state"] // _MOVE.itemsize * ~is_stuck]
        pairs["matched"] = np.maximum(first["matched"], 2 * pairs["matched"])
        pairs["begins_later"], pairs["begins"] = pairs["begins"], first["begins"]
        return moves, np.ascontiguousarray(pairs)


@cache
def _remover_of(atom: str) -> Any:
    return tokenizers.normalizers.Replace(tokenizers.Regex(atom), "")


def _by_oniguruma(atom: str, characters: str) -> str:
    if len(atom) == 1 and atom != ".":
        return atom * (atom in characters)
    others = _remover_of(atom).normalize_str(characters)
    return "".join(set(characters).difference(others)) if len(others) < len(characters) else ""


class Matches(Splitter):
    """The matches of a regular expression. Without `find`, it is one of `tokenizers`."""

    end_of_text = frozenset[str]()

    def __init__(self, pattern: str, drops_unmatched: bool = False, find: Finder | None = None) -> None:
        super().__init__()
        self._pattern, self._find = Pattern(pattern, is_oniguruma=not find), find or _by_oniguruma
        self.start, self.drops_unmatched = self._pattern.start, drops_unmatched

    def kinds_of(self, characters: str) -> Sequence[Hashable]:
        atoms: dict[str, tuple[str, ...]] = dict.fromkeys(characters, ())
        for atom in self._pattern.atoms:
            for character in self._find(atom, characters):
                atoms[character] += (atom,)
        return list(map(cache(frozenset), atoms.values()))

    def step(self, state: Any, kind: Any) -> tuple[Hashable, bool]:
        return self._pattern.step(state, kind)


def _by_stand_ins(words_of: Callable[[str], list[str]], atom: str, characters: str) -> str:
    """For a step with no pattern. It drops a character like " ", sets it apart like "!", or keeps it like "a"."""
    words = words_of("a".join(["", *characters, ""]))
    if atom == " ":
        return "".join(set(characters).difference(*words))
    apart = {word for word in words if len(word) == 1} - {"a"}
    return "".join(apart if atom == "!" else set(characters) & set().union(*words) - apart)


class Junctions(Splitter):
    """A BPE such as Mistral's merges over the whole text. Its words may end wherever no merge can span the cut.

    That is judged by a few classes of characters, which keeps the table small.
    """

    start, end_of_text, _OTHER, _UNKNOWN = -1, None, len(_CLASSES) + 1, len(_CLASSES) + 2

    def __init__(self, model: Bpe) -> None:
        super().__init__()
        (characters, lengths, _), tokens = model.pairs, model.tokens
        merged = characters.tobytes().decode("utf-32-le")
        if (model.byte_fallback and "<0x" in merged) or (model.unk_token is not None and model.unk_token in merged):
            raise ValueError("it merges byte tokens, or its unknown token")
        singles = tokens.characters[(np.cumsum(tokens.lengths, dtype=int) - 1)[tokens.lengths == 1]]
        self._classes = dict.fromkeys(map(chr, singles.tolist()), self._OTHER)
        self._classes |= {own: at for at, members in enumerate(_CLASSES, 1) for own in members if own in self._classes}
        self._classes[" "] = self._classes.get(SPACE, self._UNKNOWN)
        middles = np.cumsum(lengths, dtype=int)[::2]
        pairs = np.unique(characters[middles - 1].astype(np.int64) * c.CHARACTERS + characters[middles]).tolist()
        self._joined = {tuple(self.kinds_of("".join(map(chr, divmod(pair, c.CHARACTERS))))) for pair in pairs}
        self._joined.add((self._UNKNOWN, self._UNKNOWN))

    def kinds_of(self, characters: str) -> Sequence[Hashable]:
        return [self._classes.get(character, self._UNKNOWN) for character in characters]

    def step(self, state: Any, kind: Any) -> tuple[Hashable, bool]:
        return kind if state == self.start or (state, kind) in self._joined else None, state != self.start


@dataclass
class Words:
    """How a text is cut into words, and how those are written for the model."""

    splitters: list[Splitter] = field(default_factory=list)
    before: Any = None  # the first steps as a pre-tokenizer, if the engine lacks one of them
    is_byte_level: bool = False
    prefix: int = NEVER
    has_metaspace: bool = False  # whether the model gets "▁" for a space
    strips_words: bool = False  # whether whitespace comes with the word after it, and is no part of that
    marks_words: bool = False  # whether each word then gets a "▁" in front

    @classmethod
    def of(cls, description: Any, model: Any, has_spaces: bool) -> "Words":
        """Raises ValueError for a step that the engine lacks. `has_spaces` is whether the normalizer leaves any."""
        steps, words = list(steps_of(description)), cls()
        match steps[-2:]:
            case [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "prepend_scheme": "always", **options}] if (
                options == {"replacement": SPACE, "split": True}
            ):
                words.strips_words = words.marks_words = True
                last: Iterable[Splitter] = [Matches(rf"\s*(?:{SPACE}[^\s{SPACE}]*|[^\s{SPACE}]+)|\s+")]
                del steps[-2:]
            case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": bool(splits)}]:
                words.has_metaspace, words.prefix = True, ("never", "first", "always").index(scheme)
                last, steps = [Matches(f"[ {SPACE}][^ {SPACE}]*|[^ {SPACE}]+")] if splits else [], []
            case [*before, {"type": "ByteLevel", "add_prefix_space": adds, **options}] if not (adds and before):
                words.is_byte_level, words.prefix = True, ALWAYS if adds else NEVER
                last, steps = [Matches(GPT2)] if options["use_regex"] else [], steps[:-1]
            case [*_, {"type": kind} as step] if kind in _WITHOUT_SPACES:
                words.strips_words = True
                last, steps = [_by_characters(step, f" *(?:{_WITHOUT_SPACES[kind]})| +")], steps[:-1]
            case [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if not has_spaces:  # Gemma's
                last, steps = [], []
            case _:
                last = []
        words.splitters = list(last)
        for at in reversed(range(len(steps))):
            try:
                words.splitters.insert(0, _splitter_of(steps[at]))
            except ValueError:
                if not words.splitters:  # then `tokenizers` would do most of the work, and hold the GIL too
                    raise
                words.before = step_from("pre_tokenizer", {"type": "Sequence", "pretokenizers": steps[: at + 1]})
                break
        merges_over_all = isinstance(model, Bpe) and not (model.ignore_merges or words.is_byte_level or steps or last)
        if merges_over_all and (words.has_metaspace or not has_spaces):
            words.splitters = [Junctions(model)]
        if len(words.splitters) > c.MOST_SPLITTERS:
            raise ValueError(f"its pre-tokenizer has over {c.MOST_SPLITTERS} steps")
        words.splitters = words.splitters or [Matches(r"[\s\S]+")]
        return words


def _by_characters(step: Any, pattern: str) -> Matches:
    split = step_from("pre_tokenizer", step).pre_tokenize_str
    words_of = lru_cache(1)(lambda text: [word for word, _ in split(text)])  # each atom asks for the same
    return Matches(pattern, True, partial(_by_stand_ins, words_of))


def _splitter_of(step: Any) -> Splitter:
    match step:
        case Splitter():
            return step
        case {"type": "Split", "pattern": pattern, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": pattern,
            "behavior": "Removed",
            "invert": True,
        }:
            regex = pattern["Regex"] if "Regex" in pattern else re.escape(pattern["String"])
            return Matches(regex, drops_unmatched=step["behavior"] == "Removed")
        case {"type": "Digits", "individual_digits": True} | {"type": "Punctuation", "behavior": "Isolated"}:
            return _by_characters(step, "!|a+")
        case {"type": "Digits"} | {"type": "Punctuation", "behavior": "Contiguous"}:
            return _by_characters(step, "!+|a+")
        case {"type": kind} if kind in _WITHOUT_SPACES:
            return _by_characters(step, _WITHOUT_SPACES[kind])
    raise ValueError(f"it lacks this use of the step {step['type']}")
