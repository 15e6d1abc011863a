"""`PackedLoader(processes=...)`: the same data as on threads, and nothing left behind."""

import importlib
import json
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

import datasets
import psutil
import pytest
from chat_templates import TRAPS, stock
from servers import Server
from support import conversations, digest, digests, finish, put, start_ranks, write, write_rows

from streampack import Chat, DataError, Function, MaskedLM, PackedDataset, PackedLoader, Source, StreamPackError
from streampack._util import threads
from streampack.runtime import automatic_helper, cluster

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="helper processes need Linux")]


def helpers(of=None):
    """Other tests may have left children, which can end at any moment or be zombies."""
    found = []
    for one in psutil.Process(of).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [one] * ("serve(" in " ".join(one.cmdline()))
    return found


def have_ended(processes):
    """A process whose parent was killed may stay a zombie, which holds no memory."""
    deadline = time.monotonic() + 30
    while (
        alive := [one for one in processes if one.is_running() and one.status() != "zombie"]
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not alive


def again(dataset, batch_size, **options):
    """A loader from the start. A further one on the same dataset would go on where the last has stopped."""
    return PackedLoader(dataset.with_request(dataset.runtime.request), batch_size, **options)


def record(loader, steps=None):
    return [
        (digest(batch), loader.state_dict(), replace(loader.stats, wait_seconds=0)) for batch in islice(loader, steps)
    ]


@pytest.mark.parametrize("processes", [1, 3])
def test_batches_states_and_stats_are_those_of_threads(tmp_path, texts, small, processes, caplog):
    ending = " The end."
    for number, suffix in enumerate(["jsonl", "jsonl.gz", "parquet", "csv", "arrow"]):
        write(tmp_path / "web" / f"{number}.{suffix}", texts[30 * number :][:30])
    cut = Path(write(tmp_path / "web" / "cut.jsonl.gz", texts[:100]))
    put(cut, cut.read_bytes()[:-900])
    chats = write_rows(tmp_path / "chat.jsonl", [{"messages": chat} for chat in [*conversations(30), []]])
    with Server(tmp_path) as server:
        write(tmp_path / "remote.jsonl", texts[150:190])
        sources = [
            Source(
                tmp_path / "web",
                text=lambda row: row["text"] + ending * (7 // (int(row["id"]) % 9)),
                on_error="skip-file",
            ),
            Source(chats, processor=Chat(template=stock(TRAPS["ChatML"]), too_long="split"), on_error="skip"),
            Source(
                f"{server.url}/remote.jsonl",
                processor=Function(lambda row, seed: [(row["text"], seed % 2 == 0)], too_long="split"),
            ),
            Source(datasets.Dataset.from_dict({"text": texts[190:230]})),
            Source(lambda: texts[230:260]),
        ]
        options = {"buffer_bytes": 9000, "lanes": 2, "packing": "best-fit", "extras": ["document_ids"]}
        dataset = PackedDataset([replace(source, weight=1) for source in sources], small, 64, **options)
        with PackedLoader(dataset, 16, processes=processes) as loader:
            found = [record(loader)]
            assert "skipping the rest of a damaged file" in caplog.text
            before = helpers()
            found.append(record(loader, 9))
            assert len(before) == processes and helpers() == before
        assert have_ended(before)
        on_threads = again(dataset, 16)
        assert found == [record(on_threads), record(on_threads, 9)] and on_threads.stats.bad_rows > 9


def test_a_state_moves_between_threads_and_processes_through_a_change(corpus, small):
    def loader(processes, block_size):
        options = {"buffer_bytes": 9000, "allow_changes": True, "objective": MaskedLM(whole_word=True)}
        return PackedLoader(PackedDataset(corpus, small, block_size, **options), 8, processes=processes)

    runs = []
    for order in ((0, 0, 0), (1, 0, 1), (0, 1, 0)):
        state, found = None, []
        for processes, block_size in zip(order, (32, 32, 48), strict=True):
            with loader(processes, block_size) as own:
                if state:
                    own.load_state_dict(state)
                own.skip(3)
                found += digests(own, 40)
                state = own.state_dict()
        runs.append((found, state))
    assert runs[0] == runs[1] == runs[2]
    digests(own := loader(1, 32), 5)
    assert digests(pickle.loads(pickle.dumps(own)), 5) == digests(own, 5)


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(("processes", "error", "kind"), [(1, KeyError("lost"), KeyError), (2, None, RuntimeError)])
def test_an_error_arrives_with_its_cause(corpus, small, processes, error, kind):
    def failing_function(row):
        if row["id"] == 40:
            raise error or Odd("lost", "too")
        return row["text"]

    loader = PackedLoader(
        PackedDataset(corpus, small, 64, text=failing_function, buffer_bytes=9000), 8, processes=processes
    )
    with pytest.raises(DataError, match=r"part-\d+\.jsonl, line 41: the text function raised") as caught:
        list(loader)
    cause = caught.value.__cause__
    assert type(cause) is kind and "lost" in str(cause) and "in failing_function" in str(cause.__cause__)
    assert not helpers()


def test_what_cannot_be_sent_is_named(corpus, small):
    lock = threading.Lock()
    dataset = PackedDataset(corpus, small, text=lambda row: lock and row["text"])
    with pytest.raises(StreamPackError, match=r"cannot be sent.*lock.*processes=0"):
        list(PackedLoader(dataset, 8, processes=1))
    assert list(PackedLoader(dataset, 8, processes=0))


@pytest.mark.parametrize("victim", [0, 1], ids=["the builder", "an assistant"])
def test_a_killed_helper_is_an_error_and_the_next_loop_goes_on(corpus, small, victim):
    dataset = PackedDataset(corpus, small, 64, text=lambda row: row["text"], buffer_bytes=5000, epochs=3)
    with PackedLoader(dataset, 8, processes=2) as loader:
        found, before = digests(loader, 9), helpers()
        before[victim].kill()
        with pytest.raises(StreamPackError, match="was ended by SIGKILL"):
            found.extend(map(digest, loader))
        assert found + digests(loader) == digests(again(dataset, 8)) and have_ended(before)


def test_a_stuck_function_is_an_error_and_a_slow_one_gets_a_hint(corpus, small, monkeypatch, caplog):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.3)
    slow = PackedDataset(corpus, small, 64, text=lambda row: time.sleep(0.004) or row["text"], buffer_bytes=9000)
    wanted = digests(PackedLoader(slow, 8))
    assert "With PackedLoader(processes=2)" in caplog.text
    assert digests(again(slow, 8, processes=2)) == wanted
    monkeypatch.setattr(threads, "LONGEST_WAIT", 6)
    with pytest.raises(DataError, match="Gave up on"):
        list(PackedLoader(PackedDataset(corpus, small, text=lambda row: time.sleep(999)), 8, processes=1))
    assert not helpers()


def test_blank_lines_between_rows_reach_every_helper(tmp_path, texts, small):
    path = put(tmp_path / "a.jsonl", "".join(json.dumps({"text": text}) + "\n\n" for text in texts))
    dataset = PackedDataset(path, small, 64, text=lambda row: row["text"], buffer_bytes=9000)
    with PackedLoader(dataset, 8, processes=2) as loader:
        assert digests(loader) == digests(again(dataset, 8))


def test_each_pass_sees_the_variables_and_the_environment_of_its_start(corpus, small, monkeypatch):
    def passes(processes):
        settings, found = {}, []
        text = lambda row: row["text"][: settings["length"]] + os.environ.get("ENDING", "")  # noqa: E731
        with PackedLoader(
            PackedDataset(corpus, small, 64, text=text, buffer_bytes=5000), 8, processes=processes
        ) as own:
            for settings["length"], ending in ((50, "."), (200, "."), (200, " The end.")):
                monkeypatch.setenv("ENDING", ending)
                found.append(digests(own))
        return found

    assert passes(2) == passes(0)


def test_a_function_that_differs_in_a_helper_or_remembers_rows_is_refused(tmp_path, corpus, small, monkeypatch):
    put(tmp_path / "cleaning.py", "LENGTH = 99\ndef clean(row, length=None): return row['text'][: length or LENGTH]")
    monkeypatch.syspath_prepend(tmp_path)
    cleaning, seen = importlib.import_module("cleaning"), set()
    cleaning.LENGTH = 20

    def batches(processes, **options):
        with PackedLoader(PackedDataset(corpus, small, 64, **options), 8, processes=processes) as loader:
            return digests(loader)

    with pytest.raises(StreamPackError, match=r"another result in a helper.*functools\.partial"):
        batches(1, text=cleaning.clean)
    assert batches(1, text=partial(cleaning.clean, length=20)) == batches(0, text=cleaning.clean)
    with pytest.raises(DataError, match="a second time"):
        batches(2, processor=lambda row, seed: None if row["text"] in seen else seen.add(row["text"]) or [("a", True)])
    seen.clear()
    with pytest.raises(DataError, match="a second time"):
        batches(0, text=lambda row: None if row["text"] in seen else seen.add(row["text"]) or row["text"])


def test_a_copy_of_a_loader_has_helpers_of_its_own(corpus, small):
    """Lightning evaluates on a copy, in the middle of a pass."""
    dataset = PackedDataset(corpus, small, 64, buffer_bytes=5000)
    with PackedLoader(dataset, 8, processes=1) as loader:
        found, wanted = digests(loader, 30), digests(again(dataset, 8))
        with loader.for_evaluation() as other:
            assert digests(other, 9) == wanted[:9]
        assert found + digests(loader) == wanted


def test_processes_that_a_source_starts_can_be_ended_and_do_not_stay(tmp_path, texts, small):
    trainer, note = os.getpid(), tmp_path / "pid"

    def source():
        if os.getpid() != trainer:
            child, fork = subprocess.Popen(["sleep", "99"]), multiprocessing.get_context("fork").Process
            (forked := fork(target=time.sleep, args=[99])).start()
            time.sleep(0.5)
            child.terminate(), forked.terminate(), forked.join(20)
            assert child.wait(20) == forked.exitcode == -signal.SIGTERM
            note.write_text(str(subprocess.Popen(["sleep", "99"]).pid))
        yield from texts[:20]

    with PackedLoader(PackedDataset(source, small, 64), 8, processes=1) as loader:
        assert list(loader)
        left = psutil.Process(int(note.read_text()))
    assert have_ended([left])


@pytest.fixture
def long_run(monkeypatch, caplog):
    """Every run counts as long. Gives a function that records a loader's steps until the log has some words."""
    monkeypatch.setattr(automatic_helper, "LONG_RUN_SECONDS", 0)
    monkeypatch.setattr(automatic_helper, "LEAST_COST", 0)
    monkeypatch.setattr(cluster, "default_threads", lambda: 2)
    caplog.set_level(logging.INFO, "streampack")

    def record_until(words, loader):
        found, before = [], caplog.text.count(words)
        while caplog.text.count(words) == before:
            found += record(loader, 1)
            time.sleep(0.2)
            assert len(found) < 600, caplog.text
        return found

    return record_until


def test_a_long_run_moves_to_a_helper_and_back_with_the_same_batches(tmp_path, texts, small, long_run, caplog):
    for number, suffix in enumerate(["jsonl", "jsonl.gz", "parquet", "txt"]):
        write(tmp_path / "web" / f"{number}.{suffix}", texts[40 * number :][:40])
    chats = write_rows(tmp_path / "chat.jsonl", [{"messages": chat} for chat in [[], *conversations(30)]])
    write(tmp_path / "remote.jsonl", texts[200:240])

    def run(processes, take):
        chat = Chat(template=stock(TRAPS["ChatML"]), too_long="split")
        sources = [
            Source(tmp_path / "web", name="web", weight={0: 1, 9000: 3, 30_000: 2}),
            Source(chats, name="chat", weight=1, processor=chat, on_error="skip"),
            Source(f"{server.url}/remote.jsonl", weight=1, filters=[("id", ">", 3)]),
        ]
        dataset, _ = PackedDataset(sources, small, 64, buffer_bytes=9000, lanes=2, epochs=None).split(validation=0.1)
        with PackedLoader(dataset, 16, processes=0) as first:
            digests(first, 3)
            first.change(weights={"chat": 2})
            state = first.state_dict()
        with PackedLoader(dataset, 16, processes=processes) as loader:
            loader.load_state_dict(state)
            return take(loader)

    def through_a_helper(loader):
        found = long_run("from here on", loader) + record(loader, 30)
        (helper,) = helpers()
        assert Path(f"/proc/{helper.pid}/oom_score_adj").read_text() == "1000\n"
        helper.kill()
        return found + long_run("was ended by SIGKILL", loader) + record(loader, 20)

    with Server(tmp_path) as server:
        found = run(None, through_a_helper)
        assert caplog.text.count("skipping bad rows") == 1 and not helpers()
        assert found == run(0, lambda loader: record(loader, len(found))) and not helpers()


def test_a_file_that_is_edited_under_an_automatic_helper_is_an_error(tmp_path, texts, small, long_run):
    path = Path(write(tmp_path / "a.jsonl", texts[:60]))
    with PackedLoader(PackedDataset(path, small, 64, buffer_bytes=9000, epochs=None), 16) as loader:
        long_run("from here on", loader)
        path.write_bytes(path.read_bytes().replace(b" the ", b" eht "))
        with pytest.raises(DataError, match="was edited") as caught:
            digests(loader, 200)
    assert "_window_after" in str(caught.value.__cause__) and not helpers()


@pytest.mark.parametrize("place", ["source", "text", "processor", "objective"])
def test_the_users_code_never_moves_by_itself(corpus, texts, small, long_run, caplog, place):
    own = {
        "source": lambda: texts,
        "text": lambda row: row["text"],
        "processor": Function(lambda row, seed: [(row["text"], True)], too_long="split"),
        "objective": lambda ids, seed: {"input_ids": ids},
    }
    dataset = PackedDataset(**{"source": corpus, place: own[place]}, tokenizer=small, block_size=64, buffer_bytes=9000)
    long_run("pass processes=1", loader := PackedLoader(dataset, 16))
    assert digests(loader, 20) and not helpers()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (automatic_helper, "LONG_RUN_SECONDS", 999),
        (automatic_helper, "LEAST_COST", 2),
        (cluster, "default_threads", lambda: 1),
        (sys, "executable", "/usr/bin/uwsgi"),
    ],
)
def test_a_run_stays_where_a_helper_would_not_pay(corpus, small, long_run, monkeypatch, caplog, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with PackedLoader(PackedDataset(corpus, small, 64, buffer_bytes=9000), 16) as loader:
        assert digests(loader, 30) and not helpers() and "helper" not in caplog.text.replace(corpus, "")


PROGRAM = """
import os, psutil, resource, signal, sys, time
from itertools import islice
from streampack import PackedDataset, PackedLoader, Preemption, StreamPackError
from support import digests

print("begun", flush=True)  # there is no guard for __main__
def clean(row):
    return row["text"].lower()
dataset = PackedDataset(sys.argv[1], sys.argv[2], 64, text=clean, buffer_bytes=5000, epochs=None)
expected = digests(PackedLoader(dataset, 8, evaluation=True), 100)
loader = PackedLoader(dataset, 8, processes=2)
with Preemption(signals=[signal.SIGTERM, signal.SIGUSR2]) as preemption:
    found = []
    for number in (signal.SIGTERM, signal.SIGUSR2):
        for one in [psutil.Process(), *psutil.Process().children(recursive=True)]:  # as Slurm does
            one.send_signal(number)
        found += digests(loader, 50)
    assert preemption.should_stop() and found == expected

limit = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (99_000, limit[1]))
try:
    next(iter(PackedLoader(PackedDataset(sys.argv[1], sys.argv[2]), 8, processes=1)))
except StreamPackError as error:
    print(error, flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, limit)

if not os.fork():  # as a DataLoader's worker, it holds the connections open
    sys.stdin.read()
    os._exit(0)
print("ready", flush=True)
time.sleep(200)
"""


def test_helpers_outlive_signals_need_no_guard_and_end_with_a_killed_trainer(tmp_path, corpus, small_file):
    program = put(tmp_path / "train.py", PROGRAM)
    (trainer,) = start_ranks(1, program, corpus, small_file, start_new_session=True, stdin=subprocess.PIPE)
    try:
        lines = list(takewhile("ready\n".__ne__, trainer.stdout))
        own = helpers(trainer.pid)
    finally:
        trainer.kill()
    assert len(own) == 2 and have_ended(own), lines
    assert lines.count("begun\n") == 1 and "bytes of shared memory" in lines[-1] and "processes=0" in lines[-1]
    finish([trainer], code=-signal.SIGKILL)
