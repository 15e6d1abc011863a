"""A run that release 0.2 began on other files than today's rules choose goes on, and loses no training text."""

from collections import Counter
from dataclasses import replace

import counted_cases
import oracle
import pytest
from chosen_files import COMMIT, STATES, job, write
from servers import Server

from streampack import DataError, StateError

SAVED = oracle.read(STATES)


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


def check_rest(job, name, words):
    """It saves once more on the way, and that state needs no permission."""
    handed, first = Counter(oracle.unpack(SAVED[name]["handed"])), job.loader(SAVED[name]["state"])
    batches = [next(iter(first))]
    second = job.with_options(allow_changes=False).loader(first.state_dict())
    arrived = oracle.words_of(job, [*batches, *second])
    assert not words - handed - arrived and not arrived - words
    # What came from a copy comes once more from its original.
    assert (
        name == "set aside" or (arrived & handed).total() <= first.stats.repeated_tokens + second.stats.repeated_tokens
    )
    assert oracle.words_of(job, second) == words  # the next pass


@pytest.mark.parametrize("name", ["set aside", "archives", COMMIT])
def test_the_run_goes_on_with_todays_files(server, caplog, name):
    words = write(server.root, name)
    assert set(oracle.unpack(SAVED[name]["handed"])) - set(words) or name == COMMIT
    check_rest(job(server, name), name, words)
    assert "this release chooses other files" in caplog.text or name == "archives"


@pytest.mark.parametrize("change", [{"exclude": "1.jsonl"}, {"split": "validation"}])
def test_a_change_by_the_user_is_still_refused(server, change):
    write(server.root, "set aside")
    with pytest.raises(StateError, match="allow_changes"):
        job(server, "set aside", **change).loader(SAVED["set aside"]["state"])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("two exports", {"exclude": ["train-*-of-00002.jsonl"], "allow_changes": "files"}),
        ("old folder", {"exclude": ["old folder/old/"], "allow_changes": "files"}),
        ("doubtful name", {"exclude": ["my_test_rows.jsonl"], "allow_changes": "files"}),
        ("missing shard", {"allow_missing_shards": True}),
    ],
)
def test_a_folder_that_is_refused_today_has_a_remedy_in_the_middle_of_the_run(server, name, remedy):
    words = write(server.root, name)
    with pytest.raises(DataError, match=".*".join(remedy)):
        job(server, name).loader()
    check_rest(job(server, name, **remedy), name, words)


def test_edits_are_noticed_from_the_first_new_state_on(server):
    write(server.root, name := "two exports")
    resumed = job(server, name, allow_copies=True)
    state, path = resumed.loader(SAVED[name]["state"]).state_dict(), next((server.root / name).iterdir())
    path.write_bytes(path.read_bytes().replace(b"1", b"2", 1))
    with pytest.raises(StateError, match="edited"):
        resumed.loader(state)


def test_a_state_of_format_1_takes_an_exclude_at_once(tmp_path):
    name = "0.1: one source"
    run, facts = counted_cases.runs(counted_cases.write(tmp_path))[name], oracle.read(counted_cases.STATES)[name]
    changed = replace(run.resumed, source=replace(run.resumed.source, exclude="3.csv"))
    with pytest.raises(StateError, match=r"removed 3\.csv.*allow_changes"):
        changed.loader(facts["state"])
    arrived = oracle.words_of(changed, changed.with_options(allow_changes="files").loader(facts["state"]))
    left_out = Counter(counted_cases.words_in("web/3.csv"))
    assert arrived >= oracle.owed_words(run, facts) - left_out and not arrived & left_out
