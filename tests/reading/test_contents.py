"""Containers, markup and markers: each is read rightly or refused by its name, and each remedy works."""

import gzip
import json
import random
import struct
import zlib
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import Server
from support import (
    ROBERTA,
    assert_resumes,
    expected_counts,
    expected_stream,
    joined,
    jsonl,
    needs,
    pretrained,
    put,
    real_tokens,
    stream_of,
    trained_texts,
    write,
)
from test_archives import packed

from streampack import DataError, PackedDataset, PackedLoader, Source


def refused(source, tokenizer, pattern, **options):
    with pytest.raises(DataError, match=pattern) as caught:
        stream_of(source, tokenizer, **options)
    return str(caught.value)


def warc(records):
    head = "WARC/1.0\r\nWARC-Type: {}\r\nWARC-Target-URI: https://example.org/\r\nContent-Length: {}\r\n\r\n"
    return [(head.format(kind, len(body.encode())) + body + "\r\n\r\n").encode() for kind, body in records]


def wet(texts):
    return warc([("warcinfo", "software: a crawler\r\n"), *(("conversion", text) for text in texts)])


def articles(texts):
    escaped = (text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") for text in texts)
    return "".join(
        f'<doc id="{n}" url="u" title="T {n}">\nT {n}\n\n{text}\n\n</doc>\n' for n, text in enumerate(escaped)
    )


def stream_compressed(data, codec):
    return b"".join(
        pa.compress(part, codec, asbytes=True) for part in ([data[:999], data[999:]] if codec == "lz4" else [data])
    )


READ = {  # the file's name, its bytes, and the options that it needs
    "WET": ("a.warc.wet.gz", lambda texts: b"".join(map(gzip.compress, wet(texts))), {}),
    "WET, unpacked": ("a.warc.wet", lambda texts: b"".join(wet(texts)), {}),
    "WikiExtractor": ("wiki_00", articles, {}),
    "WikiExtractor, compressed": ("wiki_00.gz", lambda texts: gzip.compress(articles(texts).encode()), {}),
    "encoded twice": ("a.jsonl", lambda texts: "".join(json.dumps(jsonl([t])) + "\n" for t in texts), {}),
    "own EOS": (
        "a.jsonl",
        lambda texts: jsonl(f"{t}<|endoftext|>" + "\n" * (len(t) % 3) for t in texts),
        {"special_tokens": "parse"},
    ),
    "lz4": ("a.jsonl.lz4", lambda texts: stream_compressed(jsonl(texts).encode(), "lz4"), {}),
    "brotli": ("a.jsonl.br", lambda texts: stream_compressed(jsonl(texts).encode(), "brotli"), {}),
    "TinyStories": (
        "a.txt",
        lambda texts: "".join(f"{t}\n<|endoftext|>\n" for t in texts),
        {"delimiter": "<|endoftext|>"},
    ),
    "delimiter and CRLF": ("a.txt", lambda texts: "\n%%\n".join(texts).replace("\n", "\r\n"), {"delimiter": "\n%%\n"}),
    "under a key": (
        "a.json",
        lambda texts: json.dumps(
            {"info": [1, {"rows": 2}], "a": {"rows": [{"text": t} for t in texts]}, "z": 1}, indent=1
        ),
        {"field": "a.rows"},
    ),
    "pandas": ("a.json", lambda texts: json.dumps({"text": dict(enumerate(texts))}), {"field": "text"}),
    "Spark": (
        "a.csv",
        lambda texts: (
            "id,text\n" + "".join('1,"{}"\n'.format(t.replace("\\", "\\\\").replace('"', '\\"')) for t in texts)
        ),
        {"csv_options": {"escapechar": "\\"}},
    ),
    "no header": (
        "a.csv",
        lambda texts: "".join('1^"{}"\n'.format(t.replace('"', '""')) for t in texts),
        {"csv_options": {"fieldnames": ["id", "text"], "delimiter": "^"}},
    ),
}


@pytest.mark.parametrize("name", READ)
def test_read_rightly(tmp_path, small, texts, name):
    file, make, options = READ[name]
    put(tmp_path / file, make(texts))
    assert trained_texts(Source(tmp_path, **options), small, buffer_bytes=9000) == texts


@pytest.mark.slow
@pytest.mark.parametrize("name", READ)
def test_each_token_once_in_lanes_and_after_a_resume(tmp_path, small, texts, name):
    file, make, options = READ[name]
    texts = texts[:150]
    for number, part in enumerate([texts[:110], texts[110:115], texts[115:]]):
        put(tmp_path / str(number) / file, make(part))

    def loader():
        return PackedLoader(PackedDataset(Source(tmp_path, **options), small, 128, buffer_bytes=5000, lanes=3), 8)

    assert Counter(real_tokens(loader())) == expected_counts(small, texts)
    assert_resumes(loader, every=29, following=3)


@pytest.mark.parametrize("name", ["WET", "WET, unpacked", "WikiExtractor", "lz4", "brotli", "under a key"])
def test_a_cut_file_is_called_truncated(tmp_path, small, texts, name):
    file, make, options = READ[name]
    data = make(texts[:40])
    for kept in (0.41, 0.77):
        refused(Source(put(tmp_path / file, data[: int(len(data) * kept)]), **options), small, "truncated")


@pytest.mark.slow
@given(
    parts=st.lists(
        st.sampled_from(["=", "==", "<e>", "<", "e>", "\n", " ", "é", "word " * 9]), min_size=9, max_size=400
    ),
    delimiter=st.sampled_from(["<e>", "===", "é", "\n="]),
    buffer_bytes=st.integers(1, 3000),
    lanes=st.integers(1, 3),
)
def test_a_delimiter_splits_as_python_does(tmp_path_factory, small, parts, delimiter, buffer_bytes, lanes):
    content = "start " + "".join(parts)
    source = Source(put(tmp_path_factory.mktemp("text") / "a.txt", content), delimiter=delimiter)
    expected = [part.strip("\n") for part in content.split(delimiter) if part.strip()]
    found = real_tokens(PackedLoader(PackedDataset(source, small, 64, buffer_bytes=buffer_bytes, lanes=lanes), 8))
    assert Counter(found) == expected_counts(small, expected)


def test_a_delimiter_may_straddle_the_chunks(tmp_path, small, texts, monkeypatch):
    monkeypatch.setattr("streampack.storage.content.STREAM_BYTES", 5)
    monkeypatch.setattr("streampack.storage.content.HEAD_BYTES", 5)
    path = put(tmp_path / "a.txt", "<|endoftext|>".join(texts[:30]))
    assert trained_texts(Source(path, delimiter="<|endoftext|>", sequential=True), small) == texts[:30]


def test_stories_in_one_file_are_isolated(tmp_path, small):
    path = put(tmp_path / "a.txt", "One story.\n<|endoftext|>\nAnother.\n<|endoftext|>\nA third.\n<|endoftext|>\n")

    def documents_seen(source):
        (block,) = PackedDataset(source, small, 64, isolate="positions")
        return int((block["position_ids"] == 0).sum())

    assert documents_seen(path) == 3
    assert documents_seen(Source(path, delimiter="<|endoftext|>")) == 3


def test_own_bos_and_eos_are_not_doubled(bert):
    roberta, texts = pretrained(ROBERTA), ["river stone", "a </s> inside", "quiet"]
    marked = ["<s>river stone</s>", "<s>a </s> inside", "quiet</s>\n"]
    assert stream_of(Source(lambda: marked, special_tokens="parse"), roberta) == expected_stream(roberta, texts)
    for options in ({"packing": "none"}, {"packing": "concat"}):
        plain, framed = (
            joined(
                PackedLoader(
                    PackedDataset(Source(rows.copy, special_tokens="parse"), bert, 16, objective="mlm", **options), 4
                )
            )
            for rows in (["river stone", "quiet"], ["[CLS] river stone [SEP]", "quiet [SEP]"])
        )
        assert plain["input_ids"].equal(framed["input_ids"])


TOKENS = struct.pack("<4000H", *random.Random(0).choices(range(300, 50_000), k=4000))
MARKUP = {
    "wiki_00": (jsonl(["a"]), "is JSON"),
    "rows.txt": (jsonl(["a"]).encode("utf-16"), "is JSON"),
    "array.txt": (json.dumps([{"text": "a"}], indent=1), "is JSON"),
    "strings.txt": (json.dumps(["a", "b"]), "is JSON"),
    "enwiki.xml.gz": (gzip.compress(b'<mediawiki xmlns="x">\n<page>'), "MediaWiki XML dump.*WikiExtractor"),
    "Posts.xml": ('\ufeff<?xml version="1.0"?>\n<posts>', "XML or HTML"),
    "article.nxml": ("<article><front>", "XML or HTML"),
    "page.txt": ("<!DOCTYPE html>\n<html>", "XML or HTML"),
    "shards.txt": ("https://example.org/a.jsonl\n" * 900, "list of URLs"),
    "index": ('<a href="../">up</a>', "end the URL with a slash"),
    "untitled": ('<doc url="u" id="1">\ntext\n</doc>', "XML or HTML"),
    "a.warc": (b"".join(warc([("response", "HTTP/1.1 200 OK\r\n\r\n<html>")])), "raw web pages.*wet"),
}
BINARY = {
    "c_text_document.bin": (TOKENS, "Megatron"),
    "c_text_document.idx": (b"MMIDIDX\0\0", "is an index, and no .bin"),
    "shard.00000.mds": (struct.pack("<4I", 2, 16, 5000, 9000) + b"plain words " * 900, "MDS"),
    "shard.00000.mds.gz": (gzip.compress(bytes(9) + b"plain words " * 900), "MDS"),
    "part-0-00000.npy": (TOKENS, "how wide its token ids are"),
    "tokens": (TOKENS, "binary data"),
    "a.docx": (packed({"word/document.xml": "<w/>"}, "zip"), "office document"),
    "paper.txt": (b"%PDF-1.4\nstream", "PDF"),
    "a.jsonl": (packed({"a.jsonl": jsonl(["a"])}, "zip"), "zip archive, in spite of its name"),
    "a.csv": (packed({"a.csv": "text\na"}), "tar archive, in spite of its name"),
}


@pytest.mark.parametrize("name", MARKUP)
def test_markup_is_refused_whichever_file_has_it(tmp_path, small, name):
    content, message = MARKUP[name]
    paths = [put(tmp_path / f"{number:02}.txt", f"Text {number}") for number in range(70)]
    paths.append(put(tmp_path / name, content))
    refused(paths, small, f"{name}.* {message}")
    assert len(trained_texts(Source(paths, format="text"), small)) == 71
    assert len(trained_texts(Source(paths, on_error="skip-file"), small)) == 70
    if message == "is JSON":
        assert trained_texts(Source(paths[-1], format="jsonl"), small)[0] == "a"


HEADERS = {
    "comment": "# exported on Monday\n",
    "licence": "// All rights are reserved.\r\n" * 400 + "\n",
    "section": "[rows]\n",
    "log": "[2024-05-01 12:00] Export\n",
    "columns": "id\ttext\n",
    "end of a row": "the rest " * 3000 + '"}\n',
    "start of a row": '{"te\n',
}


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize(("name", "encoding"), [("a.txt", "utf-8"), ("part-0", "utf-16")])
def test_json_lines_after_another_line_are_not_plain_text(tmp_path, small, texts, header, name, encoding):
    path = put(tmp_path / name, (HEADERS[header] + jsonl(texts[:90])).encode(encoding))
    refused(path, small, "first line that is no JSON.*format='jsonl', on_error='skip'.*format='text'")
    assert trained_texts(Source(path, format="jsonl", on_error="skip"), small) == texts[:90]
    assert '{"text"' in trained_texts(Source(path, format="text"), small)[0]


def test_so_are_those_with_the_line_ends_of_old_macs(tmp_path, small, texts):
    path = put(tmp_path / "a.txt", ("# rows\n" + jsonl(texts[:9])).replace("\n", "\r").encode())
    refused(path, small, "first line that is no JSON")
    assert trained_texts(Source(path, format="jsonl", on_error="skip"), small) == texts[:9]


@pytest.mark.parametrize("suffix", ["tar", "zip"])
def test_such_a_member_of_an_archive_moves_no_other_row(tmp_path, small, texts, suffix):
    def last_row(**options):
        dataset = PackedDataset(
            Source(path, sample_by="line", **options), small, 64, shuffle=False, extras=["document_ids"]
        )
        ids = joined(PackedLoader(dataset, 64))["document_ids"]
        return len(set(ids[ids >= 0].tolist())), int(ids.max())

    path = put(tmp_path / f"a.{suffix}", packed({"a.txt": "# rows\n" + jsonl(texts[:900]), "b.txt": "Prose."}, suffix))
    refused(path, small, "a.txt is JSON lines")
    assert last_row(on_error="skip") == (1, last_row(format="text")[1])


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("encoding", [None, "latin-1", "cp1252"])
def test_binary_files_are_named_and_no_encoding_lets_them_in(tmp_path, small, name, encoding):
    content, message = BINARY[name]
    assert "encoding=" not in refused(Source(put(tmp_path / name, content), encoding=encoding), small, message)


def test_a_folder_of_token_files_says_what_they_are(tmp_path, small):
    for name in ("c_text_document.bin", "c_text_document.idx"):
        put(tmp_path / name, BINARY[name][0])
    refused(tmp_path, small, "is no Megatron index")


def test_a_table_under_an_unknown_name(tmp_path, small):
    for format in ("parquet", "arrow"):
        path = Path(write(tmp_path / f"a.{format}", ["a"])).rename(tmp_path / "part-0")
        refused(path, small, f"format='{format}'")
        assert trained_texts(Source(path, format=format), small) == ["a"]


@pytest.mark.parametrize(
    "text",
    [
        "[1] A note.",
        "[[Link]] text",
        "{{Infobox}}",
        "<unk> <unk> said",
        "https://example.org\nA page.",
        "PAR1 is a gene",
        'Send this:\n{"a": 1}\nThat is all.',
        'A row:\n```\n{"a": "' + "long " * 40 + '"}\n```',
        "Some words on the format.\n" * 9 + '{"a": 1}\n' * 3,
    ],
)
def test_ordinary_text_is_not_taken_for_markup(tmp_path, small, text):
    paths = [put(tmp_path / name, text) for name in ("a.txt", "europarl.pt")]
    assert trained_texts(Source(paths, allow_copies=True), small) == [text, text]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.txt", {}),
        ("a.txt", {"sample_by": "line"}),
        ("a.txt", {"sample_by": "paragraph"}),
        ("a.csv", {}),
        ("a.jsonl", {}),
    ],
)
def test_a_run_of_nul_bytes_is_a_bad_row(tmp_path, small, name, options):
    row = (lambda text: jsonl([text]) + "\n") if name == "a.jsonl" else (lambda text: text + "\n\n")
    path = put(tmp_path / name, row("text") + row("good") * 2000 + "\0" * 4096 + row("spoilt") + row("last"))
    refused(Source(path, **options), small, "line 4003: a run of NUL bytes")
    kept = "".join(trained_texts(Source(path, on_error="skip", **options), small))
    assert "\0" not in kept and kept.count("good") == 2000 and "last" in kept
    assert "encoding=" not in refused(
        put(tmp_path / name, row("text") + "\0" * 500), small, "line 3: a run of NUL bytes"
    )


