"""Files as people save them, and files that are broken."""

import codecs
import gzip
import json
import os
from pathlib import Path

import pytest
from support import COMPRESSORS, assert_resumes, digests, expected_stream, real_tokens, stream_of, write

from streampack import DataError, PackedDataset, PackedLoader, Source

ROWS = [f'Row {n} of café \u2028 \u2029 \x85 text, with "quotes"; more' for n in range(150)] + ["null", "NA", "text"]
SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip under a plain name": lambda text: gzip.compress(text.encode()),
}


def fails(source, tokenizer, pattern, **options):
    with pytest.raises(DataError, match=pattern):
        stream_of(source, tokenizer, **options)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "CSV", "txt"])
@pytest.mark.parametrize("way", SAVED)
def test_ways_of_saving_give_the_same_tokens(tmp_path, small, suffix, way):
    path = tmp_path / f"my [data].{suffix}"
    write(path, ROWS)
    path.write_bytes(SAVED[way](path.read_bytes().decode().replace("\r\n", "\n")))
    assert stream_of(Source(path, sample_by="line"), small, buffer_bytes=3000) == expected_stream(small, ROWS)


def test_other_columns_do_not_matter(tmp_path, small):
    lines = ['{"text": "a", "x": NaN}', '{"x": [1], "Text": "b"}', '{"x": 1e999, "text": "c"}', '{"text": NaN}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, '\ufeff{"text": "d"}']))
    assert stream_of(tmp_path, small) == expected_stream(small, "abcd")


@pytest.mark.parametrize(
    "content",
    [
        'id;Text\n1;a, b\n2;"c;d"\n',
        'Export of 2024\n\nid,text\n1,"a, b"\n2,c;d\n',
        'Text\nid;text\n1;a, b\n;\n2;"c;d"\n',
        'Report,,\n,,\nid, text ,\n1,"a, b",\n2,c;d,\n',
        '# Exported today\n# By: me\ntext\n"a, b"\nc;d\n',
        'sep=;\nid;text\n1;a, b\n2;"c;d"\n',
        'id, text\n1, "a, b"\n2, c;d\n',
        'text\n"a, b"\nc;d\n',
        "text\tid\na, b\t1\ntext\tid\nc;d\t2\n",
    ],
)
def test_csv_dialects(tmp_path, small, content):
    (tmp_path / "a.csv").write_text(content)
    assert stream_of(tmp_path, small) == expected_stream(small, ["a, b", "c;d"])


@pytest.mark.parametrize("text", ["text", lambda row: row["text"]])
@pytest.mark.parametrize("content", [",text\n0,one\n1,Text\n2,three\n", "text\none\nText\nthree\n"])
def test_a_cell_that_reads_text_is_no_header(tmp_path, small, content, text):
    (tmp_path / "a.csv").write_text(content)
    assert stream_of(tmp_path, small, text=text) == expected_stream(small, ["one", "Text", "three"])


def test_rows_above_the_header_are_never_left_out_in_silence(tmp_path, small, caplog):
    (tmp_path / "a.csv").write_text("id,type,content\n1,text,Hello\n2,html,World\n")
    fails(tmp_path, small, "no column 'text'.*'content'")
    (tmp_path / "a.csv").write_text("Report, final\n\nid,text\n1,Hello\n")
    assert stream_of(tmp_path, small) == expected_stream(small, ["Hello"])
    assert "line 3 is taken as the header" in caplog.text


def test_tsv_without_quoting(tmp_path, small):
    rows = ['"I will go, he said.', "second", 'It measured 12"', '"Quoted."']
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{row}\n" for n, row in enumerate(rows)))
    fails(Source(tmp_path, on_error="skip"), small, "line 2.*meant to.*{'quoting': 0}.*just text.*{'quoting': 3}")
    assert stream_of(Source(tmp_path, csv_options={"quoting": 3}), small) == expected_stream(small, rows)
    merged = ["I will go, he said.\n1\tsecond\n2\tIt measured 12", "Quoted."]
    assert stream_of(Source(tmp_path, csv_options={"quoting": 0}), small) == expected_stream(small, merged)


def test_csv_with_cr_after_rows_and_lf_in_cells(tmp_path, small):
    (tmp_path / "a.csv").write_bytes(b'id,text\r1,"a\nb"\r2,c\r')
    fails(tmp_path, small, "some lines with CR and others with LF.*CSV UTF-8")
    (tmp_path / "a.csv").write_bytes(codecs.BOM_UTF8 + b'id,text\r\n1,"a\nb"\r\n2,c')  # as Excel saves that
    assert stream_of(tmp_path, small) == expected_stream(small, ["a\nb", "c"])


def test_csv_rows_reach_a_text_function(tmp_path, small):
    (tmp_path / "a.csv").write_text("A title\ntitle;body\né;b\nc;d\n", "utf-8")
    assert stream_of(tmp_path, small, text=lambda row: row["title"] + row["body"]) == expected_stream(
        small, ["éb", "cd"]
    )


def test_csv_field_above_the_limit_of_pythons_parser_and_the_window(tmp_path, small):
    rows = ["before", 'a "quoted" line,\n' * 30_000, *ROWS]
    path = write(tmp_path / "a.csv", rows)
    loader = PackedLoader(PackedDataset(path, small, 4096, shuffle=False, buffer_bytes=100_000), 16)
    assert small.decode(real_tokens(loader)).split(small.eos_token)[:-1] == rows
    assert_resumes(lambda: PackedLoader(loader.dataset, 16), every=3, following=1)


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_lone_surrogate_is_replaced_and_counted(tmp_path, small, suffix):
    row = '{"text": "a\\ud83db \\ud83d\\ude00"}'
    (tmp_path / f"a.{suffix}").write_text(row if suffix == "jsonl" else f"[{row}]")
    loader = PackedLoader(PackedDataset(tmp_path, small), 1)
    assert real_tokens(loader) == expected_stream(small, ["a\ufffdb \U0001f600"])
    assert loader.stats.repaired_rows == 1


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "café"}\n', "line 2"),
        ("a.csv", "text\na\ncafé\n", "line 3"),
        ("a.txt", "a\ncafé", "line 2"),
        ("a.json", '["a", "café"]', "row 0"),
    ],
)
def test_another_encoding_is_named_and_then_read(tmp_path, small, name, content, where):
    (tmp_path / name).write_bytes(content.encode("cp1252"))
    fails(tmp_path, small, rf"{name}, {where}.*encoding=")
    found = stream_of(Source(tmp_path, encoding="cp1252", sample_by="line"), small)
    assert found == expected_stream(small, ["a", "café"])


