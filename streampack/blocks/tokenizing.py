"""From chunks of rows to tokenized documents that are ready to pack, on the tokenizer threads."""

import time
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from .._util.arrays import any_in, gather, run_indices, starts_of
from .._util.randomness import hashes
from .._util.threads import report
from ..corpus.resources import Resources
from ..corpus.segments import RowChunk
from ..errors import StreamPackError
from ..formats.long_text import decoded
from ..formats.pieces import Piece
from ..formats.rows import are_ids, samples_among
from ..tokenization.encoded import Encoded
from ..tokenization.encoder import Encoder
from ..tokenization.processors.base import Processor
from ..tokenization.processors.text import PlainText
from ..tokenization.processors.token_ids import ReadyTokens
from .backlog import ReturnedChunk
from .examples import within_a_block, within_smaller_blocks
from .packing.buffer import line_up
from .packing.documents import ABSENT, STOP, TRAINED, UNTRAINED, WHOLE_ROW, Documents
from .spec import StreamSpec

Chunks = list[RowChunk]

_FOR_TOKEN_FILES = ReadyTokens()
_QUICK_SECONDS, _QUICK_PACE = 0.01, 50e-9  # a job that is quick takes no more than these seconds, and these for a byte


class TokenizingQueue:
    """Gathers chunks into jobs of a size that suits the engine, and tokenizes those on several threads.

    That is left to the reading thread while it is quick: each further thread has to warm a cache of words of its own.
    While the engine loads, the chunks wait here, so that reading goes on.
    """

    def __init__(self, spec: StreamSpec, resources: Resources) -> None:
        self._spec, self._resources = spec, resources
        self._chunks: Chunks = []  # not yet part of a job
        self._weight = 0
        self._jobs: list[Future[Documents]] = []

    def add(self, chunk: RowChunk) -> None:
        if isinstance(chunk, ReturnedChunk):
            self._flush()
            return self._submit(chunk.spec, [chunk])
        self._chunks.append(chunk)
        self._weight += chunk.weight
        if self._spec.encoder.is_loaded and self._weight >= self._spec.encoder.engine.job_bytes:
            self._flush()

    def finish(self) -> list[Documents]:
        """The documents of all the chunks added since the last call, in order."""
        self._flush()
        report("tokenizing")
        jobs, self._jobs = self._jobs, []
        return [job.result() for job in jobs]

    def _flush(self) -> None:
        if not self._chunks:
            return
        report("loading the tokenizer's engine")
        jobs, weight, most = [Chunks()], 0, self._spec.encoder.engine.job_bytes
        for chunk in self._chunks:
            if weight >= most:
                jobs, weight = [*jobs, []], 0
            jobs[-1].append(chunk)
            weight += chunk.weight
        self._chunks, self._weight = [], 0
        for job in jobs:
            self._submit(self._spec, job)

    def _submit(self, spec: StreamSpec, chunks: Chunks) -> None:
        resources = self._resources
        if resources.threads > 1 and (resources.tokenizes_slowly or not spec.encoder.is_fast):
            self._jobs.append(resources.tokenizers.submit(self._timed, spec, chunks, _prepare(spec, chunks)))
        else:
            report("tokenizing")
            self._jobs.append(Future())
            self._jobs[-1].set_result(self._timed(spec, chunks, _prepare(spec, chunks)))

    def _timed(self, spec: StreamSpec, chunks: Chunks, groups: "list[_Prepared]") -> Documents:
        began, weight = time.thread_time(), sum(chunk.weight for chunk in chunks)
        documents = _encode(spec, chunks, groups)
        self._resources.tokenizes_slowly = time.thread_time() - began > _QUICK_SECONDS + _QUICK_PACE * weight
        return documents


def tokenize(spec: StreamSpec, chunks: Chunks) -> Documents:
    """The documents of these chunks, made on this thread."""
    return _encode(spec, chunks, _prepare(spec, chunks))


class _Prepared(NamedTuple):
    """The chunks of a job that go through one processor."""

    processor: Processor[Any]
    encoder: Encoder
    places: list[int]  # among the job's chunks
    texts: list[Any]
    prepared: Any


