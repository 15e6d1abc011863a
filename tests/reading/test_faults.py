"""Faults of servers, object stores and file systems give the same batches or a clear error, and never a hang."""

import errno
import os
import random
import threading
import time
from pathlib import Path

import fsspec
import pytest
from botocore.exceptions import ClientError
from fsspec.implementations.memory import MemoryFileSystem
from local_s3 import start_s3
from s3fs import S3FileSystem
from servers import Server
from support import digests, stream_of, trained_texts, write, write_files

from streampack import DataError, PackedDataset, PackedLoader, Source
from streampack._util import threads

NAMES = ["de/a.jsonl", "en/a.jsonl", "en/b c.jsonl", "en/deep/c.jsonl", "fr/deep/er/d.jsonl", "top.jsonl"]
GLOBS = ["/", "/*", "/e*", "/*/*.jsonl", "/**/*.jsonl", "/**", "/[df]*/*", "/*/deep/*.jsonl"]
COMMIT = "f" * 40

pytestmark = pytest.mark.usefixtures("pauses")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    for name in NAMES:
        write(folder / "corpus" / name, [name])
    return folder / "corpus"


@pytest.fixture(scope="module")
def s3(tree):
    moto, endpoint, client = start_s3("faults")
    for name in NAMES:
        client.put_object(Bucket="faults", Key=f"corpus/{name}", Body=(tree / name).read_bytes())
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-east-1"},
    }
    yield client, options
    moto.stop()


def on_s3(s3, path, **options):
    return Source(f"s3://faults/{path}", storage_options=s3[1], **options)


def fail_s3(monkeypatch, error_for):
    """`error_for(method, arguments)` gives S3's status and code for a request, or None."""
    original = S3FileSystem.get_s3

    async def get_s3(self, bucket=None):
        client = await original(self, bucket)
        make = type(client)._make_api_call

        async def failing(method, arguments):
            if error := error_for(method, arguments):
                raise ClientError(
                    {"Error": {"Code": error[1], "Message": ""}, "ResponseMetadata": {"HTTPStatusCode": error[0]}},
                    method,
                )
            return await make(client, method, arguments)

        monkeypatch.setattr(client, "_make_api_call", failing, raising=False)
        return client

    monkeypatch.setattr(S3FileSystem, "get_s3", get_s3)


@pytest.mark.parametrize("pattern", GLOBS)
def test_a_glob_means_the_same_everywhere(tree, s3, small, pattern):
    matches = tree.glob("*" if pattern in ("/", "/**") else pattern[1:])
    below = [each for path in matches for each in [path, *path.rglob("*")] if each.is_file()]
    expected = sorted({str(path.relative_to(tree)) for path in below})
    with Server(tree.parent) as server:
        for source in (f"{tree}{pattern}", f"{server.url}/corpus{pattern}", on_s3(s3, f"corpus{pattern}")):
            assert trained_texts(source, small) == expected


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/a.jsonl", "e*"])
def test_a_folder_that_cannot_be_listed_is_an_error(tree, s3, small, monkeypatch, pattern):
    def denied(method, arguments):
        prefix = arguments.get("Prefix")
        return (prefix == "corpus/en/" or (prefix == "corpus/" and not arguments.get("Delimiter"))) and (
            403,
            "AccessDenied",
        )

    fail_s3(monkeypatch, denied)
    with pytest.raises(DataError, match=r"s3://faults/corpus.*HTTP 403"):
        PackedDataset(on_s3(s3, f"corpus/{pattern}"), small)
    scandir = os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda path: raise_(errno.EACCES) if str(path).endswith("/en") else scandir(path)
    )
    with pytest.raises(DataError, match=r"corpus/en: Permission denied"):
        PackedDataset(f"{tree}/{pattern}", small)


def raise_(number):
    raise OSError(number, os.strerror(number))


def test_an_index_page_that_fails_is_asked_for_again_or_is_an_error(tree, small):
    with Server(tree) as server:
        resets = iter(["reset"] * 3)
        server.fault = lambda number: server.requests[-1][1].rstrip("/") == "/en" and next(resets, None)
        assert trained_texts(f"{server.url}/", small) == NAMES
        for fault in (403, 404, "reset"):
            server.fault = lambda number, fault=fault: server.requests[-1][1].rstrip("/") == "/en" and fault
            with pytest.raises(DataError, match=f"Cannot read {server.url}/en"):
                PackedDataset(f"{server.url}/", small)


