"""What a split needs of the running program."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info
from xxhash import xxh3_64_digest

from .._util.packed_json import pack, unpack
from .._util.threads import watched
from ..config import Request
from ..corpus.copies import MOST_BYTES, MOST_DOCUMENTS
from ..errors import DataError
from ..formats.options import Portion, Side
from ..state.run import ResumedRun, Run
from ..storage.sharing import is_shared
from . import cluster
from .signals import shared_zeros

NOTHING_POSTED = bytes(8)
_SPARE_BYTES = 256 << 10


class _Choice(NamedTuple):
    """All that a state decides about the held-out rows: which they are, and how they are tokenized."""

    side: Side
    portions: dict[str, Portion | None]  # these three go by the sources' names
    revisions: dict[str, str | None]  # a run stays at the commit that it began with
    parsed: list[str]


class SplitLink:
    """Tells the held-out datasets of a split which rows a state has held out, once its training side has loaded one.

    It is shared memory, because torchdata loads a state in a DataLoader's workers and their parent evaluates.
    """

    def __init__(self, request: Request) -> None:
        self._shared = shared_zeros(_SPARE_BYTES + 2 * len(_packed(request, {})), torch.uint8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def mark(self) -> bytes:
        """It changes with what is posted, and is `NOTHING_POSTED` at first."""
        return self._shared.numpy()[: len(NOTHING_POSTED)].tobytes()

    def post(self, run: Run) -> None:
        revisions = {source.name: source.revision for source in run.record.specs[-1].sources}
        data, memory, start = _packed(run.request, revisions) + b"\0", self._shared.numpy(), len(NOTHING_POSTED)
        memory[start : start + len(data)] = np.frombuffer(data, np.uint8)
        memory[:start] = np.frombuffer(xxh3_64_digest(data), np.uint8)

    def follow(self, request: Request) -> Request:
        """The very same request, if it has the rows that were posted."""
        data = self._shared.numpy()[len(NOTHING_POSTED) :].tobytes().partition(b"\0")[0]
        side, by_name, revisions, parsed = unpack(data, _Choice)
        portions = {listed.index: by_name[listed.name] for listed in request.sources}
        return request.with_parsed(parsed).with_held_out_rows_of(side, portions).at_revisions(revisions)


def _packed(request: Request, revisions: dict[str, str | None]) -> bytes:
    assert request.side is not None
    portions = {listed.name: listed.portion for listed in (*request.sources, *request.others)}
    parsed = [listed.name for listed in request.sources if listed.special_tokens == "parse"]
    return pack(_Choice(request.side, portions, revisions, parsed)).encode()


def read_held_out_early(run: Run) -> None:
    """A DataLoader's workers then inherit the result. Ranks that cannot yet share the work wait for their loop."""
    cluster.share_lookups()
    if is_shared() or cluster.find_rank()[1] == 1:
        with suppress(DataError):  # a state may yet leave that source out
            _read_held_out(run)


def prepare_loop(run: Run) -> None:
    """What is refused here could not be refused by `split`, since a state that is loaded later may allow it."""
    run.request.check_measured_sources()
    if not run.spec.sources:
        raise DataError("This dataset is empty: the run whose state was loaded holds out none of its rows.")
    if not _read_held_out(run) and not isinstance(run, ResumedRun):
        raise ValueError(
            f"This split holds out more than {MOST_DOCUMENTS:,} documents or {MOST_BYTES / 1e9:g} GB. That is too "
            "much to keep their copies out of training, and far more than an evaluation needs. Pass a number of tokens "
            "for each source, such as validation=5_000_000."
        )


def _read_held_out(run: Run) -> bool:
    """The ranks share the work, if they can reach each other. False if it is more than the limits allow."""
    if (texts := run.spec.held_out) is None:
        return True
    if not get_worker_info():
        cluster.share_lookups()
    rank, ranks = cluster.find_rank() if is_shared() and not get_worker_info() else (0, 1)
    return watched(lambda: texts.load(rank, ranks), "reading the held-out rows")
