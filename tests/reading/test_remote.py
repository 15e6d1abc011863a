"""HTTP, S3 and the Hub, each on loopback."""

import json
import logging
import pickle
import traceback
import urllib.request
from collections import Counter
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest.mock import Mock

import pytest
from local_s3 import start_s3
from servers import Server
from support import (
    assert_resumes,
    digests,
    documents,
    expected_counts,
    expected_stream,
    real_tokens,
    run_python,
    stream_of,
    write,
    write_files,
)
from torch.utils.data import DataLoader

from streampack import DataError, PackedDataset, PackedLoader, Source, StateError

OLD, NEW = "a" * 40, "b" * 40

pytestmark = pytest.mark.usefixtures("pauses")


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def make(small):
    return lambda source, **options: PackedLoader(PackedDataset(source, small, 64, buffer_bytes=60_000, **options), 16)


def urls(server):
    return [f"{server.url}/{path.name}" for path in sorted(server.root.iterdir())]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "json", "parquet", "arrow", "feather", "csv", "txt"])
def test_stream_and_state_are_those_of_a_local_copy(server, make, texts, suffix):
    write_files(server.root, texts, 2, suffix)
    write(server.root / "z empty.txt", [])
    expected, local, remote = digests(make(server.root, lanes=2)), make(server.root, lanes=2), make(urls(server))
    head = digests(local, 9)
    remote.load_state_dict(local.state_dict())
    assert head + digests(remote) == expected


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet"])
def test_passing_faults_change_nothing(server, make, texts, suffix):
    write_files(server.root, texts, 2, suffix)
    faults = cycle([429, None, 500, 503, None, "drop", "drop", None])
    server.fault = lambda number: next(faults)
    assert digests(make(urls(server))) == digests(make(server.root)) and len(server.requests) > 8


