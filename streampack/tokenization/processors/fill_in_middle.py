"""Fill-in-the-middle (arxiv.org/abs/2207.14255)."""

import re
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._util.arrays import Array, gather, run_indices, run_sums, starts_of
from ..._util.checks import FROM_0, SHARE, check_fields
from ..._util.randomness import below, hashes, key_of, uniform
from ...formats.pieces import Piece, lead_of
from ..adapter import TokenizerAdapter
from ..encoded import Encoded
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
_SLACK = 6  # tokens that an excerpt may gain at its cuts


@dataclass(frozen=True)
class FillInMiddle(ProcessorOptions):
    """Cuts some documents into a prefix, a middle and a suffix, and moves the middle to the end.

    A document that is too long for a block is first divided into excerpts that fit, and each of those is rearranged.

    The order is `PRE prefix SUF suffix MID middle`, or `PRE SUF suffix MID prefix middle`. No text is lost, and the
    cuts differ in each epoch.

    Args:
        rate: The share of documents that are rearranged. The others stay as they are.
        spm_rate: The share of those in which the suffix comes before the prefix.
        sentinels: The three tokens, or ids, that mark the prefix, the suffix and the middle. By default they are found
            by their usual names. Those of StarCoder, SantaCoder, Qwen, Code Llama and DeepSeek are known.
    """

    rate: float = 0.5
    spm_rate: float = 0.5
    _: KW_ONLY
    sentinels: Sequence[str | int] | None = None
    name: ClassVar[str] = "fill-in-middle"

    def __post_init__(self) -> None:
        check_fields(self, FillInMiddle, rate=SHARE, spm_rate=SHARE, sentinels=FROM_0)
        if self.sentinels is not None and not len(self.sentinels) == len(set(self.sentinels)) == 3:
            raise ValueError(_THREE_SENTINELS)

    def processor(self, setting: Setting) -> Processor[Any]:
        known = set(setting.tokenizer.tokens)
        if not (
            names := self.sentinels or next((usual for usual in _USUAL_SENTINELS if known.issuperset(usual)), None)
        ):
            usual = str(list(_USUAL_SENTINELS[0]))
            add = setting.tokenizer.how_to_add(
                usual, f"Add them with tokenizer.add_tokens({usual}, special_tokens=True)"
            )
            raise ValueError(
                f"The tokenizer has no sentinels for fill-in-the-middle. {add}, and give the model as many embeddings "
                "as the tokenizer then has tokens. Or name three that it has, with FillInMiddle(sentinels=...)."
            )
        ids = [setting.tokenizer.id_of(name, "Each sentinel") for name in names]
        if len(set(ids)) < 3:
            raise ValueError(_THREE_SENTINELS)
        return _Rearranger(self, setting.tokenizer, ids)


class _Blocks(NamedTuple):
    room: int  # for the text of an excerpt
    before: int | None  # the tokens around each document
    after: int | None


class _Excerpt(NamedTuple):
    """Characters of a document that are rearranged by themselves; or all of a document that stays as it is."""

    row: int
    low: int
    high: int


class _Tokenized(NamedTuple):
    """Some excerpts. One that is rearranged has three parts, in their new order, and any other has one."""

    tokens: Encoded  # of each part
    origins: Array  # of each part in its document
    is_spm: Array  # of each excerpt
    mistaken: int | None  # a row