def test_rows_under_an_unknown_extension_are_not_taken_for_text(tmp_path, small):
    (tmp_path / "part-00000.gz").write_bytes(gzip.compress(b'{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}\n'))
    fails(tmp_path, small, "format='jsonl'")
    assert stream_of(Source(tmp_path, format="jsonl"), small) == expected_stream(small, "ab")


def test_utf16_without_a_mark_is_not_misread(tmp_path, small):
    (tmp_path / "a.txt").write_bytes("plain words".encode("utf-16-le"))
    fails(tmp_path, small, "utf-16-le")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_missing_column_lists_those_present(tmp_path, small, suffix):
    fails(write(tmp_path / f"a.{suffix}", ROWS), small, rf"a\.{suffix}.*'body'.*'id', 'text'.*text=", text="body")


@pytest.mark.parametrize("suffix", [*(f"jsonl.{name}" for name in COMPRESSORS), "parquet", "arrow", "feather", "json"])
@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_truncation_is_an_error_even_when_skipping(tmp_path, small, suffix, kept):
    path = write(tmp_path / f"a.{suffix}", ROWS)
    os.truncate(path, int(os.path.getsize(path) * kept))
    fails(Source(path, on_error="skip"), small, rf"a\.{suffix}.*truncated")


def test_arrow_without_its_end_marker(tmp_path, small):
    stream, file = (Path(write(tmp_path / f"a.{suffix}", ROWS)) for suffix in ("arrow", "feather"))
    for path in (stream, file):
        os.truncate(path, path.read_bytes().rindex(b"\xff\xff\xff\xff\0\0\0\0"))
    with pytest.raises(DataError, match=r"no end marker.*truncated.*skip-file"):
        PackedDataset(Source(stream, on_error="skip"), small)
    assert stream_of(Source(stream, on_error="skip-file"), small) == expected_stream(small, ROWS)
    fails(file, small, "truncated")  # this format has to end with an index


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_damaged_second_member(tmp_path, small, compression):
    member = COMPRESSORS[compression](b"a line\n")
    (tmp_path / f"a.txt.{compression}").write_bytes(member + b"\x07" + member[1:] * 3)
    fails(tmp_path, small, "corrupt")


