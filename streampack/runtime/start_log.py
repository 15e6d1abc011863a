"""The few lines that a run logs at its start: what it reads, what a block is like, and where it begins."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from .._util.printing import counted, in_units
from ..blocks.spec import StreamSpec
from ..config import ListedSource
from ..errors import escaped, logger
from ..state.run import Position
from ..storage.retries import redact
from . import cluster
from .helpers import Helpers, loaded_engine
from .signals import shared_zeros

_logger = logger.getChild("start")
_MOST_SOURCES, _MOST_REASONS, _MOST_FILES = 6, 4, 2
_HAS_BEGUN, _HAS_LOADED = range(2)


class StartLog:
    """One dataset's. What it has said is in shared memory, since each epoch's DataLoader workers have new copies.

    It says only what is known already, so it never waits for the storage or the engine.
    """

    def __init__(self) -> None:
        self._shared = shared_zeros(2, torch.bool)
        self._awaited: StreamSpec | None = None  # whose engine is known once its first batch is there
        self._is_silenced = False  # in the parent of a spawned worker, whose own logging is as new

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_awaited": None, "_is_silenced": self._is_silenced or not _is_wanted()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    def note_load(self) -> None:
        self._shared[_HAS_LOADED] = True

    def begin(self, position: Position) -> None:
        """On the first consumer, as it begins to read for training. After a look at the data, a resume adds a line."""
        has_begun, has_loaded = self._shared.tolist()
        if (has_begun and not has_loaded) or cluster.find_rank()[0] or self._is_silenced or not _is_wanted():
            return
        self._shared[_HAS_BEGUN], self._shared[_HAS_LOADED] = True, False
        if not has_begun:
            self._awaited = position.run.spec
            for line in (*_of_sources(position.run.request.sources), *_of_blocks(position.run.spec)):
                _log(line)
        _log(_of_position(position))

    def note_batch(self, helpers: Helpers | None) -> None:
        if self._awaited:
            spec, self._awaited = self._awaited, None
            if engine := helpers.engine if helpers else loaded_engine(spec):
                _log(f"the engine that tokenizes is {engine}" + ", in a helper process" * bool(helpers))


def _is_wanted() -> bool:
    """Python hides INFO by default. These lines show all the same, unless the program has chosen a level."""
    is_unchosen = not (_logger.level or logger.level) and logging.root.level == logging.WARNING
    return _logger.isEnabledFor(logging.INFO) or (is_unchosen and logging.root.manager.disable < logging.INFO)


def _log(line: str) -> None:
    record = _logger.makeRecord(_logger.name, logging.INFO, __file__, 0, "streampack: %s", (escaped(line),), None)
    if _logger.hasHandlers():
        _logger.handle(record)
    elif logging.lastResort:
        logging.lastResort.handle(record)


def _of_sources(sources: list[ListedSource]) -> Iterator[str]:
    for listed in sources[:_MOST_SOURCES]:
        name, weights = redact(listed.name), " then ".join(f"{weight:.1%}" for weight in listed.weights[:3])
        if (corpus := listed.corpus) is None:
            yield f"{name} is not read, as its weight is 0"
            continue
        size = f" of {in_units(corpus.stored_bytes or 0)}" * corpus.is_sized
        found = f"found {counted(len(corpus.listing.files), 'file')}{size}: " if corpus.listing else "reading "
        share = f"{name} ({weights}{' and so on' * (len(listed.weights) > 3)}): " * (len(sources) > 1)
        kept = f", keeping the rows where {listed.options.filter}" if listed.options.filter else ""
        side = f", without the rows of {listed.options.side.describe()}" if listed.options.side else ""
        yield f"{share}{found}{corpus.label}{kept}{side}"
    if len(sources) > _MOST_SOURCES:
        yield f"and {counted(len(sources) - _MOST_SOURCES, 'more source')}, which print(dataset) lists"
    listings = {id(one.corpus.listing): one.corpus.listing for one in sources if one.corpus and one.corpus.listing}
    left_out = [listing.left_out for listing in listings.values()]
    reasons = Counter(reason for own in left_out for reason in own.values())
    for reason, count in reasons.most_common(_MOST_REASONS):
        files = islice((file for own in left_out for file, why in own.items() if why == reason), _MOST_FILES)
        more = f" and {count - _MOST_FILES:,} more" * (count > _MOST_FILES)
        yield f"left out {counted(count, 'file')} as {reason}: {', '.join(file.label for file in files)}{more}"
    if rest := sum(count for _, count in reasons.most_common()[_MOST_REASONS:]):
        yield f"left out {counted(rest, 'more file')} for other reasons, which `streampack inspect` lists"


def _of_blocks(spec: StreamSpec) -> Iterator[str]:
    def token(id: int) -> str:
        return f"{spec.tokenizer.decode([id])!r} (id {id})"

    special, blocks = spec.stages.packer.special, spec.blocks
    unit = "block" if special.head else "document"
    marks = [] if special.first is None else [f"each {unit} begins with {token(special.first)}"]
    marks.append("documents have no separator" if special.last is None else f"the separator is {token(special.last)}")
    yield "; ".join([f"blocks of {blocks.block_size:,} tokens ({spec.objective.name}, {blocks.packing})", *marks])
    if blocks.isolate:
        yield f"documents are isolated from each other, with isolate={blocks.isolate!r}"
    elif blocks.packing == "none":
        yield "documents need no isolation, as each has its own blocks"
    else:
        yield "documents are not isolated, so a token can attend to the other documents in its block"


def _of_position(position: Position) -> str:
    if not position.slot:
        return "starting from the beginning" + f" of pass {position.pass_number}" * bool(position.pass_number)
    tokens = position.run.spec.tokens_in(position.slot)
    return f"resuming pass {position.pass_number} after {counted(position.slot, 'block')} ({tokens:,} tokens)"
