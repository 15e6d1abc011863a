"""Format 2, of release 0.2. `settings` and `sources` describe the last spec, which it calls a phase, and `seal` is

    [checksum, [tokens trained before this pass, the history ...], the rest of the run as JSON, each plan of files ...]

An entry of `bookmarks` is [some bookmarks as lists of integers, packed; a checksum]. With `rules: 1`, the run began
with release 0.1, and has gone on reading as that did.
"""

import base64
import csv
import json
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain, groupby, islice, pairwise
from typing import Any

from msgspec.structs import replace

from ..._util import limits
from ..._util.packed_json import check_state_size, checksum
from ...blocks.spec import EpochCount
from ...corpus.corpus import FilePlan
from ...corpus.segments import SegmentCursor
from ...errors import warn_once
from ...formats.options import Side, TextPlan
from ...order.bookmarks import Bookmark, Cursor, GroupCursor, Tally, next_block
from ..records import GroupRecord, History, Jump, RowOptions, RunRecord, SavedState, Settings, SourceRecord, SpecRecord
from ..snapshot import pack_plan, saved_csv_options


def is_sealed(state: Mapping[str, Any]) -> bool:
    seal, past, *rest = state["seal"]
    where = [state[key] for key in ("version", "pass", "slot", "lanes", "worker")]
    return bool(seal == checksum(where, past, checksum(state["settings"], state["sources"], rest)))


