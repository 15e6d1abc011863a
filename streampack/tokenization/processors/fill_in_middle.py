"""Fill-in-the-middle (arxiv.org/abs/2207.14255)."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from ..._util.arrays import Array, starts_of
from ..._util.randomness import below, key_of, uniform
from ...formats.pieces import Piece
from ..adapter import TokenizerAdapter
from ..encoder import Encoder
from .base import Processed, Processor, ProcessorOptions, Setting

_USUAL_SENTINELS = (  # before the prefix, the suffix and the middle
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
)
_THREE_SENTINELS = "sentinels must be three different tokens: those for the prefix, the suffix and the middle"
_LEAD = "\u263a"  # tokenized before a part and then dropped, so that the part is not taken for the start of a text


@dataclass(frozen=True)
class FillInMiddle(ProcessorOptions):
    """Cuts some documents into a prefix, a middle and a suffix, and moves the middle to the end.

    Args:
        rate: The share of documents that are rearranged. The others stay as they are.
        spm_rate: The share of those in which the suffix comes before the prefix.
        sentinels: The three tokens, or ids, that mark the prefix, the suffix and the middle. By default they are
            found by their usual names.
    """

    rate: float = 0.5
    spm_rate: float = 0.5
    _: KW_ONLY
    sentinels: Sequence[str | int] | None = None
    name: ClassVar[str] = "fill-in-middle"

    def __post_init__(self) -> None:
        if not (0 <= self.rate <= 1 and 0 <= self.spm_rate <= 1):
            raise ValueError(f"rate and spm_rate must lie between 0 and 1, not {self.rate!r} and {self.spm_rate!r}")
        if self.sentinels is not None and (isinstance(self.sentinels, str) or len(set(self.sentinels)) != 3):
            raise ValueError(_THREE_SENTINELS)

    def processor(self, setting: Setting) -> Processor[Any]:
        known = set(setting.tokenizer.tokens)
        if not (
            names := self.sentinels or next((usual for usual in _USUAL_SENTINELS if known.issuperset(usual)), None)
        ):
            raise ValueError(
                "The tokenizer has no sentinels for fill-in-the-middle. Add them with tokenizer.add_tokens("
                f"{list(_USUAL_SENTINELS[0])}, special_tokens=True), and give the model as many embeddings as the "
                "tokenizer then has tokens. Or name three that it has, with FillInMiddle(sentinels=...)."
            )
        ids = [setting.tokenizer.id_of(name, "Each sentinel") for name in names]
        if len(set(ids)) < 3:
            raise ValueError(_THREE_SENTINELS)
        return _Rearranger(self, setting.tokenizer, ids)


class _Rearranger(Processor[list[str]]):
    """Tokenizes each part by itself. The two orders are

    PSM   PRE prefix SUF suffix MID middle
    SPM   PRE SUF suffix MID prefix middle
    """

    def __init__(self, options: FillInMiddle, tokenizer: TokenizerAdapter, sentinels: list[int]) -> None:
        self._options, self._sentinels = options, np.array(sentinels, np.int32)
        alone, after_lead = (tokenizer.reference.encode([text]).ids.tolist() for text in ("a", f"{_LEAD}a"))
        self._adds_space = after_lead[-len(alone) :] != alone  # to the start of a text, as SentencePiece does
        self._drops_last_space = tokenizer.reference.encode(["a "]).ids.tolist() == alone  # as T5's does
        special = sorted((tokenizer.tokens[id] for id in tokenizer.special_ids), key=len, reverse=True)
        self._special, self._reach = (
            re.compile("|".join(map(re.escape, special)) or "(?!)"),
            max(map(len, special), default=0),
        )
        last = tokenizer.eos if tokenizer.separator is None else tokenizer.separator
        self._first, self._last = ("" if id is None else tokenizer.tokens[id] for id in (tokenizer.bos, last))

    def _body(self, text: str) -> tuple[int, int]:
        """Where the text is without a BOS and an EOS of its own, which would end up among the parts."""
        low = len(self._first) if text.startswith(self._first) else 0
        has_last = self._last and self._last in text[-256:] and text.rstrip().endswith(self._last)
        return low, max(low, text.rindex(self._last)) if has_last else len(text)

    def _spans(self, text: str, body: tuple[int, int], cuts: list[int]) -> list[tuple[int, int]]:
        """The prefix, the suffix and the middle. A cut inside a special token moves to that token's start."""
        start, end = (
            next(
                (
                    found.start()
                    for found in self._special.finditer(text, max(0, at - self._reach), at + self._reach)
                    if found.start() < at < found.end()
                ),
                at,
            )
            for at in (body[0] + cut for cut in cuts)
        )
        if self._drops_last_space:  # so the space goes with the word after it
            start, end = (body[0] + len(text[body[0] : at].rstrip()) for at in (start, end))
        return [(body[0], start), (end, body[1]), (start, end)]

    def encode(self, encoder: Encoder, prepared: list[str], seeds: Array) -> Processed:
        # A piece of a long file has no EOS to end its middle.
        is_whole = np.array([type(text) is str for text in prepared], bool)
        is_cut = is_whole & (uniform(key_of("cut"), seeds) < self._options.rate)
        is_spm = uniform(key_of("order"), seeds) < self._options.spm_rate
        bodies = [self._body(text) if cut else (0, 0) for text, cut in zip(prepared, is_cut.tolist(), strict=True)]
        bounds = np.array([high - low for low, high in bodies], np.int64) + 1
        cuts = np.sort([below(key_of(name), seeds, bounds) for name in ("first", "second")], axis=0).T.tolist()
        parts: list[str] = []
        origins: list[int] = []  # of each part in its document
        for text, cut, spm, body, own in zip(prepared, is_cut.tolist(), is_spm.tolist(), bodies, cuts, strict=True):
            spans = self._spans(text, body, own) if cut else []
            for low, high in [spans[1], spans[0], spans[2]] if cut and spm else spans:
                parts.append(
                    Piece.of(_LEAD, text[low:high], True, True) if low and self._adds_space else text[low:high]
                )
                origins.append(low)
            if not cut:
                parts.append(text)
                origins.append(0)
        tokens, counts = encoder.encode(parts), 1 + 2 * is_cut.astype(np.int64)
        if (mistaken := encoder.spot_check(parts, tokens)) is not None:
            mistaken = int(np.searchsorted(np.cumsum(counts), mistaken, side="right"))
        # Each sentinel goes before one of its document's three parts.
        following = starts_of(counts)[is_cut, None] + np.where(is_spm[is_cut, None], [0, 0, 1], [0, 1, 2])
        places = starts_of(tokens.lengths)[following.ravel()]
        tokens = tokens.joined(counts, np.array(origins, np.int64))
        for name, column in tokens.columns.items():
            added = np.tile(self._sentinels, len(following)) if name == "ids" else 0
            tokens.columns[name] = np.insert(column, places, added, axis=0)
        tokens.lengths = tokens.lengths + 3 * is_cut
        return Processed(tokens, mistaken)