def test_a_file_cut_inside_a_character_is_called_truncated(tmp_path, small):
    for name, content in (("a.jsonl", '{"text": "a"}\n{"text": "中'), ("a.txt", "中文"), ("a.csv", "text\n中文")):
        assert "encoding=" not in refused(put(tmp_path / name, content.encode()[:-1]), small, "truncated")


def test_rows_under_a_key_point_to_it(tmp_path, small):
    for content, key in (({"version": 1, "data": [{"text": "a"}]}, "data"), ({"text": {"0": "a"}}, "text")):
        for indent in (None, 1):
            path = put(tmp_path / "a.json", json.dumps(content, indent=indent))
            refused(path, small, f"field='{key}'")
            refused(Source(path, max_row_bytes=10), small, "field=")
            refused(Source(path, field="rows"), small, f"no key 'rows'.*'{key}'")
            assert trained_texts(Source(path, field=key), small) == ["a"]


def test_options_that_miss_are_pointed_out(tmp_path, small, caplog):
    refused(
        Source(put(tmp_path / "a.json", '{"data": {"text": "a", "id": "b"}}'), field="data"), small, "text='data.text'"
    )
    assert trained_texts(tmp_path / "a.json", small, text="data.text") == ["a"]
    path = put(tmp_path / "a.txt", "a\r\n\r\nb<|endoftext|>c")
    assert trained_texts(Source(path, delimiter="\r\n\r\n"), small)[0] == "a" and "Check its spelling" in caplog.text


