"""States saved by a release resume exactly in every later one. Mend a failure in the code, never in the files."""

import json

import golden_cases
import pytest
from support import digests

SAVED = json.loads(golden_cases.STATES.read_text())


@pytest.mark.parametrize("name", SAVED)
def test_saved_state_gives_the_same_batches(name):
    state, following = SAVED[name]["state"], SAVED[name]["following"]
    assert following
    for candidate in (state, state | {"bookmarks": []}):
        loader = golden_cases.loader(name)
        loader.load_state_dict(candidate)
        assert digests(loader, golden_cases.FOLLOWING) == following


def test_every_case_is_saved():
    assert SAVED.keys() == golden_cases.cases().keys()