class _Rearranger(Processor[list[str]]):
    """Tokenizes each part by itself. The two orders are

    PSM   PRE prefix SUF suffix MID middle
    SPM   PRE SUF suffix MID prefix middle
    """

    too_long = None
    blocks = _Blocks(sys.maxsize, None, None)  # that it is to fit

    def __init__(self, options: FillInMiddle, tokenizer: TokenizerAdapter, sentinels: list[int]) -> None:
        self._options, self.markers, self._tokenizer = options, sentinels, tokenizer
        alone, after_lead = (tokenizer.reference.encode([text]).ids.tolist() for text in ("a", f"{_LEAD}a"))
        self._adds_space = after_lead[-len(alone) :] != alone  # to the start of a text, as SentencePiece does
        self._drops_last_space = tokenizer.reference.encode(["a "]).ids.tolist() == alone  # as T5's does
        special = sorted((tokenizer.tokens[id] for id in tokenizer.special_ids), key=len, reverse=True)
        self._special, self._reach = (
            re.compile("|".join(map(re.escape, special)) or "(?!)"),
            max(map(len, special), default=0),
        )
        last = tokenizer.end_of_text if tokenizer.separator is None else tokenizer.separator
        self._first, self._last = ("" if id is None else tokenizer.tokens[id] for id in (tokenizer.bos, last))

    def for_blocks(self, room: int, before: int | None, after: int | None) -> "_Rearranger":
        other = copy(self)
        other.blocks = _Blocks(room - len(self.markers) - (before is not None) - (after is not None), before, after)
        return other

    def _body(self, text: str, parses: bool) -> tuple[int, int]:
        """Where the text is without a BOS and an EOS of its own, which would end up among the parts."""
        if not parses:
            return lead_of(text), len(text)
        low = lead_of(text) or (len(self._first) if text.startswith(self._first) else 0)
        has_last = self._last and self._last in text[-256:] and text.rstrip().endswith(self._last)
        return low, max(low, text.rindex(self._last)) if has_last else len(text)

    def _cut_at(self, text: str, low: int, at: int) -> int:
        """A cut inside a special token moves to that token's start. It never moves before `low`."""
        nearby = self._special.finditer(text, max(low, at - self._reach), at + self._reach)
        at = next((found.start() for found in nearby if found.start() < at < found.end()), at)
        # If the tokenizer would drop a last space, that goes with the word after it.
        return low + len(text[low:at].rstrip()) if self._drops_last_space else at

    def encode(self, encoder: Encoder, prepared: list[str], seeds: Array) -> Processed:
        is_cut = uniform(key_of("cut"), seeds) < self._options.rate
        waiting = [
            _Excerpt(row, *(self._body(text, encoder.parses) if is_cut[row] else (0, 0)))
            for row, text in enumerate(prepared)
        ]
        is_cut &= np.array([low < high for _, low, high in waiting], bool)
        excerpts: list[_Excerpt] = []
        rounds, divided = list[_Tokenized](), []
        # Only its tokens tell whether an excerpt fits. One that does not is divided, and the next round tries those.
        while waiting or not rounds:
            rows, lows, highs = np.array(waiting, np.int64).reshape(-1, 3).T
            own_seeds = seeds[rows] ^ hashes(0, lows << 32 | highs) if rounds else seeds
            rounds.append(found := self._tokenize(encoder, prepared, waiting, is_cut[rows], own_seeds))
            if found.mistaken is not None:
                return Processed(found.tokens, found.mistaken)
            counts, lengths, shorter = 1 + 2 * is_cut[rows], found.tokens.lengths, []
            firsts, starts = starts_of(counts), starts_of(lengths)
            for at in np.flatnonzero(is_cut[rows] & (run_sums(lengths, counts) > self.blocks.room)).tolist():
                parts = firsts[at] + np.argsort(found.origins[firsts[at] : firsts[at] + 3])
                ids = gather(found.tokens.ids, starts[parts], lengths[parts])
                if len(own := self._divide(prepared[waiting[at].row], waiting[at], ids)) > 1:
                    shorter += own
                    divided.append(len(excerpts) + at)
            excerpts, waiting = excerpts + waiting, shorter
        rows, lows, _ = np.array(excerpts, np.int64).reshape(-1, 3).T
        kept = np.delete(np.arange(len(rows)), divided)
        return Processed(
            self._join(prepared, rounds, rows, kept[np.lexsort((lows[kept], rows[kept]))], is_cut), None, True, is_cut
        )

    def _tokenize(
        self, encoder: Encoder, texts: list[str], excerpts: list[_Excerpt], is_cut: Array, seeds: Array
    ) -> _Tokenized:
        is_spm = uniform(key_of("order"), seeds) < self._options.spm_rate
        bounds = np.array([high - low for _, low, high in excerpts], np.int64) + 1
        cuts = np.sort([below(key_of(name), seeds, bounds) for name in ("first", "second")], axis=0).T.tolist()
        parts: list[str] = []
        origins: list[int] = []
        for (row, low, high), cut, spm, own in zip(excerpts, is_cut.tolist(), is_spm.tolist(), cuts, strict=True):
            if not cut:
                parts.append(texts[row])
                origins.append(0)
                continue
            text = texts[row]
            start, end = (self._cut_at(text, low, low + at) for at in own)
            prefix, suffix, middle = (low, start), (end, high), (start, end)
            for first, last in (suffix, prefix, middle) if spm else (prefix, suffix, middle):
                part = text[first:last]
                parts.append(Piece.of(_LEAD, part, True, True) if first and self._adds_space else part)
                origins.append(first - lead_of(text))
        tokens = encoder.encode(parts)
        if (mistaken := encoder.spot_check(parts, tokens)) is not None:
            mistaken = excerpts[int(np.searchsorted(np.cumsum(1 + 2 * is_cut), mistaken, side="right"))].row
        return _Tokenized(tokens, np.array(origins, np.int64), is_spm, mistaken)

    def _divide(self, text: str, excerpt: _Excerpt, ids: Array) -> list[_Excerpt]:
        """Into excerpts that nearly fill a block, and end with a line if one ends in their last quarter.

        The fast engine gives no offsets, so where a token lies is judged by the bytes that the tokens stand for.
        """
        row, low, high = excerpt
        data = np.frombuffer(text[low:high].encode(), np.uint8)
        totals = np.cumsum(np.maximum(self._tokenizer.token_bytes[ids], 1))
        ends = totals * len(data) // totals[-1]
        if len(data) > high - low:
            ends -= np.searchsorted(np.flatnonzero(data & 0xC0 == 0x80), ends)  # bytes that continue a character
        edges, step = [low], self.blocks.room - min(_SLACK, self.blocks.room // 4)
        while step > 0 and (token := int(np.searchsorted(ends, edges[-1] - low, side="right")) + step) < len(ids):
            start, end = edges[-1], min(low + int(ends[token - 1]), high - 1)
            if end <= start:
                break
            cut = self._cut_at(text, start, text.rfind("\n", end - (end - start) // 4, end) + 1 or end)
            edges.append(cut if cut > start else end)
        return [_Excerpt(row, *span) for span in pairwise([*edges, high])]

    def _join(self, texts: list[str], rounds: list[_Tokenized], rows: Array, kept: Array, is_cut: Array) -> Encoded:
        """Each document's tokens, from the excerpts `kept` of all the rounds, which are of these rows."""
        tokens, counts = Encoded.concatenate([each.tokens for each in rounds]), 1 + 2 * is_cut[rows]
        parts = run_indices(starts_of(counts)[kept], counts[kept])
        if len(rounds) > 1:
            tallies, tokens = tokens.tallies, tokens.excerpts(parts, np.zeros_like(parts), tokens.lengths[parts])
            tokens.tallies = tallies
        rows, counts, is_spm = rows[kept], counts[kept], np.concatenate([each.is_spm for each in rounds])[kept]

        # Each excerpt is a document, so it gets those of its two markers that the packer will not add.
        opens = (np.diff(rows, prepend=-1) > 0) & np.array([not lead_of(text) for text in texts], bool)[rows]
        is_last = np.array([getattr(text, "is_last", True) for text in texts], bool)
        closes = (np.diff(rows, append=len(texts)) > 0) & is_last[rows]
        ids = np.tile([self.blocks.before or 0, *self.markers, self.blocks.after or 0], (len(rows), 1))
        is_added = np.tile(is_cut[rows, None], 5)
        is_added[:, 0] &= ~opens & (self.blocks.before is not None)
        is_added[:, 4] &= ~closes & (self.blocks.after is not None)
        is_start = (np.arange(5) == ~is_added[:, :1]) & (np.diff(rows, prepend=-1) == 0)[:, None]
        following = starts_of(counts)[:, None] + np.where(is_spm[:, None], [0, 0, 0, 1, 3], [0, 0, 1, 2, 3])
        places = np.append(0, np.cumsum(tokens.lengths))[following[is_added]]

        origins = np.concatenate([each.origins for each in rounds])[parts]
        tokens = tokens.joined(np.bincount(rows, counts, len(texts)).astype(np.int64), origins)
        if is_start.any():
            tokens.columns["document_starts"] = np.zeros(len(tokens.ids), bool)
        added = {"ids": ids[is_added], "document_starts": is_start[is_added]}
        for name, column in tokens.columns.items():
            tokens.columns[name] = np.insert(column, places, added.get(name, 0), axis=0)
        tokens.lengths = tokens.lengths + np.bincount(rows, is_added.sum(axis=1), len(texts)).astype(np.int64)
        return tokens
