"""What a loader counts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SourceStats:
    """One rank's counts for one source.

    Attributes:
        documents: The documents read.
        bytes: Their text, in UTF-8.
        tokens: The tokens handed out in batches.
        passes: How often the whole run has been through all of it.
        targets: The tokens that the model had to predict.
        filtered_rows: The rows that its filters have left out.
    """

    documents: int = 0
    bytes: int = 0
    tokens: int = 0
    passes: int = 0
    targets: int = 0
    filtered_rows: int = 0


@dataclass
class Stats:
    """One rank's counts since its loader was made. Those of the ranks, and of a run's jobs, add up to the whole.

    Blocks, tokens, targets and padding count as batches are handed out. What reading finds counts a window at a time,
    with the window's first block.

    Attributes:
        blocks: The blocks handed out.
        tokens: Their positions that are not padding.
        targets: The tokens that the model had to predict.
        padding: The other positions.
        documents: The documents read.
        bytes: Their text, in UTF-8. A token from a token file counts as 4 bytes.
        skipped_rows: Rows that were null or blank, or had nothing to learn.
        bad_rows: Rows that could not be read, under on_error="skip".
        repaired_rows: Rows with half of a Unicode surrogate pair, which became U+FFFD.
        inexact_cuts: Cuts in long documents where the tokens may differ from those of the whole.
        dropped_tokens: Tokens lost to shortening sentence pairs or conversations, or replaced for a batch with no
            target.
        wait_seconds: The time that the training loop spent getting its batches.
        sources: A `SourceStats` for each source's name.
        repeated_tokens: At most so many came a second time: after a file was removed or replaced, after an upgrade, or
            in a batch that had no other target.
        damaged_files: The files given up on under on_error="skip-file".
        dropped_documents: Conversations and the like that were left out for being longer than a block.
        truncated_documents: Those that were cut short instead, and rows beyond a source's `max_characters`.
        blocks_without_targets: Causal blocks that hold text, but nothing to predict.
        repetitive_blocks: Blocks that lost their labels under skip_repetition=True.
        skipped_blocks: Blocks that `skip` has moved past.
        held_out_copies: Rows left out because a held-out row has the same text.
        filtered_rows: Rows that a source's filters have left out.
    """

    blocks: int = 0
    tokens: int = 0
    targets: int = 0
    padding: int = 0
    documents: int = 0
    bytes: int = 0
    skipped_rows: int = 0
    bad_rows: int = 0
    repaired_rows: int = 0
    inexact_cuts: int = 0
    dropped_tokens: int = 0
    wait_seconds: float = 0.0
    sources: dict[str, SourceStats] = field(default_factory=dict)
    repeated_tokens: int = 0
    damaged_files: list[str] = field(default_factory=list)
    dropped_documents: int = 0
    truncated_documents: int = 0
    blocks_without_targets: int = 0
    repetitive_blocks: int = 0
    skipped_blocks: int = 0
    held_out_copies: int = 0
    filtered_rows: int = 0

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
    """How much of one source the whole run has had: all its ranks, jobs and passes.

    Attributes:
        tokens: The tokens handed out.
        epochs: How often the source has been read, going by its stored bytes.
    """

    tokens: int
    epochs: float