def test_rows_encoded_twice_without_the_column(tmp_path, small):
    path = put(tmp_path / "a.jsonl", json.dumps('{"body": "a"}'))
    refused(path, small, "encoded twice.*'body'.*text=str")
    assert trained_texts(path, small, text="body") == ["a"]
    assert trained_texts(path, small, text=str) == ['{"body": "a"}']


def test_a_missing_header_never_costs_a_row_in_silence(tmp_path, small, caplog):
    def last(row):
        return " ".join(list(row.values())[-1].split()).capitalize()

    path = put(tmp_path / "a.tsv", "0\tThe first story.\n1\tThe second.\n")
    for text in (last, "text"):
        refused(path, small, "csv_options={'fieldnames': \\['id', 'text'\\]}", text=text)
        source = Source(path, csv_options={"fieldnames": ["id", "text"]})
        assert trained_texts(source, small, text=text) == ["The first story.", "The second."]
    assert trained_texts(Source(path, csv_options={"fieldnames": None}), small, text=last) == ["The second."]
    assert trained_texts(put(path, "2024\ttext\n1\ta\n"), small, text=lambda row: row["text"]) == ["a"]
    assert "taken as the header" not in caplog.text
    assert trained_texts(put(path, "hello\tbonjour\nyes\toui\n"), small, text=last) == ["Oui"]
    assert "taken as the header" in caplog.text


