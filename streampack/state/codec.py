"""From a `SavedState` to the dict that users save, and back.

torch.distributed.checkpoint loads a checkpoint into the keys of a fresh state, and would look into a dict in a list. So
the keys are the same in every format, and the records are strings of compressed JSON:

    version, pass, slot, lanes, worker    the position
    settings, sources                     a summary for people to read
    seal                                  [a checksum of all but the bookmarks, a `_Header`, the `RunRecord`]
    bookmarks                             for each lane: [its bookmarks, a checksum]

That library may also take each key from another rank, which is why each lane has a checksum of its own.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby, repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from .. import __version__
from .._util.packed_json import checksum, pack, unpack
from ..errors import StateError
from ..order.bookmarks import Bookmark
from ..storage import compression
from . import migrations, validity
from .records import GroupRecord, History, RunRecord, SavedState, SpecRecord
from .run import Position

VERSION = 3
STATE_FILE = "streampack_state.json"  # in a checkpoint folder
BATCH_FILE = "streampack_batch.json"  # beside it
_POSITION_KEYS = ("version", "pass", "slot", "lanes", "worker")
KEYS = (*_POSITION_KEYS, "settings", "sources", "seal", "bookmarks")
# zstd's dictionary for the records, without which their names would take more room than their values. It is part of
# the format, so it stays as it is even if a field is added or renamed.
_PRIMER = (
    b'{"first_parts":1,"specs":[{"settings":{"tokenizer":"","separators":[null,0],"block_size":1,"objective":"clm",'
    b'"objective_options":{"shift":false},"packing":"concat","shuffle":true,"seed":0,"epochs":1,"buffer_bytes":8,'
    b'"side":null,"base_tokenizer":"","stop":null},"sources":[{"name":"source0","files":"1 files of 1 bytes",'
    b'"digest":"","revision":null,"weights":[1.0],"options":{"text":"text","sample_by":"document"},'
    b'"groups":[{"first_part":0,"part_count":1,"plan":"KLUv/W","count":{"pass_number":0,"epochs":0},"repeats":[0,0],'
    b'"rotation":null,"fingerprints":["s"]}],"root":"/","most_epochs":null,"removed":[],"processor":null,"facts":{},'
    b'"parses":false,"portion":null}],"thresholds":[0],"first_slot":0,"gone":[],"idle":[],"idle_digests":{}}]}'
    b'{"release":"0.3.0 with isal 1, zstd 1, reads of 262144",'
    b'"tokens_before":0,"history":{}}[{"lane":0,"window":1,"phase":0,"first_block":1,'
    b'"cursors":[{"groups":[{"epoch":1,"opened":32,"open":[{"position":0},{"position":0,"ordinal":1,"progress":1}]}],'
    b'"tokens":1,"bytes":1,"leftover":[{"group":0,"epoch":0,"segment":{"part":0,"number":0,"low":0,"high":4294967296,'
    b'"key":null,"turn":0.0},"phase":0,"steps":[1],"spans":[[1,-1]]}],"held":[{"group":0,"epoch":0,"segment":{"part":'
    b'}],"cursors_block":1,"leftover":1,'
    b'"checksum":1,"blocks":1,"layout":1,"before":[{"tokens":1,"epochs":1}],"after":[{"tokens":1,"epochs":1}],'
    b'"leftover_sources":[0]},{"lane":0,"window":'
)


class _Header(msgspec.Struct):
    """What changes from step to step, and has no key of its own."""

    release: str
    tokens_before: int | None
    history: History


class _Written(NamedTuple):
    """The parts of a state that seldom change from step to step."""

    summary: str  # as JSON
    run: str
    checksum: int
    lanes: dict[int, tuple[list[Bookmark], str]]  # each one's bookmarks as they were last saved


_written: WeakKeyDictionary[RunRecord, _Written] = WeakKeyDictionary()


def this_release() -> str:
    """With what else decides the order: the pace at which a compressed file is read depends on its decompressor."""
    return f"{__version__} with {compression.describe_decompressors()}"


def save(position: Position) -> dict[str, Any]:
    record = position.run.record
    if (written := _written.get(record)) is None:
        summary = json.loads(text := json.dumps(_summary(record.specs[-1])))
        # The last spec has every group that the earlier ones have, so a list of files is saved once.
        earlier = (with_plans(spec, None) for spec in record.specs[:-1])
        run = pack(replace(record, specs=(*earlier, record.specs[-1])), _PRIMER)
        written = _written[record] = _Written(text, run, checksum(summary["settings"], summary["sources"], run), {})
    where = VERSION, position.pass_number, position.slot, position.lanes, position.worker and list(position.worker)
    header = pack(_Header(this_release(), position.tokens_before, position.history), _PRIMER)
    lanes = []
    for lane, group in groupby(position.bookmarks, lambda mark: mark.lane):
        marks, last = list(group), written.lanes.get(lane)
        written.lanes[lane] = last = last if last and last[0] == marks else (marks, write_bookmarks(marks))
        lanes.append(last[1])
    return {
        **dict(zip(_POSITION_KEYS, where, strict=True)),
        **json.loads(written.summary),
        "seal": [checksum(where, header, written.checksum), header, written.run],
        "bookmarks": [[text, checksum(position.pass_number, position.lanes, [text])] for text in lanes],
    }


def read(state: Any) -> SavedState:
    """A state of any format. Raises StateError unless it is one, and whole."""
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise StateError("This is not a streampack state. Pass what state_dict() returned.")
    if state["version"] > VERSION:
        raise StateError(
            f"This state has format {state['version']}, from a newer streampack; this one reads up to {VERSION}. "
            "Upgrade streampack."
        )
    if not _is_intact(state):
        raise StateError("This state is corrupt: it does not match its checksum. Use an earlier checkpoint.")
    with validity.parsing():
        validity.check(saved := migrations.read(state) if state["version"] < VERSION else _decoded(state))
    return saved


def _decoded(state: Mapping[str, Any]) -> SavedState:
    header, run = unpack(state["seal"][1], _Header, _PRIMER), unpack(state["seal"][2], RunRecord, _PRIMER)
    return SavedState(
        replace(run, specs=tuple(with_plans(spec, run.specs[-1]) for spec in run.specs)),
        state["lanes"],
        state["pass"],
        header.tokens_before,
        state["slot"],
        state["worker"] and tuple(state["worker"]),
        tuple(mark for marks, _ in state["bookmarks"] for mark in read_bookmarks(marks)),
        header.history,
        header.release,
    )


def write_bookmarks(bookmarks: Iterable[Bookmark]) -> str:
    return pack(list(bookmarks), _PRIMER)


def read_bookmarks(text: str) -> list[Bookmark]:
    marks: list[Bookmark] = unpack(text, list[Bookmark], _PRIMER)
    return marks


def with_plans(spec: SpecRecord, later: SpecRecord | None) -> SpecRecord:
    """With the plans and fingerprints that its groups have in a later spec, or with none."""
    sources = []
    for number, source in enumerate(spec.sources):
        pairs = zip(source.groups, later.sources[number].groups if later else repeat(GroupRecord(0, 0)), strict=False)
        groups = tuple(replace(group, plan=other.plan, fingerprints=other.fingerprints) for group, other in pairs)
        sources.append(replace(source, groups=groups))
    return replace(spec, sources=tuple(sources))


def digest(run: RunRecord) -> int:
    """Equal on ranks that read the same run, wherever each has its copy of the files."""
    specs = msgspec.to_builtins(
        [with_plans(replace(spec, idle=(), idle_digests={}), None) for spec in run.specs], order="deterministic"
    )
    for source in (source for spec in specs for source in spec["sources"]):
        source.pop("root", None)
        for group in source["groups"]:
            group["repeats"] = group.get("repeats", [0])[0]  # their end goes by the bookmarks, and only into counts
    return checksum(specs)


def _is_intact(state: Mapping[str, Any]) -> bool:
    try:
        if state["version"] < VERSION:
            is_sealed = migrations.is_sealed(state)
        else:
            seal, header, run = state["seal"]
            where = [state[key] for key in _POSITION_KEYS]
            is_sealed = seal == checksum(where, header, checksum(state["settings"], state["sources"], run))
        marks = state["bookmarks"]
        return is_sealed and all(mark[-1] == checksum(state["pass"], state["lanes"], mark[:-1]) for mark in marks)
    except (LookupError, TypeError, ValueError, RecursionError):
        return False


def _summary(spec: SpecRecord) -> dict[str, Any]:
    settings, sources = spec.settings, spec.sources
    names = ("tokenizer", "block_size", "packing", "shuffle", "seed", "epochs", "buffer_bytes", "separators")
    options = ("text", "sample_by", "encoding", "sequential", "open_files")
    return {
        "settings": {
            **{name: getattr(settings, name) for name in names},
            "objective": [settings.objective, *settings.objective_options.items()],
        },
        "sources": {
            **{name: [getattr(one, name) for one in sources] for name in ("name", "files", "digest", "revision")},
            "weight": [one.weights[0] if len(one.weights) == 1 else one.weights for one in sources],
            **{name: [getattr(one.options, name) for one in sources] for name in options},
            "quoted": [],  # only a place for the value that an older checkpoint has under this key
        },
    }
