"""The epoch rules, as a table. They are pure, so they need no corpus."""

from types import SimpleNamespace

import pytest

from streampack import StateError
from streampack.state import epochs
from streampack.state.epochs import Standing, WorkerNews
from streampack.state.run import Position, Run

RUN = Run(SimpleNamespace(sources=[]))
MIDDLE = 40  # the slot of a loaded state


def after(events, counts_steps=False):
    standing = Standing(Position(RUN))
    for event in events.split():
        name, _, number = event.partition(":")
        number = int(number) if number else None
        if name == "batch":
            standing = epochs.take_batch(standing)
            position = standing.position
            standing = standing._replace(position=Position(RUN, None, position.pass_number, position.slot + 1))
        elif name == "load":
            standing = epochs.load(standing, Position(RUN, None, number, MIDDLE))
        elif name == "set":
            standing = epochs.select(standing, number, counts_steps)
        elif name == "workers":
            standing = epochs.follow_workers(standing, number)
        else:
            standing = epochs.end_pass(standing)
    return standing


def place(standing):
    return standing.position.pass_number, standing.position.slot


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("batch batch", (0, 2)),
        ("batch end", (1, 0)),
        ("batch set:0", (0, 1)),
        ("batch set:1", (1, 0)),
        ("set:0 batch end batch set:1", (1, 1)),
        ("set:3 batch set:0", (0, 0)),
        ("set:0 batch end set:0", (0, 0)),
        ("load:2", (2, MIDDLE)),
        ("load:2 set:2", (2, MIDDLE)),
        ("load:2 set:0", (2, MIDDLE)),
        ("load:2 set:3", (3, 0)),
        ("load:2 set:0 batch set:0", (2, MIDDLE + 1)),
        ("load:2 set:0 batch end set:1", (3, 0)),
        ("load:2 set:0 batch end set:1 batch end set:2", (4, 0)),
        ("load:2 set:0 batch end set:1 batch end set:0", (0, 0)),
        ("load:2 set:0 batch end set:5", (5, 0)),
        ("load:2 batch set:0", (0, 0)),
        ("set:0 load:2 batch end set:1", (3, 0)),
        ("set:4 load:2", (2, MIDDLE)),
        ("load:2 workers", (2, 0)),
        ("set:0 workers:2 set:1", (3, 0)),
        ("set:2 workers:2 set:3", (3, 0)),
    ],
)
def test_where_events_lead(events, expected):
    assert place(after(events)) == expected


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ("set:0 batch set:1 batch set:2", (0, 2)),
        ("batch set:1", (0, 1)),
        ("set:3", (3, 0)),
        ("set:0 batch end set:1 batch set:2", (1, 1)),
        ("load:0 set:7 batch set:8", (0, MIDDLE + 1)),
        ("set:0 batch set:1 set:2 batch set:0", (0, 2)),
        ("set:0 batch end set:1 set:2 batch set:0", (0, 0)),
    ],
)
def test_loops_of_a_fixed_number_of_steps_go_on(events, expected):
    assert place(after(events, counts_steps=True)) == expected


@pytest.mark.parametrize(
    ("own", "start", "news", "expected"),
    [
        ("load:2", "load:2", WorkerNews(True), (2, MIDDLE)),
        ("load:2 batch", "load:2", WorkerNews(True), (2, MIDDLE)),
        ("load:2 batch end", "load:2", WorkerNews(True), (3, 0)),
        ("load:2", "load:2", WorkerNews(True, used_pass=2), (3, 0)),
        ("batch", "", WorkerNews(False), (1, 0)),
        ("batch", "", WorkerNews(False, selected_pass=0), (0, 0)),
        ("batch", "", WorkerNews(False, selected_pass=5), (5, 0)),
    ],
)
def test_where_a_workers_loop_begins(own, start, news, expected):
    assert place(epochs.begin_worker_loop(after(own), after(start), news)) == expected


def test_a_worker_stays_in_its_pass_and_refuses_a_late_state():
    standing = Standing(Position(RUN, 2, 3, MIDDLE, worker=(0, 2)))
    assert place(epochs.end_pass(standing)) == (3, MIDDLE)
    with pytest.raises(StateError, match="new DataLoader"):
        epochs.begin_worker_loop(standing, standing, WorkerNews(False, has_parent_loaded=True))
