"""What a state says, in a form that does not depend on its schema."""

import json
from dataclasses import dataclass
from typing import Any

import xxhash

from ..stream.bookmarks import Bookmark
from ..stream.spec import SourceSpec, StreamSpec

FUNCTION = "<function>"  # a function has no stable identity; what it does shows in the windows' checksums


@dataclass(frozen=True)
class Settings:
    """What a state must agree on. Isolation and extras only change how a block is presented, so they may differ."""

    tokenizer: str
    separators: list[int | None]
    block_size: int
    objective: str
    objective_options: dict[str, Any]
    packing: str
    shuffle: bool
    seed: int
    epochs: int | None
    buffer_bytes: int
    rules: int


@dataclass(frozen=True)
class SourceRecord:
    """The same for one source. `on_error` may differ: skipping is the way past the row that stopped a run."""

    name: str
    files: str  # in words
    digest: str
    revision: str | None
    weight: float
    text: str
    sample_by: str
    encoding: str | None
    quoted: bool
    sequential: bool
    open_files: int | None


@dataclass(frozen=True)
class SavedState:
    """A position, with a description of the stream that it belongs to."""

    settings: Settings
    sources: list[SourceRecord]
    lanes: int | None
    pass_number: int
    slot: int
    worker: tuple[int, int] | None
    bookmarks: tuple[Bookmark, ...]


def seal(*values: Any) -> int:
    """A checksum of 48 bits, which any JSON reader keeps exactly."""
    return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode()) >> 16


def settings_of(spec: StreamSpec) -> Settings:
    special, objective, order = spec.stages.packer.special, spec.objective, spec.order
    return Settings(
        spec.tokenizer.digest,
        [special.before, special.after, *special.head, *special.tail],
        spec.blocks.block_size,
        objective.name,
        {name: plain(getattr(objective, name)) for name in objective.saved_options},
        spec.blocks.packing,
        order.shuffle,
        order.seed,
        order.epochs,
        order.buffer_bytes,
        order.rules.number,
    )


def record_of(spec: SourceSpec) -> SourceRecord:
    corpus, source = spec.corpus, spec.corpus.source
    return SourceRecord(
        spec.name,
        corpus.identity.summary,
        corpus.identity.digest,
        corpus.revision,
        spec.weight,
        plain(corpus.options.text),
        corpus.options.sample_by,
        source.encoding,
        source.quoted is not False,
        source.sequential,
        source.open_files,
    )


def plain(value: Any) -> Any:
    return FUNCTION if callable(value) else value.item() if hasattr(value, "item") else value
