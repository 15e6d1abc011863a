"""States of format 1 from deep inside runs. Mend a failure in the code, never in the files.

Every test begins by loading a saved state, because a new run may have another order and another schema.
"""

import json
import re
from dataclasses import replace
from itertools import islice

import corpora
import deep_cases
import pytest
from deep_cases import END, steps
from torchdata.stateful_dataloader import StatefulDataLoader

from streampack import Source, StateError

SAVED = json.loads(deep_cases.STATES.read_text())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return deep_cases.cases(corpora.write(tmp_path_factory.mktemp("released")))


def resumed(case, state):
    loader = case.loader()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def without_bookmarks(state):
    """Also for the states inside a list of ranks' states, or inside torchdata's."""
    if isinstance(state, list):
        return [without_bookmarks(value) for value in state]
    if isinstance(state, dict):
        return {key: [] if key == "bookmarks" else without_bookmarks(value) for key, value in state.items()}
    return state


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_state_gives_the_same_batches_and_so_does_one_saved_later(cases, name):
    following = SAVED[name]["following"]
    # A DataLoader's state at a short last batch already stands in the next pass, so that place is avoided.
    middle = next(step for step in range(len(following) // 2, len(following)) if following[step] != END)
    loader = resumed(cases[name], SAVED[name]["state"])
    going = steps(loader)
    assert list(islice(going, middle)) == following[:middle]
    later = json.loads(json.dumps(loader.state_dict()))
    assert list(islice(going, len(following) - middle)) == following[middle:]
    assert list(islice(steps(resumed(cases[name], later)), len(following) - middle)) == following[middle:]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SAVED if without_bookmarks(SAVED[name]) != SAVED[name]])
def test_state_gives_the_same_batches_without_its_bookmarks(cases, name):
    state, following = without_bookmarks(SAVED[name]["state"]), SAVED[name]["following"]
    assert list(islice(steps(resumed(cases[name], state)), len(following))) == following


def test_state_saved_straight_after_the_load_keeps_the_order(cases):
    for name in ("before any loop", "before any loop, pass selected", "mixture", "three ranks to one"):
        again, following = resumed(cases[name], SAVED[name]["state"]).state_dict(), SAVED[name]["following"]
        assert list(islice(steps(resumed(cases[name], again)), len(following))) == following, name


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_new_workers_of_the_next_pass_keep_the_order(cases):
    case, following = cases["workers"], SAVED["workers"]["following"]
    loader = StatefulDataLoader(case.loader().dataset, case.batch_size, num_workers=2, multiprocessing_context="fork")
    loader.load_state_dict(SAVED["workers"]["state"])
    found = [*map(deep_cases.digest, loader), END]
    loader.dataset.set_epoch(case.first_pass + 1)
    assert len(found) + 3 < len(following)
    assert [*found, *islice(map(deep_cases.digest, loader), len(following) - len(found))] == following


def test_a_run_that_misread_its_file_is_told_so(cases, caplog):
    name = "array rows, read as scraps"
    next(iter(resumed(cases[name], SAVED[name]["state"])))
    assert "took each of their items for a row" in caplog.text


@pytest.mark.parametrize("name", deep_cases.MISREAD)
def test_a_run_that_trains_on_the_wrong_text_goes_on_and_is_told_so(cases, caplog, name):
    saved = SAVED[f"misread: {name}"]
    assert list(islice(steps(resumed(cases[f"misread: {name}"], saved["state"])), 25)) == saved["following"]
    told = "\n".join(line for line in caplog.messages if "began with streampack 0.1" in line)
    assert re.search(deep_cases.MISREAD[name], told)


def test_a_run_with_separator_false_keeps_the_token_0(cases, caplog):
    saved = SAVED["separator=False"]
    assert list(islice(steps(resumed(cases["separator=False"], saved["state"])), 20)) == saved["following"]
    assert "taken as the token with the id 0" in caplog.text


def test_bookmarks_spare_the_replay(cases):
    def calls_until_the_first_batch(state):
        calls = []

        def function():
            calls.append(None)
            return cases["more lanes than rows"].source()

        next(iter(resumed(replace(cases["more lanes than rows"], source=function), state)))
        return len(calls)

    state = SAVED["more lanes than rows"]["state"]
    assert calls_until_the_first_batch(state) < calls_until_the_first_batch(without_bookmarks(state)) * 0.75


def test_bookmarks_notice_other_text(cases):
    first, *others = cases["function"].source()
    case = replace(cases["function"], source=lambda: [first, *(text.replace("a", "o") for text in others)])
    with pytest.raises(StateError):
        next(iter(resumed(case, SAVED["function"]["state"])))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 12},
        {"block_size": 33},
        {"buffer_bytes": 2049},
        {"epochs": 9},
        {"lanes": 3},
        {"shuffle": False},
        {"packing": "best-fit"},
        {"objective": "mlm"},
        {"separator": "<pad>"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_state_is_refused_with_other_settings(cases, change):
    case = cases["later epoch"]
    with pytest.raises(StateError):
        resumed(replace(case, options=case.options | change), SAVED["later epoch"]["state"])


def test_state_is_refused_with_other_weights(cases):
    even = [Source(source.data, weight=1) for source in cases["mixture"].source]
    with pytest.raises(StateError):
        resumed(replace(cases["mixture"], source=even), SAVED["mixture"]["state"])


def test_workers_state_is_refused_outside_its_worker(cases):
    state = SAVED["workers"]["state"]["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]
    assert state["worker"] == [0, 2]
    with pytest.raises(StateError, match="worker"):
        next(iter(resumed(replace(cases["workers"], workers=None), state)))


def test_damaged_state_is_refused(cases):
    state = SAVED["mixture"]["state"]
    lane, window, *rest = state["bookmarks"][0]
    for damage in ({"slot": state["slot"] + 1}, {"bookmarks": [[lane, window + 1, *rest]]}):
        with pytest.raises(StateError):
            resumed(cases["mixture"], state | damage)


def test_every_case_is_saved(cases):
    assert {name: len(SAVED[name]["following"]) for name in SAVED} == {name: cases[name].following for name in cases}
