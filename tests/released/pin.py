"""Writes golden states, and what the oracle needs to know of them. It adds what is missing, and changes nothing.

It was run with a checkout of each release in turn, the commits 770cdd0 (0.1) and e4c2325 (0.2):

    PYTHONPATH=checkout-0.1 python tests/released/pin.py
    PYTHONPATH=checkout-0.2 python tests/released/pin.py

It looks into release 0.2 to learn how large the windows are, so no later release can run it.
"""

import bz2
import gzip
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import corpora
import counted_cases
import oracle
import pyarrow as pa
import pyarrow.parquet as pq
from counted_cases import KEPT_FILES, STATES, VOCABULARY_SIZE
from jobs import END, Job, digest, steps, through_json

import streampack

NO_TRAINING_TEXT = ("c4-validation.0.jsonl", "strays/a.jsonl.gz", "strays/urls.txt")  # which 0.1 trained on


def write_kept_files():
    for name in filter(counted_cases.is_kept, counted_cases.rows()):
        if (path := KEPT_FILES / name).exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(counted_cases.table(name)), path, row_group_size=20)
        elif path.suffix == ".zst":
            path.write_bytes(pa.compress(counted_cases.content(name), "zstd", asbytes=True))
        else:
            path.write_bytes({".gz": gzip, ".bz2": bz2}[path.suffix].compress(counted_cases.content(name), 1))