def test_gzip_checksum_is_verified(tmp_path, small):
    member = bytearray(gzip.compress(b"a line\n", 0))
    member[-10] ^= 1
    (tmp_path / "a.txt.gz").write_bytes(member)
    fails(tmp_path, small, "corrupt")


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "arrow", "csv", "txt"])
def test_git_lfs_pointer(tmp_path, small, suffix):
    (tmp_path / f"a.{suffix}").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n")
    fails(tmp_path, small, "git lfs pull")


def test_nothing_to_read(tmp_path, small):
    fails(f"{tmp_path}/*.jsonl", small, "No file matches")
    fails(tmp_path / "absent.jsonl", small, "absent.jsonl: No such file")
    fails(write(tmp_path / "empty.jsonl", []), small, "is empty", epochs=None)
    for suffix in ("jsonl", "parquet", "csv"):
        for options in ({}, {"epochs": None, "lanes": 3}):
            fails(write(tmp_path / f"blank.{suffix}", [None, " "]), small, "holds no text", **options)


def test_file_named_twice(tmp_path, small):
    path = write(tmp_path / "a.jsonl", ROWS)
    fails([path, f"{tmp_path}/*.jsonl"], small, "named 2 times")


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("rows", [ROWS[:-1], [*ROWS, "appended"], ["put first", *ROWS]], ids=["cut", "grown", "moved"])
def test_file_that_changes_while_being_read(tmp_path, small, rows, on_error):
    path = write(tmp_path / "a.jsonl", ROWS)
    dataset = PackedDataset(Source(path, on_error=on_error), small)
    write(path, rows)
    with pytest.raises(DataError, match="changed size"):
        next(iter(dataset))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "csv", "txt", "parquet", "arrow"])
@pytest.mark.parametrize("sample_by", ["line", "paragraph"])
def test_row_above_the_limit(tmp_path, small, suffix, sample_by):
    path = write(tmp_path / f"a.{suffix}", ["a", "x" * 700_000, "b"])
    fails(Source(path, max_row_bytes=10_000, sample_by=sample_by), small, rf"a\.{suffix}, (line|row) \d.*max_row_bytes")


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_row_above_the_limit_can_be_skipped(tmp_path, small, suffix):
    source = Source(write(tmp_path / f"a.{suffix}", ["a", "x" * 700_000, "b"]), max_row_bytes=9000, on_error="skip")
    assert stream_of(source, small) == expected_stream(small, "ab")


def test_bomb_is_refused_before_it_is_unpacked(tmp_path, small):
    # A terabyte, were it unpacked.
    (tmp_path / "a.jsonl.bz2").write_bytes(COMPRESSORS["bz2"](b"a" * 10_000_000) * 100_000)
    fails(Source(tmp_path, max_row_bytes=1 << 20), small, "line 1.*max_row_bytes")
    write(tmp_path / "b.jsonl", ["A second file, with whose first rows the bomb's are compared."])
    fails(Source(tmp_path, max_row_bytes=1 << 20), small, "line 1.*max_row_bytes")


@pytest.mark.parametrize("content", ['{"text": "a", "x": %s}', '[{"text": "a", "x": %s}]'])
def test_absurd_nesting(tmp_path, small, content):
    (tmp_path / "a.json").write_text(content % ("[" * 200_000 + "]" * 200_000))
    fails(tmp_path, small, "nested too deeply")


@pytest.mark.parametrize(
    ("content", "message"),
    [("id,text\n1,a\n2,b,c\n", "line 3.*3 fields"), ('id,text\n1,"a\n2,b\n3,c\n', "line 2.*not valid CSV")],
)
def test_ambiguous_csv(tmp_path, small, content, message):
    (tmp_path / "a.csv").write_text(content)
    fails(tmp_path, small, message)


def test_skipping_counts_the_same_after_a_resume(tmp_path, texts, small):
    bad = [b"{broken", b'{"text": 5}', b'{"other": "a"}', b'{"text": "\xff"}', b'{"text": "a"} {"text": "b"}']
    lines = [json.dumps({"text": text}).encode() + b"\n" + bad[n % 5] * (n % 3 == 0) for n, text in enumerate(texts)]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(lines))
    source = Source(tmp_path, on_error="skip")
    assert stream_of(source, small) == expected_stream(small, texts)
    whole, first, second = (PackedLoader(PackedDataset(source, small, 64, buffer_bytes=6000), 8) for _ in range(3))
    head = digests(first, 50)
    second.load_state_dict(first.state_dict())
    assert head + digests(second) == digests(whole)
    assert first.stats.bad_rows + second.stats.bad_rows == whole.stats.bad_rows == 100