def test_sparks_escapes_point_to_the_option(tmp_path, small):
    refused(put(tmp_path / "a.csv", 'id,text\n1,"She said \\"yes\\"."\n'), small, r"csv_options={'escapechar': '\\\\'}")
    with pytest.raises(ValueError, match=r"csv.reader"):
        Source(tmp_path, csv_options={"sep": ";"})
    with pytest.raises(ValueError, match=r"csv_options={'delimiter'"):
        PackedDataset(Source(tmp_path, delimiter=";"), small)


@pytest.mark.parametrize("name", ["plain", "zstd", pytest.param("categorical", marks=needs("pyarrow", "21"))])
def test_arrow_files_of_polars(tmp_path, small, name):
    """Polars 2.2 wrote these with `write_ipc`."""
    path, expected = Path(__file__).parent / "polars" / f"{name}.arrow", ["hello world this is long enough", "b", "c"]
    with Server(path.parent) as server:
        for source in (
            path,
            f"{server.url}/{path.name}",
            put(tmp_path / "a.tar", packed({"a.arrow": path.read_bytes()})),
        ):
            assert (
                trained_texts(source, small) == trained_texts(source, small, text=lambda row: row["text"]) == expected
            )
    refused(put(tmp_path / "cut.arrow", path.read_bytes()[:-20]), small, "truncated")


@pytest.mark.parametrize("flags", [2, 12, 24, 30])
def test_a_gzip_header_may_straddle_a_read(tmp_path, small, monkeypatch, flags):
    fields = {4: struct.pack("<H", 40) + b"x" * 40, 8: b"n" * 40 + b"\0", 16: b"c" * 40 + b"\0"}
    header = (
        b"\x1f\x8b\x08" + bytes([flags]) + bytes(6) + b"".join(data for flag, data in fields.items() if flags & flag)
    )
    header += struct.pack("<H", zlib.crc32(header) & 0xFFFF) * (flags & 2 > 0)
    path = put(tmp_path / "a.jsonl.gz", b"".join(header + gzip.compress(jsonl([text]).encode())[10:] for text in "abc"))
    monkeypatch.setattr("streampack.storage.content._PACKED_CHUNK_BYTES", 3)
    assert trained_texts(path, small) == ["a", "b", "c"]