def migrate(state: Mapping[str, Any]) -> SavedState:
    _, (tokens_before, tokens, jumps, changed_in, closes_gaps), text, *packed_plans = state["seal"]
    run, slot, lanes = json.loads(text), state["slot"], state["lanes"]
    run["phases"][-1] |= {"settings": state["settings"], "sources": state["sources"]}
    plans = [
        pack_plan(FilePlan._make([*fields, dict(surveyed), TextPlan()]))
        for *fields, surveyed in map(_unpack, packed_plans)
    ]
    # All lanes must deal an epoch's segments alike, and they may be in different epochs. So the way in which 0.1 dealt
    # them holds until the pass ends.
    rotation = max(16, 32 // lanes) if run["rules"] == 1 and slot else None
    specs = tuple(_spec(phase, plans, rotation) for phase in run["phases"])
    marks = sorted(
        (_bookmark(integers, specs) for entry in state["bookmarks"] for integers in _unpack(entry[0])),
        key=lambda pair: (pair[1].lane, pair[0], pair[1].window),
    )
    by_lane = (list(pairs) for _, pairs in groupby(marks, lambda pair: pair[1].lane))
    past = tuple(tokens), tuple(Jump(*jump) for jump in jumps), changed_in
    return SavedState(
        # Any window that names a control token differs. The others stay the same, and so nothing repeats.
        RunRecord(run["first_parts"], specs, foreign_slots=slot, unspread_slots=slot),
        lanes,
        state["pass"],
        tokens_before,
        slot,
        state["worker"] and tuple(state["worker"]),
        tuple(mark for pairs in by_lane for mark in _of_lane(pairs, specs, slot, lanes)),
        History(*past, closes_gaps=closes_gaps, keeps_gaps=True, workers_take_turns=bool(state["worker"])),
        release=f"0.{run['rules']}",
    )


def _unpack(packed: Any) -> Any:
    if not isinstance(packed, str):
        return packed
    check_state_size(len(text := zlib.decompressobj().decompress(base64.b64decode(packed), limits.STATE_BYTES + 1)))
    return json.loads(text)


def _spec(phase: Mapping[str, Any], plans: list[str], rotation: int | None) -> SpecRecord:
    sources = []
    for number, more in enumerate(phase["more"]):
        row, options = {key: values[number] for key, values in phase["sources"].items()}, dict(more["options"])
        options.pop("side", None)
        processor, facts = options.pop("processor", None), options.pop("facts", {})
        if processor and processor["name"] == "chat":
            processor = {**processor, "may_drop": None}
        if processor and processor.get("too_long") == "split":  # the default then, so it may not be the user's choice
            del processor["too_long"]
        quoting = {} if row["quoted"] else {"quoting": csv.QUOTE_NONE}
        options["csv_options"] = saved_csv_options(quoting | options.get("csv_options", {}))
        options |= {name: row[name] for name in ("text", "sample_by", "encoding", "open_files")}
        options["sequential"] = bool(row["sequential"])  # these releases saved what they were given, such as 1
        groups = tuple(
            GroupRecord(
                start,
                stop - start,
                None if plan is None else plans[plan],
                EpochCount(*count),
                (first, end),
                rotation,
            )
            for start, stop, plan, *count, first, end in more["groups"]
        )
        weights = tuple(row["weight"]) if isinstance(row["weight"], list) else (row["weight"],)
        identity = str(row["name"]), row["files"], row["digest"], row["revision"]
        rest: Any = more["root"], more["most_epochs"], _members(more["removed"]), processor, facts
        sources.append(SourceRecord(*identity, weights, RowOptions(**options), groups, *rest))
    (objective, *objective_options), side = phase["settings"]["objective"], phase["more"][0]["options"].get("side")
    settings = {
        **phase["settings"],
        "separators": tuple(id if id is None else int(id) for id in phase["settings"]["separators"]),
        "shuffle": bool(phase["settings"]["shuffle"]),
        "objective": objective,
        "objective_options": dict(objective_options),
        "side": side and Side(side[0], side[1], left_out=tuple(map(str, phase["idle"]))),
    }
    thresholds, gone, idle = tuple(phase["thresholds"]), _members(phase["gone"]), tuple(map(str, phase["idle"]))
    return SpecRecord(Settings(**settings), tuple(sources), thresholds, phase["first_slot"], gone, idle)


def _members(ranges: list[list[int]]) -> frozenset[int]:
    check_state_size(64 * sum(max(0, stop - start) for start, stop in ranges))
    return frozenset(chain.from_iterable(range(start, stop) for start, stop in ranges))


def _bookmark(integers: list[int], specs: tuple[SpecRecord, ...]) -> tuple[int, Bookmark]:
    """With the number of its spec, in which its window is counted."""
    lane, window, first_block, leftover, tokens_checksum, cursors_block, spec, blocks, tallies, count = integers[:10]
    rest = iter(integers[10:])
    before, after = (tuple(Tally(next(rest), next(rest)) for _ in range(tallies)) for _ in range(2))
    steps, cursors = zip(*(_cursor(rest) for _ in range(count)), strict=True)
    step = max(0, *(step for number, step in enumerate(steps) if specs[spec].reads(number)))
    phase = sum(len(earlier.thresholds) for earlier in specs[:spec]) + step
    return spec, Bookmark(
        lane, window, phase, first_block, cursors, cursors_block, leftover, tokens_checksum, blocks, None, before, after
    )


def _cursor(rest: Iterator[int]) -> tuple[int, Cursor]:
    """With the step of the weight schedule in which it has counted, or -1."""
    step, tokens, size, count = islice(rest, 4)
    groups = []
    for _ in range(count):
        epoch, opened, origin, segments = islice(rest, 4)
        open = tuple(SegmentCursor(next(rest), next(rest), next(rest)) for _ in range(segments))
        groups.append(GroupCursor(epoch, opened, open, origin))
    return step, Cursor(tuple(groups), tokens=None if step < 0 else tokens, bytes=size)


def _of_lane(
    pairs: list[tuple[int, Bookmark]], specs: tuple[SpecRecord, ...], slot: int, lanes: int
) -> Iterator[Bookmark]:
    """Those of a lane's bookmarks, which come in order, that today's code can use.

    After a change, 0.2 made a window of the text that it had read ahead. That window and the next cannot be built any
    more, but the one before the change can. So the lane goes on from there, and repeats what it has had since.
    """
    newest = pairs[-1][1]
    usable = [(spec, mark) for spec, mark in pairs if not spec or mark.window - bool(mark.leftover)]
    if not usable or usable[-1][1].cursors_block < newest.cursors_block:
        usable = [(pairs[-1][0], replace(newest, checksum=None))]
    (spec, mark), block = usable[-1], next_block(slot, newest.lane, lanes)
    if mark.first_block != newest.first_block:
        mark = replace(mark, before=newest.tallies_at(block), after=newest.tallies_at(block))
    yield from (older for number, older in usable[:-1] if number == spec)

    # The cursor of a paused source stands before its last window, so that window comes again if the source does.
    cursors, edges = list(mark.cursors), [next_block(each.first_slot, mark.lane, lanes) for each in specs]
    for number, cursor in enumerate(mark.cursors):
        read_in = [at for at in range(spec + 1) if specs[at].reads(number)]
        if last := [earlier for at, earlier in pairs if read_in and at <= read_in[-1] < spec]:
            spans = zip(pairwise(edges[: read_in[-1] + 2]), specs, strict=False)
            first = last[-1].cursors_block
            tokens = sum(max(0, end - max(start, first)) * each.settings.block_size for (start, end), each in spans)
            cursors[number] = replace(cursor, repeated_tokens=tokens)
            warn_once(
                f"if the source {specs[-1].sources[number].name} comes back in this pass, some of its text will be "
                "trained on twice, because the state is from streampack 0.2. That is at most two windows for each "
                "lane, and stats.repeated_tokens counts them. Nothing is lost."
            )
    yield replace(mark, cursors=tuple(cursors))
