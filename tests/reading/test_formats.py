"""Every format gives each row once, however it is cut, shared and resumed."""

import csv
import json
import os
from collections import Counter
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    COMPRESSORS,
    documents,
    expected_counts,
    expected_documents,
    expected_stream,
    joined,
    needs,
    prose,
    real_tokens,
    split_after,
    stream_of,
    through_json,
    write,
    write_files,
    zstd,
)

from streampack import PackedDataset, PackedLoader, Source
from streampack.storage.disk import Disk

ROW_FORMATS = ["jsonl", "ndjson.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "json", "json.gz", "csv", "tsv.gz"]
ROW_FORMATS += ["parquet", "arrow", "arrow.zst", "feather"]
AWKWARD = st.sampled_from(
    ['"', ",", "\t", " ", "\n", "\r\n", "\\", "\u2028", "\x85", "é", "\U0001f600", "null", "word " * 30]
)
TEXT = st.lists(AWKWARD | st.characters(exclude_categories=["Cs"], min_codepoint=1), max_size=12).map("".join)
CUTS = {
    "buffer_bytes": st.integers(1, 5000),
    "lanes": st.integers(1, 4),
    "stop": st.integers(0, 30),
    "shuffle": st.booleans(),
}


def assert_each_once(source, tokenizer, texts, stop, **options):
    def make():
        return PackedLoader(PackedDataset(source, tokenizer, 4096, packing="none", **options), 2)

    first, second = make(), make()
    batches = list(islice(first, min(stop, len(texts) // 2)))
    second.load_state_dict(through_json(first.state_dict()))
    found = split_after(real_tokens([*batches, *second]), tokenizer.eos_token_id)
    assert sorted(found) == sorted(expected_documents(tokenizer, texts))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [each for each in ROW_FORMATS if not each.endswith(("bz2", "xz"))])
@settings(max_examples=8)
@given(bodies=st.lists(TEXT, min_size=3, max_size=70), files=st.integers(1, 3), **CUTS)
def test_rows_arrive_once(tmp_path_factory, small, suffix, bodies, files, **options):
    texts = [f"{body}{index}{body[::-1][:3]}" for index, body in enumerate(bodies)]
    folder = write_files(tmp_path_factory.mktemp("rows"), texts, files, suffix)
    # Quoted tabs and line ends can make a TSV file ambiguous, and it is then refused until the user says which it is.
    source = Source(folder, csv_options={"quoting": csv.QUOTE_MINIMAL}) if "tsv" in suffix else folder
    assert_each_once(source, small, texts, **options)


@pytest.mark.slow
@pytest.mark.parametrize("sample_by", ["line", "paragraph"])
@pytest.mark.parametrize("compression", [None, "gz"])
@settings(max_examples=15)
@given(
    groups=st.lists(st.lists(TEXT, min_size=1, max_size=3), min_size=1, max_size=40),
    gap=st.sampled_from(["\n\n", "\n \n", "\n\n\n\t\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    ending=st.sampled_from(["", "\n", "\n\n"]),
    **CUTS,
)
def test_lines_and_paragraphs_arrive_once(
    tmp_path_factory, small, sample_by, compression, groups, gap, newline, ending, **options
):
    groups = [[f"{n}.{line}".replace("\n", "").replace("\r", "") for line in group] for n, group in enumerate(groups)]
    paragraphs = ["\n".join(group) for group in groups]
    data = (gap.join(paragraphs) + ending).replace("\n", newline).encode()
    path = tmp_path_factory.mktemp("text") / (f"a.txt.{compression}" if compression else "a.txt")
    path.write_bytes(COMPRESSORS[compression](data) if compression else data)
    texts = paragraphs if sample_by == "paragraph" else [line for group in groups for line in group]
    assert_each_once(Source(path, sample_by=sample_by), small, texts, **options)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    size=st.integers(1, 400_000),
    filling=st.sampled_from([" é", "\r\n", "中文。", "\U0001f600 "]),
    compressed=st.booleans(),
    **CUTS,
)
@example(size=98_304, filling=" é", compressed=False, buffer_bytes=1, lanes=2, stop=1, shuffle=True)
def test_running_text_arrives_once(tmp_path_factory, small, size, filling, compressed, stop, **options):
    text = ("start" + (filling * 3).join(prose())).encode()[:size].decode(errors="ignore").rstrip("\r")
    path = tmp_path_factory.mktemp("text") / ("a.txt.xz" if compressed else "a.txt")
    path.write_bytes(COMPRESSORS["xz"](text.encode()) if compressed else text.encode())
    first, second = (PackedLoader(PackedDataset(path, small, 256, **options), 4) for _ in range(2))
    batches = list(islice(first, min(stop, size // 8000)))
    second.load_state_dict(first.state_dict())
    assert Counter(real_tokens([*batches, *second])) == expected_counts(small, [text.replace("\r\n", "\n")])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ROW_FORMATS)
def test_file_order_and_locations(tmp_path, texts, small, suffix):
    texts = [text.replace("\n", " ") for text in texts[:120]]
    path = write(tmp_path / f"a.{suffix}", texts)
    assert stream_of(path, small, buffer_bytes=7000) == expected_stream(small, texts)
    dataset = PackedDataset(path, small, 4096, packing="none", extras=["document_ids"], buffer_bytes=7000)
    for block in islice(dataset, 12):
        location = dataset.locate(block["document_ids"][0])
        text = texts[location.row - suffix.startswith(("csv", "tsv"))]
        assert (location.file, real_tokens([block])) == (path, expected_stream(small, [text]))


@pytest.mark.parametrize("suffix", ["parquet", "json", "jsonl"])
def test_more_files_than_planning_looks_into(tmp_path, texts, small, suffix):
    folder = write_files(tmp_path, texts, 70, suffix)
    odd = tmp_path / "z.jsonl"  # planned as ranges, and not fit for them
    odd.write_bytes("".join(json.dumps({"text": text}) + "\n" for text in documents(30, 1)).encode("utf-16"))
    assert_each_once(folder, small, texts + documents(30, 1), 9, lanes=4, buffer_bytes=2000)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_member_is_read(tmp_path, texts, small, compression):
    path = tmp_path / f"a.jsonl.{compression}"
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    members = [lines[:5], b"", *(lines[start : start + 9000] for start in range(5, len(lines), 9000))]
    path.write_bytes(b"".join(map(COMPRESSORS[compression], members)) + bytes(8))
    assert stream_of(path, small) == expected_stream(small, texts)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_chunks_may_end_anywhere_in_an_archive(tmp_path, small, monkeypatch, compression):
    path, line = tmp_path / f"a.txt.{compression}", b"many words " * 40_000 + b"\n"
    path.write_bytes(COMPRESSORS[compression](line) + COMPRESSORS[compression](b"end"))
    monkeypatch.setattr("streampack.storage.content._PACKED_CHUNK_BYTES", 1)
    assert stream_of(path, small) == expected_stream(small, [line.decode() + "end"])


def test_zstd_with_the_longest_window(tmp_path, texts, small):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    data = packer.compress(lines) + packer.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(data)
    (tmp_path / "a.jsonl.zst").write_bytes(data)
    assert stream_of(tmp_path / "a.jsonl.zst", small) == expected_stream(small, texts)


def count_reads(monkeypatch):
    sizes, original = [], Disk.read
    monkeypatch.setattr(Disk, "read", lambda self, file, a, b: sizes.append(b - a) or original(self, file, a, b))
    return sizes


def test_one_archive_is_unpacked_once_an_epoch(tmp_path, small, monkeypatch):
    path = tmp_path / "a.jsonl.gz"
    write(path, documents(4000))
    source = Source(path, special_tokens="text", join_rows=False)  # so that no sample is read
    dataset = PackedDataset(source, small, buffer_bytes=50_000, epochs=2)
    dataset.runtime.run.spec.sources[0].corpus.drift()  # but this one, which a run takes once
    sizes = count_reads(monkeypatch)
    list(PackedLoader(dataset, 8, threads=2))
    assert sum(sizes) == 2 * path.stat().st_size


def test_parquet_reads_only_the_text_column(tmp_path, texts, small, monkeypatch):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [os.urandom(30_000) for _ in texts], "text": texts}), path)
    dataset, sizes = PackedDataset(path, small, 64, shuffle=False), count_reads(monkeypatch)
    assert real_tokens(PackedLoader(dataset, 16)) == expected_stream(small, texts)
    assert sum(sizes) < path.stat().st_size / 20


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("text", ["meta.Body.text", "turns.1.say", "a.b", lambda row: row["a.b"]])
def test_nested_fields(tmp_path, texts, small, suffix, text):
    rows = [{"meta": {"body": {"n": 1, "text": t}}, "turns": [{"say": "x"}, {"say": t}], "a.b": t} for t in texts[:20]]
    rows.append({"meta": None, "turns": None, "a.b": None})
    path, table = tmp_path / f"a.{suffix}", pa.Table.from_pylist(rows)
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif suffix == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
    assert stream_of(path, small, text=text) == expected_stream(small, texts[:20])


@pytest.mark.parametrize(
    "kind",
    [
        pa.large_string(),
        pa.binary(),
        pytest.param(pa.string_view(), marks=needs("pyarrow", "21")),
        pa.dictionary(pa.int32(), pa.string()),
    ],
)
def test_parquet_column_types(tmp_path, texts, small, kind):
    pq.write_table(pa.table({"Text": pa.array(texts).cast(kind)}), tmp_path / "a.parquet")
    assert stream_of(tmp_path / "a.parquet", small) == expected_stream(small, texts)


def test_save_to_disk_folder_without_its_map_cache(tmp_path, texts, small):
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("cache-*"))
    assert stream_of(tmp_path, small) == expected_stream(small, texts)


def test_json_as_lines_strings_or_indented_objects(tmp_path, texts, small):
    rows, path = [{"text": text, "score": float("nan")} for text in texts], tmp_path / "a.json"
    for content in (
        "\n".join(map(json.dumps, rows)),
        json.dumps(rows),
        json.dumps(texts),
        "\n".join(json.dumps(row, indent=2) for row in rows),
    ):
        path.write_text(content)
        assert stream_of(path, small, buffer_bytes=9000) == expected_stream(small, texts)


def test_what_a_document_is_in_a_text_file(tmp_path, small):
    path = tmp_path / "a.txt"
    path.write_text("one\ntwo\n\nthree\nfour\n")
    assert stream_of(path, small) == expected_stream(small, ["one\ntwo\n\nthree\nfour\n"])
    assert stream_of(path, small, packing="none") == expected_stream(small, ["one", "two", "three", "four"])
    assert stream_of(Source(path, sample_by="paragraph"), small) == expected_stream(small, ["one\ntwo", "three\nfour"])
    assert len(joined(PackedLoader(PackedDataset(path, small, 32, objective="mlm-nsp"), 9))["input_ids"]) >= 2


def test_folder_of_data_leaves_out_what_is_not(tmp_path, texts, small, caplog):
    write(tmp_path / "b" / "data.JSONL", texts[:50])
    write(tmp_path / "a [1].parquet", texts[50:100])
    others = ["README.md", "LICENSE", ".hidden.jsonl", ".cache/x.jsonl", "dataset_info.json", "SHA256SUMS", "_SUCCESS"]
    for name in [*others, "b/data.JSONL.md5", "make.py", "logo.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not for training")
    for source in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/**"):
        assert stream_of(source, small) == expected_stream(small, texts[50:100] + texts[:50])
    assert "left out" in caplog.text and "README.md" in caplog.text
    assert stream_of(tmp_path / "README.md", small) == expected_stream(small, ["not for training"])


def test_one_large_stray_file_does_not_turn_data_into_text(tmp_path, texts, small, caplog):
    write(tmp_path / "train.json", texts[:3])
    (tmp_path / "scrape.log").write_text("fetched a page\n" * 9000)
    assert stream_of(tmp_path, small) == expected_stream(small, texts[:3])
    assert "scrape.log" in caplog.text


def test_folder_of_source_code(tmp_path, texts, small, caplog):
    names = [f"m{index:03}/{name}" for index in range(100) for name in ("__init__.py", "license.py", "package.json")]
    contents = [text[:20] if name.endswith("json") else text for name, text in zip(names, texts, strict=True)]
    for name, content in zip(names, contents, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
    (tmp_path / "m000" / "x.pyc").write_bytes(bytes(100))
    (tmp_path / "m001" / "loop").symlink_to(tmp_path)
    assert stream_of(tmp_path, small) == expected_stream(small, contents)
    assert "trained on as plain text" in caplog.text


def test_glob_under_a_folder_with_brackets(tmp_path, texts, small):
    write_files(tmp_path / "run [a] b", texts, 3)
    assert stream_of(f"{tmp_path}/run [a] b/part-00[01].jsonl", small) == expected_stream(small, texts[:200])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz"])
@pytest.mark.parametrize(("first_bytes", "count"), [(20, 111), (8188, 111), (9000, 111), (300_000, 111), (9000, 1)])
def test_rows_that_are_arrays_are_rows_however_long_the_first_is(tmp_path, texts, small, name, first_bytes, count):
    rows = [(" ".join(prose()) * 3)[:first_bytes], *texts][:count]
    data = "".join(json.dumps([text, "a label"]) + "\r\n\n" for text in rows).encode()
    (tmp_path / name).write_bytes(COMPRESSORS["gz"](data) if name.endswith("gz") else data)
    assert stream_of(tmp_path / name, small, text="0") == expected_stream(small, rows)
    if count > 1:
        assert stream_of(tmp_path / name, small, text=lambda row: row[0]) == expected_stream(small, rows)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_one_array_on_one_long_line_is_still_an_array_of_rows(tmp_path, texts, small, name):
    for rows, text in (
        ([{"text": text} for text in texts], "text"),
        ([[text] for text in texts], "0"),
        (texts, "text"),
    ):
        (tmp_path / name).write_text(json.dumps(rows) + "\n")
        assert stream_of(tmp_path / name, small, text=text) == expected_stream(small, texts)