def test_dropped_connection_goes_on_from_the_same_byte(server, small, texts):
    size = Path(write(server.root / "a.jsonl.gz", texts)).stat().st_size
    dataset = PackedDataset(Source(urls(server), special_tokens="text", join_rows=False), small, 64, shuffle=False)
    server.requests.clear()
    server.fault = lambda number: "drop" if number in (1, 2) else None
    assert real_tokens(PackedLoader(dataset, 16)) == expected_stream(small, texts)
    starts = [int(headers["Range"][6:].split("-")[0]) for _, _, headers in server.requests]
    assert starts == [0, size // 2, size // 2 + (size - size // 2) // 2]


def test_retry_after_is_honoured_and_a_timeout_retried(server, small, texts, pauses, caplog):
    write(server.root / "a.jsonl.gz", texts)
    server.fault = {1: (429, {"Retry-After": "60"}), 3: "hang"}.get
    assert stream_of(Source(urls(server), retry_seconds=3), small) == expected_stream(small, texts)
    assert 60 in pauses and "TimeoutError from" in caplog.text


def test_lasting_failure_names_the_file(server, small, texts, pauses):
    write(server.root / "a.jsonl.gz", texts)
    server.fault = lambda number: 503 if number > 1 else None
    with pytest.raises(DataError, match=r"a\.jsonl\.gz: HTTP 503.*retry_seconds"):
        stream_of(urls(server), small)
    assert pauses[:3] == [0.1, 0.2, 0.4] and max(pauses) == 20 and sum(pauses) <= 300


@pytest.mark.parametrize("status", [401, 403, 404])
def test_refusals_are_not_retried(server, small, status):
    server.fault = lambda number: status
    with pytest.raises(DataError, match=f"HTTP {status}"):
        PackedDataset(f"{server.url}/a.jsonl", small)
    assert len(server.requests) == 1


@pytest.mark.parametrize("tells_size", [True, False])
def test_server_without_ranges(server, make, small, texts, tells_size):
    server.has_ranges, server.tells_size = False, tells_size
    write(server.root / "a.jsonl.gz", texts)
    write(server.root / "b.jsonl", texts)
    packed, plain = urls(server)
    server.fault = lambda number: "drop" if number == 2 and tells_size else None
    assert stream_of(packed, small) == stream_of(Source(plain, sequential=True), small) == expected_stream(small, texts)
    assert_resumes(lambda: make(Source(plain, sequential=True)), every=40, following=3)
    if tells_size:  # a file of unknown size is read from its start anyway
        with pytest.raises(DataError, match=r"Source\(\.\.\., sequential=True\)"):
            stream_of(plain, small)


def test_over_a_hundred_open_files_on_a_server_without_ranges(server, small, monkeypatch):
    monkeypatch.setattr("streampack.storage.remote.Remote.largest_read", 64 << 10)  # so that no download ends
    server.has_ranges = False
    write(server.root / "0.jsonl", ["a few words " * 40] * 5000)
    for number in range(1, 130):
        (server.root / f"{number}.jsonl").symlink_to(server.root / "0.jsonl")
    source = Source(urls(server), sequential=True, allow_copies=True, open_files=130, retry_seconds=20)
    assert next(iter(PackedLoader(PackedDataset(source, small, buffer_bytes=200_000), 1)))


def test_file_replaced_on_the_server(server, make, texts):
    write(server.root / "a.jsonl", texts)
    loader = make(urls(server))
    write(server.root / "a.jsonl", texts * 2)
    with pytest.raises(DataError, match="changed size"):
        list(loader)


def test_secrets_reach_the_server_and_nothing_else(server, make, texts, caplog):
    write(server.root / "a.jsonl.gz", texts)
    url = server.url.replace("://", "://user:hunter2@") + "/a.jsonl.gz?Signature=hunter2%2Fx"
    source = Source(url, storage_options={"headers": {"X-Key": "hunter2"}})
    with caplog.at_level(logging.DEBUG):
        loader = make(source, extras=["document_ids"])
        location = loader.dataset.locate(next(iter(loader))["document_ids"][0, 0])
        server.fault = lambda number: 500
        with pytest.raises(DataError) as caught:
            list(make(source))
    assert server.requests[0][1].endswith("?Signature=hunter2%2Fx") and server.requests[0][2]["X-Key"] == "hunter2"
    told = [json.dumps(loader.state_dict()), caplog.text, repr(source), repr(location)]
    told += traceback.format_exception_only(caught.value)
    assert "hunter2" not in "".join(told) and "trying again" in caplog.text
    assert caught.value.__cause__ is caught.value.__context__ is None


@pytest.fixture(scope="module")
def s3(corpus, texts, tmp_path_factory):
    moto, endpoint, client = start_s3("bucket")
    for path in Path(corpus).iterdir():
        client.put_object(Bucket="bucket", Key=f"corpus/{path.name}", Body=path.read_bytes())
    client.put_object(Bucket="bucket", Key="corpus/README.md", Body=b"about")
    table = Path(write(tmp_path_factory.mktemp("s3") / "a.parquet", texts))
    client.put_object(Bucket="bucket", Key="a.parquet", Body=table.read_bytes())
    yield {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
    moto.stop()


def test_s3(s3, make, corpus, small, texts):
    for url in ("s3://bucket/corpus", "s3://bucket/corpus/*.jsonl"):
        assert digests(make(Source(url, storage_options=s3))) == digests(make(corpus))
    assert stream_of(Source("s3://bucket/a.parquet", storage_options=s3), small) == expected_stream(small, texts)
    with pytest.raises(DataError, match=r"s3://bucket/absent\.jsonl"):
        make(Source("s3://bucket/absent.jsonl", storage_options=s3))


@pytest.mark.slow
def test_s3_in_workers(s3, make, small, texts):
    dataset = make(Source("s3://bucket/corpus", storage_options=s3)).dataset
    forked = DataLoader(dataset, 16, num_workers=2, multiprocessing_context="fork", timeout=100)
    pickled = DataLoader(pickle.loads(pickle.dumps(dataset)), 16)  # as a spawned worker gets it
    assert Counter(real_tokens(forked)) == Counter(real_tokens(pickled)) == expected_counts(small, texts)


@pytest.fixture
def hub(server, texts):
    for commit, rows in ((OLD, texts), (NEW, documents(200, seed=1))):
        write(server.root / commit / "en" / "train-0.parquet", rows[:100])
        write(server.root / commit / "en" / "train-1.parquet", rows[100:])
        write(server.root / commit / "en" / "test-0.parquet", ["held out"])
        (server.root / commit / "README.md").write_text("about")
    server.commits = [OLD]
    return server


def from_hub(server, *arguments, **options):
    return Source.from_hub(
        "org/data", *arguments, storage_options={"endpoint": server.url, "token": "dummy"}, **options
    )


def test_hub_splits_by_card_or_by_name(hub, small, texts):
    splits = [{"split": "train", "path": "en/train-*"}, {"split": "test", "path": ["en/test-0.parquet"]}]
    for card in ({}, {"configs": [{"config_name": "en", "data_files": splits}]}):
        hub.card = card
        assert stream_of(from_hub(hub), small) == expected_stream(small, texts)
        assert stream_of(from_hub(hub, split="test"), small) == expected_stream(small, ["held out"])
        with pytest.raises(DataError, match="train, test"):
            stream_of(from_hub(hub, split="validation"), small)
    with pytest.raises(DataError, match="Choose one of: en"):
        stream_of(from_hub(hub, "fr"), small)
    assert all("Bearer dummy" in headers.values() for *_, headers in hub.requests)


def test_state_returns_to_the_hub_commit(hub, make):
    saved = make(from_hub(hub))
    digests(saved, 5)
    hub.commits.append(NEW)
    resumed = make(from_hub(hub))
    assert resumed.state_dict()["sources"]["revision"] == [NEW]
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(StateError, match="revision"):
        make(from_hub(hub, revision=NEW)).load_state_dict(saved.state_dict())
    assert digests(resumed) == digests(saved)


def test_workers_do_not_list_again(hub, make, small, texts):
    dataset = make(from_hub(hub)).dataset
    hub.requests.clear()
    assert Counter(real_tokens(DataLoader(dataset, 16, num_workers=2))) == expected_counts(small, texts)
    assert not [path for _, path, _ in hub.requests if "/api/" in path]


@pytest.mark.slow
def test_hub_endpoint_variable_and_no_cache(hub, small_file, texts, tmp_path_factory):
    program = """
import sys
from streampack import PackedDataset, PackedLoader, Source
for source in (Source.from_hub("org/data"), "hf://datasets/org/data/en/train-*"):
    loader = PackedLoader(PackedDataset(source, sys.argv[1]), 8)
    list(loader)
    print("documents", loader.stats.documents)
"""
    home = tmp_path_factory.mktemp("home")
    output = run_python(program, small_file, env={"HF_ENDPOINT": hub.url, "HF_HOME": home})
    assert output.count(f"documents {len(texts)}") == 2
    assert not [path for path in home.rglob("*") if "datasets" in path.name]


@pytest.mark.parametrize("exempt", ["", "127.0.0.1"])
def test_the_hubs_files_come_through_a_proxy_that_is_looked_up_once(hub, small, texts, monkeypatch, exempt):
    """A look through the environment raises a KeyError if another thread deletes a variable meanwhile."""
    dataset = partial(PackedDataset, from_hub(hub), small, shuffle=False)
    dataset()  # the Hub's library keeps the proxy that it first finds, so it must find none
    with Server(hub.root) as proxy:
        proxy.commits = hub.commits
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", exempt)
        loader = PackedLoader(dataset(), 8)
        for name in ("getproxies", "proxy_bypass"):
            monkeypatch.setattr(urllib.request, name, Mock(side_effect=KeyError))
        assert real_tokens(loader) == expected_stream(small, texts)
        assert bool(proxy.count("resolvers")) == (not exempt)
