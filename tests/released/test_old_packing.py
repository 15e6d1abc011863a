"""A run whose examples release 0.2 cut, or whose sentences it paired, goes on under today's rules."""

import json
from collections import Counter
from dataclasses import replace

import packing_cases
import pytest
from packing_cases import words_of

from streampack import Completion

SAVED = json.loads(packing_cases.STATES.read_text())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return packing_cases.cases(tmp_path_factory.mktemp("packing"))


def finish(job, rows, saved):
    """The words that never arrive, the blocks and the stats. Repeats must have been counted."""
    batches = list(loader := job.loader(saved["state"]))
    arrived, once = Counter(saved["handed"]) + words_of(batches), Counter(id for row in rows for id in row)
    assert (arrived - once).total() <= loader.stats.repeated_tokens
    return once - arrived, [set(ids) for batch in batches for ids in batch["input_ids"].tolist()], loader.stats


@pytest.mark.parametrize("name", [name for name in SAVED if name != "long completions"])
def test_nothing_is_lost_and_examples_are_whole_from_then_on(cases, name):
    job, rows = cases[name]
    lost, blocks, stats = finish(job, rows, SAVED[name])
    assert lost.total() <= (SAVED[name]["dropped"] + stats.dropped_tokens if "pairs" in name else 0)
    for row in rows[:80] if "pairs" not in name and "long" not in name else ():
        # A ready row that lacks only its first label is plain text, since many tools take that label off.
        is_plain = name == "ids and text" and len(row) // 3 == 1
        assert is_plain or all(block.issuperset(row) or block.isdisjoint(row) for block in blocks)


def test_long_examples_lose_only_their_ends_with_a_warning_or_nothing_if_the_user_says_so(cases, caplog):
    (job, rows), saved = cases["long completions"], SAVED["long completions"]
    lost, _, stats = finish(job, rows, saved)
    assert set() < lost.keys() <= {id for row in rows for id in row[31:]} and lost.total() <= stats.dropped_tokens
    assert "longer than a block" in caplog.text
    sources = [replace(source, processor=Completion(too_long="split")) for source in job.source]
    assert not finish(replace(job, source=sources), rows, saved)[0]