def save(path, cases):
    lines = (f"{json.dumps(name)}: {json.dumps(case, separators=(',', ':'))}" for name, case in cases.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def train(job, state, handed, loader_at=Job.loader):
    """The state after a job. `handed` counts the words of the pass that it ends in."""
    states = []
    for seat in job.saved_on:
        loader = loader_at(replace(job, resumed_on=seat), state)
        for batch in islice(steps(loader), job.after):
            handed.clear() if batch is END else handed.update(oracle.words_of(job, [batch]))
        states.append(through_json(loader.state_dict()))
    return states if len(states) > 1 else states[0]


def packed_words(counts):
    return oracle.pack([counts[id] for id in range(VOCABULARY_SIZE)])


def begin_with_0_1(folder):
    saved = oracle.read(STATES)
    for name, run in counted_cases.begun_with_0_1(folder).items():
        if name not in saved:
            state = train(run.jobs[0], None, handed := Counter())
            saved[name] = {"state": state, "handed": packed_words(handed)}
    save(STATES, saved)


@contextmanager
def watching_windows():
    """Gives the tokens of each window that is built in this process, and its lane's cursors after it."""
    from streampack.stream.windows import WindowBuilder

    windows, build = [], WindowBuilder.build

    def watched(builder):
        built = build(builder)
        windows.append((built.window.bookmark, built.buffer.size, builder.cursors))
        return built

    with patch.object(WindowBuilder, "build", watched):
        yield windows


def facts_of(job, state, following, changes, spare_epochs=0):
    """What release 0.2 says of a state, and how it goes on from there."""
    from streampack.state.saving import read
    from streampack.stream.bookmarks import newest_before, next_block

    parts = list(map(read, oracle.parts_of(state)))
    run, slot, lanes = parts[0].run, parts[0].slot, parts[0].lanes or 1
    whole = oracle.on_all_lanes(job)
    has_all_lanes = whole.resumed_on == (0, 1)
    marks = sorted((mark for part in parts for mark in part.bookmarks), key=lambda mark: (-mark.phase, -mark.window))
    held = range(lanes) if has_all_lanes else {mark.lane for mark in marks}
    newest = {lane: newest_before((mark for mark in marks if mark.lane == lane), 2**62, lanes) for lane in held}
    last_phase = len(run.phases) - 1
    is_handed_over = any(mark and (mark.phase < last_phase or mark.needs_handover) for mark in newest.values())

    # Workers build their windows elsewhere, so those of a run from its start stand in.
    with watching_windows() as windows:
        loader = (
            whole.loader(state)
            if job.workers is None
            else replace(whole, workers=None).with_options(lanes=lanes).loader()
        )
        progress = {name: [each.tokens, round(each.epochs, 4)] for name, each in loader.progress().items()}
        list(islice(steps(loader), job.after + job.following if job.workers else 2 * oracle.STEPS_BEFORE_SAVING))
        loader.close()
    window = max(tokens for _, tokens, _ in windows)

    last_epochs = {}
    if job.settings["epochs"] is None and job.side != 1:
        for number, source in enumerate(loader.dataset.runtime.position_in(loader.state_dict()).run.spec.sources):
            epochs = [group.epoch for *_, each in windows if number < len(each) for group in each[number].groups]
            last_epochs[source.name] = source.most_epochs or 1 + max(epochs, default=0) + spare_epochs

    block_size, same = run.phases[-1].settings.block_size, []
    is_steady = run.rules == 2 and not is_handed_over and not changes
    if is_steady:
        same = following[: following.index(END) + 1] if END in following else following
        tokens = (parts[0].tokens_before or 0) + slot * block_size
        # A schedule cuts the windows before its step short.
        for threshold in run.phases[-1].thresholds[1:]:
            if threshold + 2 * lanes * window > tokens:
                left = threshold - 2 * lanes * window - tokens
                same = same[: max(0, left // (block_size * job.batch_size * job.resumed_on[1]))]
                is_steady &= left > 0
    unmarked = sum(next_block(slot, lane, lanes) for lane, mark in newest.items() if mark is None) * block_size
    return {
        "progress": progress if job.workers is None else None,
        "last_epochs": last_epochs,
        "two_windows": 2 * window * len(held) + unmarked,
        "is_exact": is_steady,
        "same_steps": len(same),
    }


def go_on_with_0_2(earlier, folder):
    """The earlier jobs read one copy of the files, and the job that resumes another."""
    saved, resumed = oracle.read(STATES), counted_cases.runs(folder)
    for name, run in counted_cases.runs(earlier).items():
        if "following" in (case := saved.get(name, {})):
            continue
        if not case and name.startswith("0.1"):
            sys.exit("Run this with release 0.1 first.")
        state, handed = case.get("state"), Counter(dict(enumerate(oracle.unpack(case["handed"]))) if case else {})
        for job in run.jobs[bool(case) :]:
            state = train(job, state, handed)
        job = resumed[name].resumed
        following = list(map(digest, islice(steps(job.loader(state)), job.following)))
        held_out = oracle.words_of(job, replace(job, side=1).loader()) if job.side == 0 else ()
        facts = facts_of(job, state, following, job.settings.get("allow_changes"), spare_epochs=1)
        facts["is_exact"] &= not run.later  # a paused source comes back with text that was read ahead
        saved[name] = {
            "state": state,
            "handed": packed_words(handed),
            "held_out": oracle.pack(sorted(held_out)),
            "following": following,
            **facts,
        }
        print(name, flush=True)
    save(STATES, saved)


def describe_older_states(folder):
    saved = oracle.read(oracle.OLDER_FACTS)
    for name, job in oracle.older_jobs(folder).items():
        if name in saved:
            continue
        state, following = (oracle.older_states()[name][key] for key in ("state", "following"))
        try:
            job.with_options(allow_changes=False).loader(state)
            changes = False
        except streampack.StateError:
            changes = True
        facts = facts_of(job, state, following, changes)
        loader = oracle.finishing(oracle.on_all_lanes(oracle.with_document_ids(job)), facts["last_epochs"]).loader(
            state
        )
        owed = oracle.documents_of(job, loader)
        for id in list(owed) if name.startswith("format1_deep: misread") else ():
            if loader.dataset.locate(id).file.endswith(NO_TRAINING_TEXT):
                del owed[id]
        dropped = loader.stats.dropped_tokens if oracle.makes_pairs(job) else 0
        saved[name] = {**facts, "changes": changes, "dropped": dropped, "owed": oracle.pack_documents(owed)}
        print(name, flush=True)
        save(oracle.OLDER_FACTS, saved)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    write_kept_files()
    with tempfile.TemporaryDirectory(prefix="corpus") as scratch:
        earlier = counted_cases.write(Path(scratch, "earlier"), with_deleted=True)
        if streampack.__version__.startswith("0.1"):
            begin_with_0_1(earlier)
        else:
            go_on_with_0_2(earlier, counted_cases.write(Path(scratch, "now")))
            Path(scratch, "older").mkdir()
            describe_older_states(corpora.write(Path(scratch, "older")))
