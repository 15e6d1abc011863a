"""From chunks of rows to tokenized documents, on the tokenizer threads."""

from concurrent.futures import Future
from itertools import chain
from typing import Any

import numpy as np

from .._util.threads import report
from ..errors import StreamPackError
from ..packing.documents import Documents
from ..tokenization.pieces import Piece
from .markers import without_own_markers
from .resources import Resources
from .segments import RowChunk
from .spec import StreamSpec

Chunks = list[RowChunk]


class TokenizingQueue:
    """Gathers chunks into jobs of a size that suits the engine, and tokenizes those while reading goes on."""

    def __init__(self, spec: StreamSpec, resources: Resources) -> None:
        self._spec, self._resources = spec, resources
        self._chunks: Chunks = []  # not yet part of a job
        self._weight = 0
        self._jobs: list[Future[Documents]] = []

    def add(self, chunk: RowChunk) -> None:
        self._chunks.append(chunk)
        self._weight += chunk.weight
        if self._weight >= self._spec.encoder.engine.job_bytes:
            self._submit()

    def finish(self) -> list[Documents]:
        """The documents of all the chunks added since the last call, in order."""
        if self._chunks:
            self._submit()
        report("tokenizing")
        jobs, self._jobs = self._jobs, []
        return [job.result() for job in jobs]

    def _submit(self) -> None:
        chunks, self._chunks, self._weight = self._chunks, [], 0
        if (threads := self._resources.threads) > 1:
            # With a fast engine, reading and packing keep one CPU busy; and each thread warms a cache of its own.
            self._resources.tokenizers.size = threads - self._spec.encoder.is_fast
            self._jobs.append(
                self._resources.tokenizers.submit(_encode, self._spec, chunks, _prepare(self._spec, chunks))
            )
        else:
            report("tokenizing")
            self._jobs.append(Future())
            self._jobs[-1].set_result(tokenize(self._spec, chunks))


def tokenize(spec: StreamSpec, chunks: Chunks) -> Documents:
    """The documents of these chunks, made on this thread."""
    return _encode(spec, chunks, _prepare(spec, chunks))


def _texts(chunks: Chunks) -> list[str]:
    return list(chain.from_iterable(chunk.texts for chunk in chunks))


def _prepare(spec: StreamSpec, chunks: Chunks) -> Any:
    return spec.stages.processor.prepare(_texts(chunks))


def _encode(spec: StreamSpec, chunks: Chunks, prepared: Any) -> Documents:
    texts = _texts(chunks)
    counts = np.array([len(chunk.texts) for chunk in chunks], np.int64)
    parts = np.repeat(np.array([chunk.part for chunk in chunks], np.int64), counts)
    places = np.fromiter(chain.from_iterable(chunk.places for chunk in chunks), np.int64, len(texts))
    ids = spec.ids.encode(parts, places)
    sources = np.repeat(np.array([chunk.source for chunk in chunks], np.int32), counts)
    opens, closes = np.ones((2, len(texts)), bool)
    first_places = places.copy()  # of each piece's document
    if Piece in set(map(type, texts)):
        for row, text in enumerate(texts):
            if isinstance(text, Piece):
                opens[row], closes[row] = not text.lead, text.is_last
                first_places[row] -= text.number
    tokens, mistaken = spec.stages.processor.encode(spec.encoder, prepared)
    if mistaken is not None:
        _, reader, place = spec.locate(int(ids[mistaken]))
        raise StreamPackError(
            f"{reader.describe(place)}: the engine {spec.encoder.engine.name} gave other ids than `tokenizers` "
            "does. Pass engine='tokenizers', and please report the text."
        )
    next_ids, origins = spec.ids.encode(parts, places + 1), spec.ids.encode(parts, first_places)
    return without_own_markers(spec, Documents(tokens, ids, next_ids, origins, sources, opens, closes))
