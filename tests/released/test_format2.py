"""States of format 2 and the batches of order rules 2, also across changes of the run."""

import json

import corpora
import format2_cases
import pytest
from format2_cases import follow

SAVED = json.loads(format2_cases.STATES.read_text())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return format2_cases.cases(corpora.write(tmp_path_factory.mktemp("format2")))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("bookmarks", [True, False])
def test_state_gives_the_same_batches(cases, name, bookmarks):
    state, following = SAVED[name]["state"], SAVED[name]["following"]
    assert follow(cases[name][-1], state if bookmarks else state | {"bookmarks": []}, len(following))[0] == following


def test_every_case_is_saved(cases):
    assert {name: len(SAVED[name]["following"]) for name in SAVED} == {
        name: cases[name][-1].following for name in cases
    }