@pytest.mark.parametrize("place", ["disk", "disk, mapped", "web", "S3", "fsspec"])
def test_a_file_rewritten_at_the_same_size_stops_the_job(tmp_path, s3, small, texts, place):
    path = Path(write(tmp_path / ("a.arrow" if "mapped" in place else "a.jsonl"), texts))
    other = path.read_bytes().replace(b"the", b"THE")
    s3[0].put_object(Bucket="faults", Key="a.jsonl", Body=path.read_bytes())
    with Server(tmp_path) as server:
        source = {"web": f"{server.url}/a.jsonl", "S3": on_s3(s3, "a.jsonl"), "fsspec": f"local://{path}"}.get(
            place, path
        )
        batches = iter(PackedLoader(PackedDataset(source, small, 64, buffer_bytes=3000, epochs=2), 8))
        next(batches)
        with path.open("r+b") as file:
            file.write(other)
        s3[0].put_object(Bucket="faults", Key="a.jsonl", Body=other)
        with pytest.raises(DataError, match=r"a\.\w+ was edited"):
            list(batches)


@pytest.mark.parametrize("place", ["disk", "disk, mapped", "web", "S3", "fsspec"])
def test_a_new_date_or_etag_does_not_stop_the_job(tmp_path, s3, small, texts, monkeypatch, place):
    path = Path(write(tmp_path / ("a.arrow" if "mapped" in place else "a.jsonl"), texts[:90]))
    s3[0].put_object(Bucket="faults", Key="a.jsonl", Body=path.read_bytes())
    with Server(tmp_path) as server:
        remote = {"web": f"{server.url}/a.jsonl", "S3": on_s3(s3, "a.jsonl"), "fsspec": f"local://{path}"}
        expected, loader = (
            PackedLoader(PackedDataset(source, small, 64, buffer_bytes=16_000, epochs=3), 8)
            for source in (path, remote.get(place, path))
        )
        expected, found = digests(expected), digests(loader, 1)
        os.utime(path, (1, 1))
        if place == "S3":  # an upload in parts gives the same bytes another ETag
            key = {"Bucket": "faults", "Key": "a.jsonl"}
            key["UploadId"] = s3[0].create_multipart_upload(**key)["UploadId"]
            part = {"ETag": s3[0].upload_part(**key, PartNumber=1, Body=path.read_bytes())["ETag"], "PartNumber": 1}
            assert s3[0].complete_multipart_upload(**key, MultipartUpload={"Parts": [part]})["ETag"] != part["ETag"]
        assert found + digests(loader) == expected


def test_expired_credentials_are_renewed_once_and_then_named(s3, small, monkeypatch):
    errors = [(400, "ExpiredToken")]
    fail_s3(monkeypatch, lambda method, arguments: method == "GetObject" and errors and errors.pop())
    assert trained_texts(on_s3(s3, "corpus/top.jsonl"), small) == ["top.jsonl"]
    errors += [(400, "ExpiredToken")] * 9
    with pytest.raises(DataError, match=r"HTTP 400 \(ExpiredToken\). Renew the credentials"):
        stream_of(on_s3(s3, "corpus/top.jsonl"), small)


class Troubled(MemoryFileSystem):
    protocol, cachable, trouble = "troubled", False, None

    def info(self, path, **options):
        return Troubled.trouble()


@pytest.fixture
def troubled():
    fsspec.register_implementation("troubled", Troubled, clobber=True)
    return Troubled


def test_a_refusal_of_gcsfs_is_not_retried(troubled, small, caplog):
    def forbidden():
        raise OSError("Forbidden: b/bucket/o\nThe caller does not have permission")

    troubled.trouble = forbidden
    with pytest.raises(DataError, match=r"HTTP 403. Check the credentials"):
        PackedDataset("troubled://bucket/corpus", small)
    assert "trying again" not in caplog.text


@pytest.fixture
def stuck(monkeypatch):
    """A call that blocks until the test is over."""
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(threads, "LONGEST_WAIT", 0.6)
    release = threading.Event()
    yield lambda *arguments: release.wait()
    release.set()


def test_a_stalled_listing_is_logged_and_given_up(troubled, stuck, tree, small, caplog, monkeypatch):
    troubled.trouble = stuck
    with pytest.raises(DataError, match="TimeoutError, with no success within 1 s"):
        PackedDataset(Source("troubled://bucket/corpus", retry_seconds=1), small)
    assert "still looking up troubled://bucket/corpus" in caplog.text
    monkeypatch.setattr(os, "scandir", stuck)
    with pytest.raises(DataError, match=f"Gave up on listing {tree}"):
        PackedDataset(tree, small)
    assert f"still listing {tree}" in caplog.text


