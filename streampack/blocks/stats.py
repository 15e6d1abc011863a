"""What a loader counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SourceStats:
    """One rank's counts for one source."""

    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    passes: int = 0  # how often the whole run has been through all of it
    targets: int = 0
    filtered_rows: int = 0


@dataclass
class Stats:
    """One rank's counts since its loader was made. Those of the ranks, and of a run's jobs, add up to the whole.

    Blocks, tokens, targets and padding count as batches are handed out. What reading finds counts a window at
    a time, with the window's first block.
    """

    blocks: int = 0
    tokens: int = 0  # positions that are not padding
    targets: int = 0  # terms of the language-modelling loss
    padding: int = 0  # filler included
    documents: int = 0
    bytes: int = 0  # of text, in UTF-8
    skipped_rows: int = 0  # null or blank
    bad_rows: int = 0  # skipped under on_error="skip"
    repaired_rows: int = 0  # had a lone surrogate
    inexact_cuts: int = 0  # of long documents, where the tokens may differ from those of the whole
    dropped_tokens: int = 0  # by the recipe for sentence pairs, or of examples that are longer than a block
    wait_seconds: float = 0.0  # that the training loop spent getting its batches
    sources: dict[str, SourceStats] = field(default_factory=dict)
    repeated_tokens: int = 0  # at most so many came a second time, because a file was removed or replaced
    damaged_files: list[str] = field(default_factory=list)  # given up on under on_error="skip-file"
    dropped_documents: int = 0  # examples that are longer than a block
    truncated_documents: int = 0  # the same, and rows beyond a source's `max_characters`
    blocks_without_targets: int = 0  # causal ones that hold text, mostly because a loss mask leaves all of it out
    repetitive_blocks: int = 0  # that lost their labels under skip_repetition=True
    skipped_blocks: int = 0  # that `skip` has moved past
    held_out_copies: int = 0  # rows that are left out because a held-out row has the same text
    filtered_rows: int = 0  # that a source's filter has left out

    def count(self, tallies: Mapping[str, float]) -> None:
        for name, count in tallies.items():
            setattr(self, name, getattr(self, name) + count)

    def add(self, other: "Stats", times: int = 1) -> None:
        """Add what reading a window has found. A source's tokens count only as their blocks are handed out."""
        self.count({name: times * count for name, count in vars(other).items() if isinstance(count, int | float)})
        self.damaged_files += [label for label in other.damaged_files if label not in self.damaged_files]
        for name, theirs in other.sources.items():
            ours = self.sources.setdefault(name, SourceStats())
            ours.documents += times * theirs.documents
            ours.bytes += times * theirs.bytes
            ours.filtered_rows += times * theirs.filtered_rows

    def frozen(self, passes: Mapping[str, int]) -> "Stats":
        """A copy, with each source's passes."""
        sources = {
            name: FrozenSourceStats(**vars(self.sources.get(name, SourceStats())) | {"passes": passes.get(name, 0)})
            for name in {**self.sources, **passes}
        }
        copied: dict[str, Any] = {"sources": sources, "damaged_files": list(self.damaged_files)}
        return FrozenStats(**vars(self) | copied)


class _Frozen:
    """For a copy of a loader's counts, on which an assignment would change nothing that the loader reports."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) or name not in Stats.__annotations__ | SourceStats.__annotations__:
            raise AttributeError(
                f"These counts are a copy, so setting {name} would have no effect. To count from here on, keep the "
                "copy and subtract it from a later one."
            )
        super().__setattr__(name, value)


class FrozenSourceStats(_Frozen, SourceStats):
    """As users get them."""


class FrozenStats(_Frozen, Stats):
    """As users get them."""


@dataclass(frozen=True)
class SourceProgress:
    """How much of one source the whole run has had: all its ranks, jobs and passes."""

    tokens: int
    epochs: float