def _prepare(spec: StreamSpec, chunks: Chunks) -> list[_Prepared]:
    by_way: dict[tuple[Processor[Any], Encoder], list[int]] = (
        {} if chunks else {(spec.stages.processor, spec.encoder): []}
    )
    encoders = {source.index: spec.encoder_of(source) for source in spec.sources}
    for place, chunk in enumerate(chunks):
        processor = chunk.processor or spec.stages.processor
        if are_ids(chunk.texts) and not isinstance(processor, ReadyTokens):
            processor = _FOR_TOKEN_FILES
        by_way.setdefault((processor, encoders[chunk.source]), []).append(place)
    groups = []
    for (processor, encoder), places in by_way.items():
        texts = list(chain.from_iterable(chunks[place].texts for place in places))
        # Any other processor, a subclass too, may treat the texts as strings.
        prepared = processor.prepare(texts if type(processor) is PlainText else decoded(texts))
        groups.append(_Prepared(processor, encoder, places, texts, prepared))
    return groups


def _encode(spec: StreamSpec, chunks: Chunks, groups: list[_Prepared]) -> Documents:
    parts = [_encode_group(spec, [chunks[place] for place in group.places], group) for group in groups]
    if len(parts) == 1:
        return _returned(chunks[0], parts[0]) if chunks and isinstance(chunks[0], ReturnedChunk) else parts[0]
    # Back into the order of the chunks, since where a job ends depends on the engine.
    joined, places = Documents.concatenate(parts), [place for group in groups for place in group.places]
    rows = np.argsort(np.repeat(places, [len(chunks[place].texts) for place in places]), kind="stable")
    ordered = joined.select(rows)
    ordered.tokens.tallies = joined.tokens.tallies
    return ordered


def _returned(chunk: ReturnedChunk, documents: Documents) -> Documents:
    """What is left of a backlog's rows. What was counted for them is not counted again."""
    unused = chunk.unused_of(documents)
    if earlier := chunk.earlier:
        processor = next(source.processor for source in earlier.sources if source.index == chunk.source)
        as_read: Chunks = [structs.replace(chunk, processor=processor)]
        counted = _encode_group(earlier, as_read, *_prepare(earlier, as_read))
        unused.tokens.tallies = documents.tokens.tallies - counted.tokens.tallies
    stages = chunk.spec.stages
    return within_smaller_blocks(stages.packer, unused, chunk.room, chunk.processor or stages.processor)


def _encode_group(spec: StreamSpec, chunks: Chunks, group: _Prepared) -> Documents:
    processor, encoder, _, texts, prepared = group
    counts = np.array([len(chunk.texts) for chunk in chunks], np.int64)
    parts = np.repeat(np.array([chunk.part for chunk in chunks], np.int64), counts)
    places = np.fromiter(chain.from_iterable(chunk.places for chunk in chunks), np.int64, len(texts))
    ids = spec.ids.encode(parts, places)
    sources = np.repeat(np.array([chunk.source for chunk in chunks], np.int32), counts)
    opens, closes = np.ones((2, len(texts)), bool)
    first_places, next_places = places.copy(), places + 1  # of each piece's document, and of what follows the piece
    if are_ids(texts):
        for row, sample in samples_among(texts).items():
            opens[row], closes[row] = sample.opens, sample.closes
            next_places[row] += 0 if sample.closes else len(texts[row].ids) - 1
    elif Piece in set(map(type, texts)):
        for row, text in enumerate(texts):
            if isinstance(text, Piece):
                opens[row], closes[row] = not text.lead, text.is_last
                first_places[row] -= text.number
                next_places[row] += text.pieces - 1
    seeds = np.repeat(np.array([chunk.key for chunk in chunks], np.uint64), counts) ^ hashes(0, places)
    packer = spec.stages.packer
    processor = processor.for_blocks(packer.room, packer.special.before, packer.special.after)
    tokens, mistaken, is_framed, is_example = processor.encode(encoder, prepared, seeds)
    if mistaken is not None:
        _, reader, place = spec.locate(int(ids[mistaken]))
        raise StreamPackError(
            f"{reader.describe(place)}: the engine {spec.encoder.engine.name} gave other ids than "
            f"`{spec.tokenizer.reference.name}` does. Pass engine='tokenizers', and please report the text."
        )
    next_ids, origins = spec.ids.encode(parts, next_places), spec.ids.encode(parts, first_places)
    added = np.full((len(texts), 2), ABSENT, np.int8)
    added[is_framed] = TRAINED
    rows = run_indices(np.array([chunk.first_row for chunk in chunks], np.int64), counts)
    spans = np.tile(np.array(WHOLE_ROW, np.int32), (len(texts), 1))
    fates = np.full(len(texts), is_example), np.zeros(len(texts), np.int64)
    documents = Documents(tokens, ids, next_ids, origins, sources, opens, closes, added, rows, spans, *fates)
    if processor.is_exact and "document_starts" in tokens.columns:
        return _framed_apart(spec, documents, processor)
    return _framed(spec, documents, processor)


