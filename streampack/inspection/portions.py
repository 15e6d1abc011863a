"""Finding out, for a new split, how much of each source to hold out."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from numbers import Real

import msgspec

from ..blocks.tokenizing import tokenize
from ..config import ListedSource, Request
from ..corpus.copies import read_ahead, readable_texts, segments_of
from ..corpus.corpus import Corpus
from ..corpus.segments import RowChunk
from ..errors import DataError, warn_once
from ..formats.options import NEW_RULE, Portion, Side
from ..formats.texts import Texts
from ..state.snapshot import describe_settings, describe_source, root_of
from ..storage.sharing import once_a_job

_UNSIZED_ROWS, _LEAST_UNSIZED_ROWS = 1 << 18, 256  # among which a source, and each of its shards, holds out
_TRIAL_BYTES, _TRIAL_ROWS, _TRIAL_TOKENS = 512 << 10, 512, 500_000
_MOST_TRIALS = 6
# The factors by which a portion may be off. That of a share is wide, so that a few more files seldom change it.
_SHARE_TOLERANCE, _TOKENS_TOLERANCE = 1.5, 1.03
_MOST_SHARE = 0.5  # that a number of tokens may come to


def split(request: Request, validation: float | Mapping[str, float]) -> tuple[Request, Request]:
    """The side to train on, and the held-out one."""
    side = Side(_checked(validation, [listed.name for listed in request.sources]), False, NEW_RULE)
    request, portions, sources = request.with_idle_sources(), {}, []
    for listed in request.sources:
        try:
            portions[listed.index] = _shared_portion(request, listed, listed.found, side) if listed.found else None
        except DataError as error:
            if listed.corpus:
                raise
            listed = replace(listed, found=None, failure=str(error))
        sources.append(listed)
    request = request.with_sources(sources)
    train, held_out = (request.on_side(replace(side, is_held_out=each), portions) for each in (False, True))
    if not any(listed.corpus for listed in held_out.sources):
        raise ValueError(
            "The corpus has fewer than two documents, so nothing is held out. If it is one text file, pass "
            "Source(..., sample_by='paragraph') to have each paragraph count as a document."
        )
    return train, held_out


def _shared_portion(request: Request, listed: ListedSource, corpus: Corpus, side: Side) -> Portion:
    """One rank finds it for all, since the trials take requests."""
    record = msgspec.structs.replace(describe_source(listed, corpus, (), root_of(corpus)), weights=())
    key = json.dumps(msgspec.to_builtins([record, side, describe_settings(request)], order="deterministic"))
    found = once_a_job(f"portion {key}", lambda: msgspec.to_builtins(_Trials(request, listed, corpus, side).portion()))
    return msgspec.convert(found, Portion)


def _checked(validation: float | Mapping[str, float], names: list[str]) -> float | dict[str, float]:
    if isinstance(validation, Mapping) and set(validation) != set(names):
        raise ValueError(f"validation must have an entry for each of the sources {names}, not for {list(validation)}")
    for size in validation.values() if isinstance(validation, Mapping) else [validation]:
        # A number up to 100 may be meant as a percentage.
        if not (isinstance(size, Real) and (0 < float(size) < 1 or (float(size) > 100 and size % 1 == 0))):
            raise ValueError(
                "validation must be a share above 0 and below 1, such as 0.001, or a whole number of tokens above "
                f"100, such as 1_000_000, not {size!r}"
            )
    return {name: float(validation[name]) for name in names} if isinstance(validation, Mapping) else float(validation)


class _Trials:
    """Tries portions of one source. What it finds depends on the source's rows alone."""

    def __init__(self, request: Request, listed: ListedSource, corpus: Corpus, side: Side) -> None:
        self._request, self._listed, self._corpus, self._side = request, listed, corpus, side

    def portion(self) -> Portion:
        size = self._side.share
        size = size[self._listed.name] if isinstance(size, dict) else size
        portion = self._of_share(size) if size < 1 else self._of_tokens(size)
        if not self._has_text(portion, is_held_out=True):
            return self._with_one_row(portion)
        return portion if self._has_text(portion, is_held_out=False) else self._with_one_row(self._of_share(0))

    def _of_share(self, share: float, tolerance: float = _SHARE_TOLERANCE) -> Portion:
        rows = max(_LEAST_UNSIZED_ROWS, _UNSIZED_ROWS // len(self._corpus.counts))
        return Portion(share, self._corpus.stripe_scale(share, self._side, tolerance) if share else 1, rows)

    def _of_tokens(self, wanted: float) -> Portion:
        """A small portion is tokenized whole, and corrected. A large one is worked out from a small one."""
        trial = _TRIAL_BYTES if self._corpus.listing else _TRIAL_ROWS
        share = min(_MOST_SHARE, trial / self._corpus.total_weight) if self._corpus.is_sized else 0.01
        errors: dict[float, float] = {}
        for _ in range(_MOST_TRIALS):
            corpus = self._on_side(self._of_share(share, _TOKENS_TOLERANCE), is_held_out=True)
            tokens = self._tokens_in(corpus)
            errors[share] = max(tokens / wanted, wanted / tokens) if tokens else math.inf
            if errors[share] < _TOKENS_TOLERANCE or (share == _MOST_SHARE and not tokens):
                break
            needed = share * wanted / tokens if tokens else 4 * share
            if needed > _MOST_SHARE and (share == _MOST_SHARE or tokens > _TRIAL_TOKENS / 2):
                raise self._too_small(wanted, tokens / share)
            if tokens > _TRIAL_TOKENS / 2 and wanted > 2 * _TRIAL_TOKENS:
                drawn = corpus.total_weight / self._corpus.total_weight if corpus.is_sized else share
                errors = {drawn * wanted / tokens: 1}
                break
            share = min(needed, _MOST_SHARE, share * 2 * _TRIAL_TOKENS / max(1, tokens))
        portion = self._of_share(min(errors, key=errors.__getitem__), _TOKENS_TOLERANCE)
        # Files that join later hold out nothing, or the number of tokens would grow with them.
        corpus = self._on_side(portion, is_held_out=True)
        keys = {corpus.held_out(part).key for part, count in enumerate(corpus.counts.tolist()) if count}
        return msgspec.structs.replace(portion, parts=frozenset(keys))

    def _too_small(self, wanted: float, tokens: float) -> ValueError:
        rows = "" if self._corpus.is_sized else f" in its first {_UNSIZED_ROWS:,} rows"
        return ValueError(
            f"{self._listed.name} has only about {tokens:,.0f} tokens{rows}, and {wanted:,.0f} would be more than half "
            "of them. Pass a smaller validation=, or one for each source by its name, as in "
            f"validation={{{self._listed.name!r}: 0.1, ...}}."
        )

    def _with_one_row(self, portion: Portion) -> Portion:
        """It is the second from the middle of the source, since a file often begins with a title or a licence."""
        corpus = self._on_side(self._of_share(0), is_held_out=False)
        rows = list(islice(self._rows(corpus, corpus.segments // 2), 2))
        if len(rows) < 2:
            warn_once(f"{self._listed.name} is too small to split: with fewer than two documents, it holds out none.")
            return self._of_share(0)
        part, place = rows[1]
        key = corpus.held_out(part).key
        parts = None if portion.parts is None else frozenset([key])
        return msgspec.structs.replace(portion, row=(key, place), parts=parts)

    def _on_side(self, portion: Portion, is_held_out: bool) -> Corpus:
        side = replace(self._side, is_held_out=is_held_out, portion=portion)
        return self._corpus.with_options(replace(self._listed.options, side=side))

    def _has_text(self, portion: Portion, is_held_out: bool) -> bool:
        return next(self._rows(self._on_side(portion, is_held_out)), None) is not None

    def _rows(self, corpus: Corpus, first_segment: int = 0) -> Iterator[tuple[int, int]]:
        """The part and the place of each row with text."""
        for index in range(corpus.segments):
            segment = corpus.segment((first_segment + index) % corpus.segments)
            for texts in readable_texts(corpus, corpus.side_rows(segment.part).read(segment), corpus.options.convert):
                yield from (
                    (segment.part, place) for place, size in zip(texts.places, texts.sizes, strict=True) if size
                )

    def _tokens_in(self, corpus: Corpus) -> int:
        spec = self._request.only(self._listed).new_stream()

        def count(texts: Texts) -> int:
            chunk = RowChunk(0, self._listed.index, texts.texts, list(texts.places), processor=self._listed.processor)
            return int(spec.stages.packer.special.sizes(tokenize(spec, [chunk])).sum())

        segments = read_ahead((corpus, segment) for segment in segments_of(corpus))
        return sum(count(texts) for each in segments for texts in readable_texts(corpus, each, corpus.options.convert))
