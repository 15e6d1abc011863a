"""Past each limit comes a refusal, and its remedy works. benchmarks/limits.py shows how soon, with larger files."""

import base64
import gzip
import io
import json
import re
import struct
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import documents, jsonl, put, run_python, trained_texts, write, write_files

from streampack import DataError, PackedDataset, PackedLoader, Source, StateError
from streampack._util import limits
from streampack._util.packed_json import checksum, zstd
from streampack.storage import archives

PROGRAM = """
import json, re, resource, sys, pyarrow.parquet
from streampack import PackedDataset, Source, StreamPackError

tokenizer, cases = sys.argv[1], json.load(open(sys.argv[2]))
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
for name, (path, options) in cases.items():
    copies, state = options.pop("copies", 1), options.pop("state", None)
    try:
        dataset = PackedDataset([Source(path, weight=1, **options)] * copies, tokenizer)
        dataset.load_state_dict(state) if state else sum(1 for _ in dataset)
    except (StreamPackError, ValueError) as error:
        print(f"{name}: {error}")
"""


def endless(path, head, unit, megabytes=3000):
    """Only so much of it is ever read, so it is a gzip file of equal members."""
    return put(path, gzip.compress(head) + gzip.compress(unit * (10_000_000 // len(unit)), 6) * (megabytes // 10))


def shared(cell, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [cell])


def arrow(path, column):
    with pa.ipc.new_stream(str(path), (table := pa.table({"text": column})).schema) as writer:
        writer.write_table(table)
    return path


def viewed(cell, count):
    one = pa.array([cell], pa.string_view()).buffers()
    return pa.Array.from_buffers(
        pa.string_view(), count, [None, pa.py_buffer(one[1].to_pybytes()[:16] * count), one[2]]
    )


def huge_state(state):
    """Its records say that they are a terabyte."""
    frame = zstd.compress(b"")[:4] + b"\xe0" + struct.pack("<Q", 1 << 40) + b"\x01\0\0"
    (_, header, _), run = state["seal"], base64.b64encode(frame).decode()
    where = [state[key] for key in ("version", "pass", "slot", "lanes", "worker")]
    return state | {"seal": [checksum(where, header, checksum(state["settings"], state["sources"], run)), header, run]}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_refusals_come_under_a_cap_on_memory(tmp_path, corpus, small_file):
    at, cell, low = tmp_path, "word " * 2_000_000, {"max_row_bytes": 8 << 20}  # the default takes 32 times as long
    pq.write_table(pa.table({"text": shared(cell, 2000)}), at / "cell.parquet", store_schema=False)
    with (at / "members.zip").open("wb") as file:  # its list is a hole of 2 GB
        file.write(b"PK\3\4")
        file.seek(2 << 30)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 9, 9, (2 << 30) - 4, 4, 0))
    (info := tarfile.TarInfo("a.txt")).size = 3 << 30
    cases = {
        "longer than": (endless(at / "line.jsonl.gz", b'{"text": "', b"a"), low),
        "1,048,576 lines": (endless(at / "lines.txt.gz", b"", b"a\n"), {"sample_by": "paragraph", **low}),
        "1,048,576 fields": (endless(at / "fields.csv.gz", b"id,text\n", b"ab," * 2_000_000 + b"\n"), low),
        "1,048,576 values. If": (endless(at / "values.jsonl.gz", b"", b'{"a":[' + b"[]," * 2_000_000 + b"0]}\n"), low),
        "key 'ids'": (endless(at / "ids.json.gz", b'{"ids": [', b"{},"), {"field": "rows", **low}),
        "row 0: the row is longer": (endless(at / "key.json.gz", b'{"', b"a"), {"field": "rows", **low}),
        "nested too deeply": (put(at / "deep.jsonl", '{"a": ' + "[" * 200_000), {}),
        "gz has .* of blank lines": (endless(at / "blank.txt.gz", b"", b" " * 99 + b"\n"), {"sample_by": "line"}),
        "jsonl has .* of blank lines": (put(at / "blank.jsonl", "\n" * 9_000_000), {}),
        "20,000 columns": (put(at / "wide.csv", "text," + ",".join(f"c{n}" for n in range(50_000)) + "\n"), {}),
        "row group 0: .* over 200 times": (at / "cell.parquet", {}),
        "cell.arrow: .* over 200 times": (arrow(at / "cell.arrow", shared(cell, 2000)), {}),
        "views.arrow: .* over 200 times": (arrow(at / "views.arrow", viewed(cell, 2000)), {}),
        "tar.gz: .* over 200 times": (put(at / "a.tar.gz", gzip.compress(info.tobuf() + b"a" * 9999)), {}),
        "wet.gz, row 0: the row is longer": (
            endless(at / "a.wet.gz", b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2999999999\r\n\r\n", b"a"),
            {},
        ),
        "5,000,000 members": (at / "members.zip", {}),
        "5,000,000 files": (at / "{0..999999}-{0..999999}.jsonl", {}),
        "10,001 sources": (corpus, {"copies": 10_001}),
        "1,073,741,824 bytes": (corpus, {"state": huge_state(PackedDataset(corpus, small_file).state_dict())}),
    }
    variables = {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # the others reserve far more than they use
    output = run_python(PROGRAM, small_file, put(at / "cases", json.dumps(cases, default=str)), env=variables)
    assert not [name for name in cases if not re.search(f"^{re.escape(name)}: .*{name}", output, re.MULTILINE)], output


def refusal(source, tokenizer, message):
    with pytest.raises(DataError, match=message):
        list(PackedLoader(PackedDataset(source, tokenizer), 64))


def test_what_expands_too_much_can_be_read_once_unpacked(tmp_path, small, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 1000)
    texts = ["ab" * 5000] * 30
    refusal(write(tmp_path / "a.jsonl.zst", texts), small, "unpack it first")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jsonl", jsonl(texts))
    refusal(tmp_path / "a.zip", small, "unpack it first")
    assert trained_texts(write(tmp_path / "a.jsonl", texts), small) == texts
    assert trained_texts(write(tmp_path / "b.jsonl.zst", documents(50)), small) == documents(50)


def test_blank_lines_below_the_limit_lose_nothing_and_a_skipped_file_is_counted(tmp_path, small, monkeypatch):
    monkeypatch.setattr(limits, "BLANK_BYTES", 400_000)
    blank = " " * 99 + "\n"
    for name, pack in (("a.jsonl", bytes), ("a.jsonl.gz", gzip.compress)):
        path = put(tmp_path / name, pack((jsonl("a") + blank * 3900 + jsonl("b") + blank * 3900 + jsonl("c")).encode()))
        assert trained_texts(path, small) == ["a", "b", "c"]
        refusal(put(path, pack((jsonl("a") + blank * 12_000 + jsonl("b")).encode())), small, "blank lines")
        loader = PackedLoader(PackedDataset(Source(path, on_error="skip-file"), small), 8)
        assert list(loader) and loader.stats.damaged_files
    refusal(put(tmp_path / "a.csv", "\n" * 70_000 + "text\na\n"), small, "no header")  # and not an empty file


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "a\n" * 90_000, {"sample_by": "paragraph"}),
        ("a.txt", "a\n\n" * 30 + "a\n" * 90_000, {"join_rows": "blank"}),
        ("a.csv", 'text\n"' + "a," * 90_000 + '"\n', {}),
        ("a.jsonl", json.dumps({"text": "a " * 90_000, "ids": [0] * 90_000}), {}),
        ("a.json", json.dumps({"ids": [0] * 400_000, "rows": ["a " * 90_000]}), {"field": "rows"}),
    ],
    ids=["paragraph", "join_rows", "csv", "jsonl", "field"],
)
def test_a_row_of_many_parts_is_read_with_a_higher_limit(tmp_path, small, monkeypatch, name, content, options):
    monkeypatch.setattr(limits, "most_parts", lambda row_bytes: row_bytes // 1000)
    path = put(tmp_path / name, content)
    refusal(Source(path, max_row_bytes=9_000_000, **options), small, r"9,000 \w+.*max_row_bytes")
    assert trained_texts(Source(path, max_row_bytes=1 << 30, **options), small)[-1].count("a") == 90_000


@pytest.mark.parametrize("depth", [200, 600])
def test_deep_json_is_read_or_refused(tmp_path, small, depth):
    path = put(tmp_path / "a.jsonl", '{"text": "a<mask>", "x": %s}\n' % ("[" * depth + "]" * depth))
    assert trained_texts(Source(path, text=lambda row: row["text"][0]), small) == ["a"]
    source = Source(path, processor=lambda row, seed: [(row["text"], True)], special_tokens="text")
    assert list(PackedDataset(source, small)) if depth == 200 else refusal(source, small, "nested too deeply") is None


@pytest.mark.parametrize(("limit", "value"), [("ROW_GROUP_ROWS", 20), ("ROW_GROUP_BYTES", 20_000)])
def test_smaller_row_groups_are_read(tmp_path, small, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    pq.write_table(table := pa.table({"text": documents(200)}), path := tmp_path / "a.parquet")
    refusal(path, small, "row_group_size=")
    pq.write_table(table, path := tmp_path / "b.parquet", row_group_size=10)
    assert trained_texts(path, small) == documents(200)


def test_columns_members_and_files_up_to_their_limits(tmp_path, small, monkeypatch):
    for limit in ("COLUMNS", "MEMBERS", "FILES"):
        monkeypatch.setattr(limits, limit, 40)

    def sources(count):
        at, texts = tmp_path / str(count), documents(count)
        rows = [{"text": text, **{f"c{n}": n for n in range(count - 1)}} for text in texts]
        yield from (write(at / f"a.{suffix}", rows) for suffix in ("csv", "parquet", "arrow"))
        with tarfile.open(at / "a.tar", "w") as tar, zipfile.ZipFile(at / "a.zip", "w") as zip_file:
            for number, data in enumerate(jsonl([text]).encode() for text in texts):
                (info := tarfile.TarInfo(f"{number}.jsonl")).size = len(data)
                tar.addfile(info, io.BytesIO(data))
                zip_file.writestr(info.name, data)
        folder = write_files(at / "files", texts, count)
        yield from (at / "a.tar", at / "a.zip", folder, f"{folder}/*.jsonl", [f"{folder}/*0.*", f"{folder}/*[1-9].*"])

    for source in sources(40):
        assert sorted(trained_texts(source, small)) == sorted(documents(40))
    for source in sources(41):
        refusal(source, small, "more than (the )?40 ")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_crowded_tar_archive_is_refused_before_most_of_it_is_parsed(tmp_path, small, monkeypatch, name):
    def packed(texts):
        with tarfile.open(tmp_path / f"{len(texts)}{name}", "w:gz" if "gz" in name else "w") as tar:
            for number, data in enumerate(map(str.encode, texts)):
                (info := tarfile.TarInfo(f"{'é' * (number % 2)}{number}.txt")).size = len(data)  # "é" adds a header
                tar.addfile(info, io.BytesIO(data))
        return tar.name

    monkeypatch.setattr(limits, "MEMBERS", 300)
    monkeypatch.setattr(archives, "_SAMPLED_MEMBERS", 10)
    texts = [f"text {number}" for number in range(299)] + ["\n".join(documents(100))]  # it seems crowded at first
    assert trained_texts(packed(texts), small) == texts
    offsets, parse = [], tarfile.TarFile.next
    path = packed(documents(900))
    monkeypatch.setattr(tarfile.TarFile, "next", lambda tar: offsets.append(tar.offset) or parse(tar))
    refusal(path, small, "more than 300 members")
    assert len(set(offsets)) < 50


@pytest.mark.parametrize("form", ["stream", "file", "gzip", "index", "index in zip"])
@pytest.mark.parametrize("is_dictionary", [False, True])
def test_a_compressed_arrow_batch_is_refused_before_it_is_unpacked(tmp_path, small, form, is_dictionary):
    def packed(name, size):
        other = pa.array(["a" * 777_777] * 2)
        table = pa.table({"text": ["one", "two"], "other": other.dictionary_encode() if is_dictionary else other})
        new, options = pa.ipc.new_stream if form in ("stream", "gzip") else pa.ipc.new_file, {"compression": "zstd"}
        with new(sink := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=1)
        data = sink.getvalue()
        if size:  # had pyarrow seen this, it would have run out of memory
            data = re.sub(rb"(?s).{8}(?=\x28\xb5\x2f\xfd)", struct.pack("<q", size), data)
        if "index" in form:  # as Polars writes it, with no mark before the schema
            data = data[:8] + b"none" + data[12:]
        if "zip" in form:
            with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
                archive.writestr("a.arrow", data)
            return archive.filename
        return put(
            tmp_path / f"{name}.arrow{'.gz' * (form == 'gzip')}", gzip.compress(data) if form == "gzip" else data
        )

    assert trained_texts(packed("a", None), small) == ["one", "two"]
    refusal(packed("b", 1 << 50), small, "over 200 times")


def test_a_state_that_could_not_be_loaded_is_not_saved(corpus, small, monkeypatch):
    monkeypatch.setattr(limits, "STATE_BYTES", 100)
    with pytest.raises(StateError, match="too many files"):
        PackedDataset(corpus, small).state_dict()
