"""The runs behind tests/golden/format3.json, which version 0.3.0 wrote. They read the files of `counted_cases`.

Run as a script with that version, it adds the states that are missing. Once it is released, never change one.
"""

import logging
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import islice
from math import ceil
from pathlib import Path
from unittest.mock import patch

import counted_cases
import oracle
import pin
from corpora import GOLDEN
from jobs import END, digest, steps

import streampack

RELEASE, STATES = "0.3.0", GOLDEN / "format3.json"
UPGRADED = ["0.1: endless mixture", "0.1: compressed shards", "0.2: endless mixture", "0.2: split, early"]


def runs(folder):
    """One that is named after an earlier release's state goes on from that."""
    parts, earlier = counted_cases.Parts(folder), counted_cases.runs(folder)
    job, run, source = parts.job, parts.run, parts.source
    found = {name: own for name, own in counted_cases.begun_with_0_2(folder).items() if not name.endswith(" ago")}
    filtered = [source("web", weight=3, filters=[("text", "not in", ["", "w0"])]), source("code", weight=1)]
    found |= {name: run(replace(earlier[name].resumed, after=2)) for name in UPGRADED}
    return found | {
        "chat": run(replace(found["chat"].resumed.with_options(block_size=32), after=5)),
        "chat, best-fit": run(found["chat, best-fit"].resumed.with_options(block_size=32)),
        "long rows are held back": run(job(source("code"), 9, block_size=4, buffer_bytes=40, lanes=1)),
        "filtered": run(job(filtered, 13)),
        "start tokens": run(job(source("web"), 13, bos=True, isolate="positions")),
    }


def loader_at(job, state):
    """Without stand-ins, which would spoil the count of words."""
    loader = job.loader(state)
    return loader.with_guarded_loss() if job.workers is None else loader


def _held_out_words(job, state):
    if job.side != 0:
        return ()
    train, validation = job.whole_dataset().split(validation=job.validation)
    train.load_state_dict(state)
    return oracle.words_of(job, job.loader_of(validation))


def _facts(job, state):
    """As in counted.json."""
    from streampack.blocks.windows import WindowBuilder

    sizes, build, lanes = [], WindowBuilder.build, job.settings["lanes"] or job.workers or 1

    def watched(builder):
        sizes.append((built := build(builder)).buffer.size)
        return built

    batches = islice(steps(loader_at(job, state)), job.following)
    following = [
        digest(own if own is END else {key: own[key] for key in own.keys() - {"use_cache"}}) for own in batches
    ]
    with patch.object(WindowBuilder, "build", watched):
        whole = oracle.on_all_lanes(job)
        loader = loader_at(*(whole, state) if job.workers is None else (replace(whole, workers=None), None))
        progress = {name: [each.tokens, round(each.epochs, 4)] for name, each in loader.progress().items()}
        list(islice(steps(loader), job.following))
        loader.close()
    is_endless = job.settings["epochs"] is None
    return {
        "held_out": oracle.pack(sorted(_held_out_words(job, state))),
        "following": following,
        "progress": progress if job.workers is None else None,
        "last_epochs": {name: ceil(epochs) + 3 for name, (_, epochs) in progress.items() if is_endless},
        "two_windows": 2 * max(sizes) * lanes,
    }


def _pin(earlier, folder):
    saved, resumed, older = oracle.read(STATES), runs(folder), oracle.read(counted_cases.STATES)
    for name, run in runs(earlier).items():
        if name not in saved:
            state, handed = None, Counter()
            if name in UPGRADED:
                state, handed = older[name]["state"], Counter(dict(enumerate(oracle.unpack(older[name]["handed"]))))
            for job in run.jobs:
                state = pin.train(job, state, handed, loader_at)
            saved[name] = {"state": state, "handed": pin.packed_words(handed), **_facts(resumed[name].resumed, state)}
    pin.save(STATES, saved)


if __name__ == "__main__":
    assert streampack.__version__ == RELEASE
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="corpus") as scratch:
        _pin(
            counted_cases.write(Path(scratch, "earlier"), with_deleted=True), counted_cases.write(Path(scratch, "now"))
        )