def test_skipping_does_not_hide_an_unreadable_file(tmp_path, texts, small):
    write(tmp_path / "a.jsonl", texts)
    (tmp_path / "b.jsonl").write_text('{"content": "a"}\n' * 500)
    fails(Source(tmp_path, on_error="skip"), small, r"b\.jsonl.*No row of it can be read", buffer_bytes=3000)


@pytest.mark.parametrize("lines", [5, 9000])
def test_skipping_in_running_text_costs_only_the_bad_lines(tmp_path, small, lines):
    good = [f"Line {n} of the running text\n" for n in range(lines)]
    data = [line.encode() for line in good]
    for at in (lines, lines // 2, 0):
        data.insert(at, b"caf\xe9\n")
    (tmp_path / "a.txt").write_bytes(b"".join(data))
    (tmp_path / "b.txt").write_text("second")
    loader = PackedLoader(PackedDataset(Source(tmp_path, on_error="skip"), small, shuffle=False), 8)
    assert small.decode(real_tokens(loader)).split(small.eos_token) == ["".join(good), "second", ""]
    assert loader.stats.bad_rows == 3


def test_running_text_keeps_its_end_when_a_whole_piece_is_bad(tmp_path, small):
    (tmp_path / "a.txt").write_bytes(b"good line\n" * 5000 + b"caf\xe9 " * 30_000)
    (tmp_path / "b.txt").write_text("second")
    found = small.decode(stream_of(Source(tmp_path, on_error="skip"), small))
    assert found.split(small.eos_token) == ["good line\n" * 5000, "second", ""]
    (tmp_path / "a.txt").write_bytes(b"caf\xe9 " * 60_000)
    fails(Source(tmp_path, on_error="skip"), small, "No row of it can be read")


@pytest.mark.parametrize("suffix", ["arrow", "feather", "arrow.gz"])
def test_joined_arrow_files_are_refused(tmp_path, small, suffix):
    path = tmp_path / f"a.{suffix}"
    write(path, ROWS)
    path.write_bytes(path.read_bytes() * 2)
    fails(path, small, "goes on after its end marker")


@pytest.mark.parametrize("packing", ["best-fit", "none"])
def test_text_that_gives_no_tokens_never_spins(bert, packing):
    dataset = PackedDataset(lambda: ["\u200b\x01"], bert, objective="mlm", packing=packing, epochs=None)
    with pytest.raises(DataError, match="none of it into tokens"):
        next(iter(dataset))


CUT = {
    "a.jsonl": b'{"text": "one"}\n{"text": "two"}\n{"text": "thr',
    "nested.jsonl": b'{"text": "one"}\n{"text": "two"}\n{"meta": {"a": 1}',
    "zeros.jsonl": b'{"text": "one", "a": "' + b"a" * 900 + b'"}\n{"text": "two"}\n' + bytes(20),
    "quoted.csv": b'id,text\n1,one\n2,two\n3,"thr',
    "short.csv": b"id,text,score\n1,one,0\n2,two,0\n3,thr",
    "a.txt": "one\ntwo\n中文".encode()[:-1],
    "wiki_00": b"".join(b'<doc id="1" title="T">\n%b\n</doc>\n' % text for text in (b"one", b"two", b"thr"))[:-8],
    "a.arrow.gz": None,
}


@pytest.mark.parametrize("name", CUT)
def test_a_file_that_breaks_off_in_a_row_is_no_mere_bad_row(tmp_path, small, name):
    path = tmp_path / name
    path.write_bytes(CUT[name] or gzip.compress(Path(write(tmp_path / "a.arrow", ["one", "two"])).read_bytes()[:-8]))
    fails(Source(path, sample_by="line", on_error="skip"), small, "(truncated|broken download).*skip-file")
    found = stream_of(Source(path, sample_by="line", on_error="skip-file"), small)
    assert found == expected_stream(small, ["one", "two"])


@pytest.mark.parametrize("name", ["b.parquet", "b.arrow", "b.jsonl.gz", "b.tar"])
def test_a_file_of_no_bytes_is_truncated_if_its_format_has_a_header(tmp_path, small, name):
    (tmp_path / name).touch()
    paths = [write(tmp_path / "a.jsonl", ROWS), tmp_path / name]
    fails(paths, small, f"{name} has no bytes.*truncated")
    for options in ({"on_error": "skip-file"}, {"exclude": name}):
        assert stream_of(Source(paths, **options), small) == expected_stream(small, ROWS)
