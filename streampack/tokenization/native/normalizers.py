"""A normalizer's description as the tables that normalizer.h reads."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._util.arrays import Array
from ..engines import step_from, steps_of
from .library import CHARACTERS, Normalizer, Strings, Table

KNOWN, JOINS_BEFORE, JOINS_AFTER, CHANGES = 1, 2, 4, 8
_LEFT, _RIGHT = 1, 2
_BY_CLUSTER = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Nmt", "Precompiled"}
_MOST_NODES, _MOST_BYTES = 1 << 17, 4 << 20  # of the clusters and their forms
_LONGEST = 64  # characters in a cluster. The engine gives up on a text with more.
_VIRAMA = 9  # the combining class of the marks that join two consonants
# A carriage return, the first letters of Korean syllables, and scripts with letters that stand before their cluster.
_LEADING = re.compile("[\r\u0d4e\u1100-\u115f\ua960-\ua97f\U00011000-\U00011fff\U00016d40-\U00016d7f]")
# The later letters of Korean syllables, skin tones, and what BERT drops as a fault.
_TRAILING = re.compile("[\u1160-\u11ff\ud7b0-\ud7ff\U00016d40-\U00016d7f\U0001f3fb-\U0001f3ff\ufffd]")


def _ties_of(character: str) -> int:
    """Whether it may act together with its neighbours. To say so wrongly only costs time.

    What a normalizer drops brings its neighbours together. Of a character that is newer than Python, all is assumed.
    """
    first = unicodedata.normalize("NFKD", character)[0]
    category, is_plain = unicodedata.category(first), character in "\t\n\r"
    is_dropped = category[0] == "C" and not is_plain
    joins_before = is_dropped or category[0] == "M" or _TRAILING.match(first)
    joins_after = category in ("Cf", "Cn") or unicodedata.combining(first) == _VIRAMA or _LEADING.match(character)
    return JOINS_BEFORE * bool(joins_before) | JOINS_AFTER * bool(joins_after)


@dataclass
class Normalizing:
    """The steps that the engine takes, in this order. Each may be missing."""

    strips_first: int = 0
    prefix: str = ""
    by_cluster: Callable[[str], str] | None = None
    strips_last: int = 0
    for_spaces: str | None = None

    @classmethod
    def of(cls, description: Any) -> "Normalizing | None":
        """None if the engine cannot take those steps."""
        steps, found = list(steps_of(description)), cls()
        match steps[-1:]:
            case [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": content}] if "\0" not in content:
                found.for_spaces, steps = content, steps[:-1]
        if steps and steps[-1]["type"] == "Strip":
            found.strips_last = _sides(steps.pop())
        if steps and steps[0]["type"] == "Strip":
            found.strips_first = _sides(steps.pop(0))
        if steps and steps[0]["type"] == "Prepend" and all(step["type"] == "Replace" for step in steps[1:]):
            found.prefix = steps.pop(0)["prepend"]
        if not all(step["type"] in _BY_CLUSTER or _replaces_spaces(step) for step in steps) or "\0" in found.prefix:
            return None
        if steps_of(description):
            found.by_cluster = step_from("normalizer", {"type": "Sequence", "normalizers": steps}).normalize_str
        return found


def _sides(step: Any) -> int:
    return int(_LEFT * step["strip_left"] | _RIGHT * step["strip_right"])


def _replaces_spaces(step: Any) -> bool:
    return step["type"] == "Replace" and step["pattern"] == {"String": " "} and step["content"] in ("▁", "_")


class Clusters:
    """What one thread has learnt from the normalizer."""

    def __init__(self, steps: Normalizing) -> None:
        self._normalize, self._size = steps.by_cluster or str, 0
        self._traits, self._forms = np.zeros(CHARACTERS, np.uint8), np.empty(_MOST_BYTES, np.uint8)
        self._ascii: Array = np.full((256, 4), 4, np.uint8)
        self.prefix, self.for_spaces = steps.prefix and self._normalize(steps.prefix), steps.for_spaces
        self.tables = Normalizer(
            traits=self._traits,
            ascii=self._ascii,
            clusters=Table.with_room(_MOST_NODES if steps.by_cluster else 0),
            forms=self._forms,
            prefix=self.prefix.encode(),
            for_spaces=None if self.for_spaces is None else self.for_spaces.encode(),
            is_used=bool(steps.by_cluster),
            strips_first=steps.strips_first,
            strips_last=steps.strips_last,
        )
        self.is_full = False  # then the texts with a new cluster are given up on

    def learn_characters(self, characters: str) -> str:
        """Gives what they become."""
        changed = {own: form for own in characters if (form := self._normalize(own)) != own}
        traits = [KNOWN | _ties_of(own) | CHANGES * (own in changed) for own in characters]
        self._traits[list(map(ord, characters))] = traits
        for own, trait in zip(characters, traits, strict=True):
            written = changed.get(own, own).encode()
            if own.isascii() and len(written) < 4 and not trait & (JOINS_BEFORE | JOINS_AFTER):
                self._ascii[ord(own)] = [*written.ljust(3, b"\0"), len(written)]
        return self._put(changed)

    def learn_clusters(self, clusters: list[str]) -> str:
        """Gives what they become."""
        return self._put({cluster: self._normalize(cluster) for cluster in clusters if len(cluster) <= _LONGEST})

    def _put(self, forms: dict[str, str]) -> str:
        written = [form.encode() + b"\xff" for form in forms.values()]
        places = np.cumsum([self._size, *map(len, written)])
        if fits := places[-1] <= _MOST_BYTES:
            self._forms[self._size : places[-1]], self._size = np.frombuffer(b"".join(written), np.uint8), places[-1]
        self.is_full |= not (fits and self.tables.clusters.put(Strings.of(forms, places[:-1])))
        return "".join(forms.values())