def test_a_stalled_read_or_function_is_logged_and_given_up(stuck, tree, small, caplog, monkeypatch):
    with pytest.raises(DataError, match="Gave up on reading the first row of the function"):
        PackedDataset(lambda: [stuck()], small).state_dict()
    sampled, dataset = (
        PackedDataset(
            Source(tree / "top.jsonl", special_tokens=own, join_rows=own and False), small, engine="tokenizers"
        )
        for own in (None, "text")
    )
    monkeypatch.setattr(os, "pread", stuck)
    for action in (lambda: next(iter(sampled)), lambda: next(iter(dataset)), dataset.estimate):
        with pytest.raises(DataError, match="Gave up on reading"):
            action()
    assert "no batch for" in caplog.text


@pytest.mark.parametrize(
    ("call", "number"),
    [*((call, errno.ESTALE) for call in ["pread", "open", "fstat", "stat", "scandir"]), ("pread", errno.EIO)],
)
def test_a_passing_fault_of_the_file_system_is_retried(tmp_path, small, texts, monkeypatch, caplog, call, number):
    for at, name in enumerate(["a.jsonl", "b.parquet", "c.arrow"]):
        write(tmp_path / name, texts[50 * at :][:50])
    original, faults = getattr(os, call), iter([True, False] * 3)

    def failing(first, *rest, **options):
        is_ours = threading.current_thread().name == "streampack" and (
            isinstance(first, int) or str(tmp_path) in str(first)
        )
        return raise_(number) if is_ours and next(faults, False) else original(first, *rest, **options)

    monkeypatch.setattr(os, call, failing)
    assert trained_texts(tmp_path, small) == texts[:150] and "trying again" in caplog.text
    faults = iter(lambda: True, False)
    with pytest.raises(DataError, match=f"{os.strerror(number)}, with no success within 300 s"):
        stream_of(Source(tmp_path, on_error="skip-file"), small)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["web", "Hub"])
def test_a_random_fault_at_a_random_request(tmp_path, small, texts, place):
    suffixes = ["jsonl", "jsonl.gz", "parquet", "arrow"]
    for number, suffix in enumerate(suffixes):
        write_files(tmp_path / COMMIT / f"{number}" / "in", texts[24 * number :][:24], 2, suffix)
    passing = [408, 429, 500, 503, "drop", "reset", "hang", (429, {"Retry-After": "0.1"})]

    def batches(source):
        with PackedLoader(PackedDataset(source, small, 64, buffer_bytes=20_000), 16) as loader:
            return digests(loader)

    with Server(tmp_path) as server, Server(tmp_path) as server.cdn:
        server.commits, server.page_size, server.cdn.epoch, server.requests = [COMMIT], 5, 0, server.cdn.requests
        url = f"{server.url}/{COMMIT}/" if place == "web" else "hf://datasets/org/data"
        options = {"storage_options": {"endpoint": server.url}} if place == "Hub" else {}
        expected, rng, outcomes = batches(tmp_path / COMMIT), random.Random(place), set()
        assert batches(Source(url, **options)) == expected
        count = len(server.requests)
        for trial, fault in enumerate(rng.sample([*passing, 400, 401, 403, 404], 12)):
            first = rng.randint(1, count if trial % 2 else 9)
            spoilt = range(first, first + rng.choice([1, 1, 2, 10**6 if trial % 5 == 0 else 1]))
            server.requests.clear()
            server.fault = server.cdn.fault = lambda number, f=fault, s=spoilt: f if number in s else None
            try:
                assert batches(Source(url, retry_seconds=2.5, on_error="skip-file", **options)) == expected, (
                    fault,
                    spoilt,
                )
                outcomes.add("same")
            except DataError as error:
                assert (fault not in passing or len(spoilt) > 2) and "Cannot read" in str(error), (fault, spoilt)
                outcomes.add("error")
    assert outcomes == {"same", "error"}


@pytest.mark.parametrize(("suffix", "files"), [("jsonl.gz", 1300), ("parquet", 130), ("arrow", 130)])
def test_a_run_needs_few_open_files(tmp_path, small, monkeypatch, suffix, files):
    """macOS allows a process 256, of which the program has its own."""

    def slowly(*arguments):
        time.sleep(0.0002)  # as on a network's file system, so that all the threads are at work together
        return pread(*arguments)

    resource, pread = pytest.importorskip("resource"), os.pread
    write_files(tmp_path, [f"Text {number}." * 20 for number in range(2600)], files, suffix)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(os, "pread", slowly)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        with PackedLoader(PackedDataset(tmp_path, small, 16, lanes=32, buffer_bytes=1000), 32) as loader:
            assert len(digests(loader, 3)) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
