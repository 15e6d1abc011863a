"""Files that are edited and keep their size. Their content decides, and neither their dates nor their place."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist
import unique
from servers import Server
from support import digests, jsonl, put, write
from unique import begun, loader, words_of

from streampack import DataError, PackedLoader, Source, StateError
from streampack.runtime import lookups
from streampack.runtime.store import Store
from streampack.storage import fingerprints, sharing

COMMIT = "a" * 40


@pytest.fixture
def files(tmp_path):
    made = unique.Corpus(tmp_path)
    made.fill(COMMIT, 4, 600, suffixes=["jsonl", "csv"])
    return made


def edit(files, name, row):
    """Put a new word in the place of one that is as long, and set the file's date back."""
    path, texts = files.folder / name, files.texts[name]
    status, word = path.stat(), texts[row].split()[0]
    texts[row] = texts[row].replace(word, "w9" + word[2:], 1)
    write(path, texts)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(word) == 5 and path.stat().st_size == status.st_size


@pytest.mark.parametrize("place", ["disk", "web", "Hub"])
def test_one_edited_word_is_noticed_and_the_remedy_loses_nothing(files, place):
    with Server(files.folder) as server:
        server.commits = [COMMIT]
        source = {
            "disk": files.folder / COMMIT,
            "web": f"{server.url}/{COMMIT}/",
            "Hub": Source("hf://datasets/org/data", storage_options={"endpoint": server.url}),
        }[place]
        before, state = begun(source, 12, lanes=2)
        edit(files, f"{COMMIT}/2.jsonl", 20)
        with pytest.raises(StateError, match=r"edited[^;]*: 2\.jsonl\).*allow_changes=\['files'\]"):
            loader(source, state)
        between, state = begun(source, 1, state=state, allow_changes="files")
        last = loader(source, state)
        after = words_of(last)
    assert between + after >= files.words(f"{COMMIT}/2") and before + between + after >= files.words()
    assert max((between + after).values()) == 1 and (between + after).keys() <= files.words().keys()


def test_a_file_that_joined_the_run_and_one_that_is_edited_twice(files):
    _, state = begun(files.folder, 5)
    files.add(f"{COMMIT}/late.jsonl")
    _, state = begun(files.folder, 5, state=state, allow_changes="files")
    for row in (3, 4):
        edit(files, f"{COMMIT}/late.jsonl", row)
        with pytest.raises(StateError, match=r"edited[^;]*late\.jsonl"):
            loader(files.folder, state)
        _, state = begun(files.folder, 5, state=state, allow_changes="files")
    digests(rest := loader(files.folder, state))
    assert words_of(rest) == files.words()  # the next pass


def test_a_corpus_moves_between_storages_and_is_still_checked(files, tmp_path_factory):
    expected, (_, state) = digests(loader(files.folder / COMMIT)), begun(files.folder / COMMIT, 3)
    copy = shutil.copytree(files.folder / COMMIT, tmp_path_factory.mktemp("copy") / "a", copy_function=shutil.copyfile)
    with Server(files.folder) as server:
        server.commits = [COMMIT]
        hub = Source("hf://datasets/org/data", storage_options={"endpoint": server.url})
        for step, source in enumerate([copy, hub, f"{server.url}/{COMMIT}/"], start=3):
            resumed = loader(source, state)
            assert digests(resumed, 1) == [expected[step]]
            state = resumed.state_dict()
    edit(files, f"{COMMIT}/3.csv", 9)
    with pytest.raises(StateError, match=r"edited[^;]*3\.csv"):
        loader(files.folder / COMMIT, state)


def test_an_edit_under_a_job_stops_it_though_its_date_was_set_back(files):
    before = words_of([next(iter(running := loader(files.folder, epochs=9)))])
    state, old = running.state_dict(), files.words()
    edit(files, f"{COMMIT}/2.jsonl", 20)
    seen = []
    with pytest.raises(DataError, match=r"2\.jsonl was edited.*allow_changes='files'"):
        seen.extend(running)
    assert words_of(seen).keys() <= old.keys()
    assert before + words_of(loader(files.folder, state, epochs=9, allow_changes="files")) >= unique.times(
        files.words(), 9
    )


def test_a_file_outside_the_sample_is_held_to_what_the_job_has_read_of_it(files, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MOST_FILES", 1)
    running = loader(files.folder, epochs=40)
    digests(running, 120)
    os.utime(files.folder / COMMIT / "3.csv")
    digests(running, 240)
    edit(files, f"{COMMIT}/3.csv", 20)
    with pytest.raises(DataError, match=r"3\.csv was edited"):
        digests(running)


@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_a_large_file_is_sampled_from_end_to_end(tmp_path, where):
    data = bytearray(jsonl(f"w{5 + row % 9000}".ljust(990) for row in range(20_000)).encode())
    state = unique.dataset(path := put(tmp_path / "a.jsonl", data)).state_dict()
    start = int((len(data) - 700_000) * where)
    data[start : start + 700_000] = data[start : start + 700_000].replace(b"w", b"W")
    with pytest.raises(StateError, match="edited"):
        unique.dataset(put(path, data)).load_state_dict(state)


def test_a_server_without_ranges_or_sizes(files):
    with Server(files.folder) as server:
        server.has_ranges = server.tells_size = False
        _, state = begun(url := f"{server.url}/{COMMIT}/3.csv", 3)
        edit(files, f"{COMMIT}/3.csv", -1)
        with pytest.raises(StateError, match="edited"):
            loader(url, state)


def test_many_files_and_ranks_cost_one_small_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MOST_FILES", 40)
    monkeypatch.setattr(fingerprints, "_MOST_REMOTE_FILES", 8)
    monkeypatch.setattr("streampack.dataset.share_lookups", lambda: None)
    for number in range(100):
        put(tmp_path / f"{number:03}.jsonl", jsonl(["w5 " * (1 + number)]))
    store, states = Store(dist.HashStore), []
    with Server(tmp_path) as server:
        for _ in range(3):
            monkeypatch.setattr(sharing, "_share", lookups.SharedLookups(store))
            states.append(PackedLoader(unique.dataset(f"{server.url}/"), 1).state_dict())
    ranges = [headers.get("Range") for *_, headers in server.requests]
    assert len([each for each in ranges if each and each != "bytes=0-0"]) == 8 and states == states[:1] * 3
    local = unique.dataset(tmp_path)
    assert len(json.dumps(local.state_dict())) < len(json.dumps(states[0])) + 40 * 8
    for path in Path(tmp_path).iterdir():
        put(path, path.read_bytes().replace(b"w5", b"w6"))
    with pytest.raises(StateError, match=re.escape("and 3 more")):
        unique.dataset(tmp_path).load_state_dict(states[0])