def _framed(spec: StreamSpec, documents: Documents, processor: Processor[Any]) -> Documents:
    return within_a_block(spec.stages.packer, without_own_markers(spec, documents, processor), processor)


def _framed_apart(spec: StreamSpec, rows: Documents, processor: Processor[Any]) -> Documents:
    """Treat each document of a packed row like a row of its own, and join them again, as a cursor counts rows."""
    special, row_starts = spec.stages.packer.special, starts_of(rows.tokens.lengths)
    starts = np.union1d(row_starts, np.flatnonzero(rows.tokens.columns.pop("document_starts")))
    owners = np.searchsorted(row_starts, starts, side="right") - 1
    parts = rows.excerpts(owners, starts - row_starts[owners], np.diff(starts, append=len(rows.tokens.ids)))
    parts = _framed(spec, parts, processor)

    buffer, (has_before, has_after) = line_up(parts, np.arange(len(parts)), special, (), 0), special.around(parts)
    firsts = np.searchsorted(starts, row_starts)
    lasts = np.append(firsts[1:], len(parts)) - 1
    buffer.columns["document_starts"] = is_start = np.zeros(buffer.size + 1, bool)
    is_start[buffer.edges] = True
    is_start[buffer.edges[firsts]] = False
    # A row's outer BOS and EOS are left to the packer, as for any row.
    low, high = buffer.edges[firsts] + has_before[firsts], buffer.edges[lasts + 1] - has_after[lasts]
    columns = {name: gather(column, low, high - low) for name, column in buffer.columns.items()}
    return replace(
        rows,
        tokens=Encoded(columns, high - low, parts.tokens.tallies),
        added=np.column_stack([parts.added[firsts, 0], parts.added[lasts, 1]]),
        is_example=np.logical_or.reduceat(parts.is_example, firsts),
        lost=np.add.reduceat(parts.lost, firsts),
    )


def without_own_markers(spec: StreamSpec, documents: Documents, processor: Processor[Any]) -> Documents:
    """Take the BOS from a text's start and the EOS from its end, since the packer adds both.

    Some corpora put the separator before each text, and it is taken from there too. An added token is trained on if
    the one that it replaces was, or else if its neighbour in the text is.
    """
    special, tokens = spec.stages.packer.special, documents.tokens
    if not len(ids := tokens.ids):
        return documents
    starts, lengths = starts_of(tokens.lengths), tokens.lengths
    is_framed = (documents.added[:, 0] != ABSENT) & (lengths > 0)
    leading = [id for id in (special.first, special.last) if id == special.first or id in spec.tokenizer.control_tokens]
    is_first = np.isin(ids[np.minimum(starts, len(ids) - 1)], [id for id in leading if id is not None])
    heads = (documents.opens & is_framed & is_first).astype(np.int64)
    # Where the EOS starts each document, the next one brings it.
    last = special.first if special.last is None and special.first == spec.tokenizer.end_of_text else special.last
    tails, lasts = np.zeros_like(heads), [id for id in (last, special.stop) if id is not None]
    counts = np.arange(1, 5)  # of the tokens from a marker to the text's end
    is_last = np.equal.outer(ids[np.maximum((starts + lengths)[:, None] - counts, 0)], lasts).any(axis=2)
    is_last &= (documents.closes & is_framed)[:, None] & ((lengths - heads)[:, None] >= counts)
    tails[is_last[:, 0]] = 1
    for row, count in (np.argwhere(is_last[:, 1:]) + np.array([0, 2])).tolist():
        after = ids[starts[row] + lengths[row] - count + 1 : starts[row] + lengths[row]].tolist()
        if not tails[row] and not spec.tokenizer.decode(after).strip():  # line ends go with it
            tails[row] = count
    if "trained" in tokens.columns:
        ends = np.column_stack([starts, starts + lengths - np.maximum(tails, 1)])[is_framed]
        documents.added[is_framed] = np.where(tokens.trained[ends], TRAINED, UNTRAINED)
        if special.stop is not None:  # what has a prompt is an answer
            is_answer = any_in(~tokens.trained, lengths) & (tails == 0)
            documents.added[is_answer & (documents.added[:, 1] == TRAINED), 1] = STOP
    rows = np.flatnonzero(tails)
    is_stop = ids[(starts + lengths - tails)[rows]] != last
    rows = rows[is_stop | (processor.is_exact & (tails[rows] > 1))]  # their own end stays, and they get no other
    documents.added[rows, 1], tails[rows] = ABSENT, 0
    if not (heads.any() or tails.any()):
        return documents
    return documents.trimmed(heads, lengths - heads - tails)
