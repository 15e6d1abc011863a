"""`PackedLoader.change` on two real ranks."""

import json
from collections import Counter
from pathlib import Path

import pytest
import unique
from forked import run_ranks

from streampack import Source

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    made = unique.Corpus(tmp_path_factory.mktemp("live"))
    for name in "ab":
        made.fill(name, words=120)
    return made


@pytest.fixture(scope="module")
def ranks(files):
    run_ranks(2, Path(__file__).with_name("live_program.py"), files.folder)
    return [json.loads((files.folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def test_ranks_change_together_and_one_state_serves_all(files, ranks):
    first, second = (rank["whole_pass"] for rank in ranks)
    assert Counter(first["words"] + second["words"]) == files.words()
    sources = [Source(files.folder / name, name=name, weight=1) for name in "ab"]
    expected = [sorted(ours + theirs) for ours, theirs in zip(first["rest"], second["rest"], strict=True)]
    for state in (first["state"], second["state"]):
        alone = unique.loader(sources, state, vocabulary=2000)
        assert [sorted(batch["input_ids"].tolist()) for batch in alone] == expected and len(expected) > 3


def test_other_values_or_a_call_on_only_some_ranks_are_errors_that_change_nothing(ranks):
    for number, rank in enumerate(ranks):
        errors = rank["mistakes"]["errors"]
        assert "Rank 0 has weights={'a': 1.0," in errors["values"] and "1.000000001" in errors["values"]
        assert f"Rank {1 - number} has gone on to the next batch without" in errors[f"only {number}"]
        assert rank["mistakes"]["unchanged"] and rank["mistakes"]["shape"] == [2, 8]


def test_context_ranks_check_the_new_block_size_and_cut_by_it(ranks):
    for rank in ranks:
        assert "Pass block_size=28" in rank["context"]["errors"][0]
        assert "different changes" in rank["context"]["errors"][1]
    assert [rank["context"]["positions"] for rank in ranks] == [[*range(7), *range(21, 28)], [*range(7, 21)]]
