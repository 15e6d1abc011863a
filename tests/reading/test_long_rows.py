"""A huge row is kept as UTF-8, and gives the same as a string would. Here, every row above 50 bytes counts as huge."""

import csv
import io
import json
import pickle
import random

import numpy as np
import pytest
from support import assert_resumes, digests, documents, expected_stream, put, stream_of, write

from streampack import DataError, PackedDataset, PackedLoader, Source
from streampack._util import arrays
from streampack.blocks.packing.buffer import SpecialTokens, line_up
from streampack.blocks.packing.documents import TRAINED, Documents
from streampack.formats import columns, csv_parts, csv_rows, json_rows, json_values, long_text, parquet
from streampack.tokenization import encoded, encoder

ODD = ["\\", "\\u", "\\\\", '"', "\n", "a", "ud83d", "é", "中", "\U0001f600", "\x00", " ", "abcdefg"]


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The long texts that there have been."""
    for module in (columns, csv_rows, json_rows, parquet):
        monkeypatch.setattr(module, "LONG_BYTES", 50)
    monkeypatch.setattr(json_rows, "_PART_BYTES", 3)
    monkeypatch.setattr(json_rows, "_LONGEST_PARSED", 50)
    monkeypatch.setattr(csv_rows, "PART_BYTES", 20)
    monkeypatch.setattr(csv_parts, "PART_BYTES", 3)
    monkeypatch.setattr(long_text, "_STEP", 7)
    monkeypatch.setattr("streampack.storage.content.STREAM_BYTES", 1000)
    monkeypatch.setattr(encoder, "_PIECE_CHARACTERS", 100)
    monkeypatch.setattr(encoder, "_LONGEST_UNCUT", 300)
    texts, make = [], long_text.LongText.__init__
    monkeypatch.setattr(long_text.LongText, "__init__", lambda self, data: texts.append(self) or make(self, data))
    return texts


@pytest.mark.parametrize("is_escaped", [False, True])
def test_json_is_decoded_in_parts_whatever_it_escapes(is_escaped):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(rng.sample(ODD, rng.randint(1, 5)), k=60))
        found = json_rows._long_text(json.dumps({"id": 1, "text": text}, ensure_ascii=is_escaped).encode(), "text")
        assert (str(found), len(found), found.isspace()) == (text, len(text), text.isspace())
        span = slice(rng.randint(-70, 70), rng.choice([None, rng.randint(-70, 200)]))
        assert found[span] == pickle.loads(pickle.dumps(found))[span] == text[span]


def test_a_long_value_of_an_array_ends_where_the_parser_says():
    rng, unparsed = random.Random(0), 0

    def value(depth):
        text = "".join(rng.choices([*ODD, *"[]{},", "\ud83d"], k=rng.randint(0, 12)))
        inner = [value(depth - 1) for _ in range(rng.randint(0, 3) * bool(depth))]
        return rng.choice([text, 1.5, float("inf"), inner, {f"{text}{at}": item for at, item in enumerate(inner)}])

    for _ in range(300):
        text = json.dumps(
            {str(value(0)): value(2), "rows": [value(3) for _ in range(4)]}, ensure_ascii=rng.random() < 0.5
        )
        data, step = text.encode("utf-8", "surrogatepass"), rng.randint(1, 9)
        values = json_values.JsonValues(
            (data[at : at + step] for at in range(0, len(data), step)), 9999, 12, "rows", ""
        )
        found = [(row, values.size_of_last()) for row in values]
        assert [json.loads(row) if type(row) is bytearray else row for row, _ in found] == json.loads(text)["rows"]
        assert sum(size + 1 for _, size in found) == len(data.partition(b'"rows": [')[2])
        unparsed += sum(type(row) is bytearray for row, _ in found)
    assert unparsed > 200


@pytest.mark.parametrize(
    "dialect",
    [{}, {"quoting": csv.QUOTE_NONE}, {"escapechar": "\\", "doublequote": False}, {"strict": False, "quotechar": "'"}],
)
def test_csv_in_parts_gives_the_rows_and_faults_of_the_whole(dialect):
    rng, dialect = random.Random(0), {"delimiter": ",", "strict": True, **dialect}
    reader = object.__new__(csv_rows.CsvReader)
    reader.limit, reader.most_parts, reader.label = 9999, 9999, "a.csv"
    for _ in range(400):
        dialect["skipinitialspace"] = rng.random() < 0.3
        fields = ["".join(rng.choices([*"ab ,\"'\\\n", "é"], k=rng.randint(0, 30))) for _ in range(6)]
        quoted = csv.writer(text := io.StringIO(), **{"escapechar": "\\", **dialect})
        quoted.writerows([fields[:3], fields[3:]])
        text, at = text.getvalue(), rng.randrange(200)
        data = (text[:at] + '"' + text[at:] + "\n" if at < len(text) else text).encode()
        parser, expected, found = csv.reader(io.StringIO(data.decode("latin-1"), newline="\n"), **dialect), [], []
        while (line := parser.line_num) < data.count(b"\n"):
            try:
                expected.append((next(parser), line))
            except csv.Error:
                expected.append((None, line))
                if parser.line_num > line + 1:  # nobody can tell where the next row begins
                    break
        try:
            for row, line, *_ in reader._rows(iter([data]), csv_rows._Header(",", 0, ["a"]), dialect):
                found.append((row if type(row) is list else None, line))
        except DataError as error:
            found.append((None, int(str(error).split()[2].rstrip(":")) - 1))
        assert found == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_long_row_with_odd_characters_gives_the_right_ids(tmp_path, small, made, name, line_end):
    odd = [*ODD, ",", "\t", "[", "}", "\r\n", '""', " and some words"]
    long = "".join(random.Random(0).choices([each for each in odd if each != "\x00"], k=2500))
    texts = ["before", long.replace("\n", line_end), "after", long[:999], "last"]
    path = write(tmp_path / name, texts)
    assert stream_of(path, small) == expected_stream(small, texts)
    assert max(map(len, made)) == len(long)
    assert stream_of(Source(path, filters=[("len(text)", ">", 1000)]), small) == expected_stream(small, texts[1:2])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow"])
def test_the_ids_are_those_of_the_whole_text(tmp_path, small, made, name):
    texts = documents(12, lines=12)
    path = write(tmp_path / name, [*texts[:5], None, " " * 99, "short", *texts[5:]])
    assert stream_of(path, small) == expected_stream(small, [*texts[:5], "short", *texts[5:]]) and made
    cut = [text[:70] for text in [*texts[:5], "short", *texts[5:]]]
    assert stream_of(Source(path, max_characters=70), small) == expected_stream(small, cut)


def test_a_long_text_in_a_nested_key_is_the_one_that_a_short_row_would_give(tmp_path, small, made):
    first, second, third, other = documents(4, lines=12)
    rows = [
        {"a": {"b": {"c": first}}},
        {"a": {"b.c": second, "b": {"c": other}}},
        {"A.b.c": third, "a": {"b": {"c": other}}},
        {"a": {"b": None}, "c": other},
    ]
    path = put(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)).encode())
    assert stream_of(Source(path, text="a.b.c"), small) == expected_stream(small, [first, second, third])
    assert set(map(str, made)) == {first, second}


@pytest.mark.parametrize("options", [{"objective": "mlm-nsp"}, {"objective": "mlm", "extras": ["word_ids"]}])
def test_other_uses_of_the_text_see_the_same(tmp_path, small, made, monkeypatch, options):
    texts = documents(30, lines=8)
    path, joined = write(tmp_path / "a.jsonl", texts * 2), write(tmp_path / "b.jsonl", texts)

    def batches():
        sides = (
            *PackedDataset(path, small, 64, **options).split(validation=0.2),
            PackedDataset(Source(joined, join_rows=3), small, 64),
        )
        return [digests(PackedLoader(side, 8)) for side in sides]

    found = batches()
    monkeypatch.setattr(json_rows, "LONG_BYTES", 10**6)
    assert made and found == batches()


@pytest.mark.parametrize("options", [{}, {"objective": "mlm", "packing": "best-fit"}, {"bos": True, "shuffle": False}])
def test_ids_that_are_used_up_as_they_are_copied_give_the_same_batches(tmp_path, small, monkeypatch, options):
    texts = [text for long in documents(40) for text in (long, "a")]
    texts[20:20] = ["\n".join(documents(60, seed)) for seed in (1, 2)]
    path, moved = write(tmp_path / "a.jsonl", texts), []
    monkeypatch.setattr(encoder, "_PIECE_CHARACTERS", 5000)
    monkeypatch.setattr(encoder, "_LONGEST_UNCUT", 10_000)

    def loader():
        return PackedLoader(PackedDataset(path, small, 64, buffer_bytes=20_000, **options), 16)

    expected, give_back = digests(loader()), arrays._give_back
    monkeypatch.setattr(encoded, "HUGE_BYTES", 2000)
    monkeypatch.setattr(arrays, "_MOVED_BYTES", 400)
    # Every entry is spoilt, and not only those in whole pages.
    monkeypatch.setattr(arrays, "_give_back", lambda values: give_back(values) or moved.append(values.fill(7)))
    assert digests(loader()) == expected and moved
    assert_resumes(loader, every=9, following=3)


def test_a_faulty_long_row_is_treated_as_a_short_one(tmp_path, small):
    text = "word " * 30
    path = put(tmp_path / "a.jsonl", json.dumps({"text": f"{text}\ud83d{text}"}))
    assert stream_of(path, small) == expected_stream(small, [f"{text}\ufffd{text}"])
    with pytest.raises(DataError, match="0xff is not valid UTF-8"):
        stream_of(put(tmp_path / "b.jsonl", b'{"text": "%b\xff"}\n' % text.encode()), small)


def test_a_broken_long_value_of_an_array_is_never_skipped_with_the_rows_after_it(tmp_path, small):
    start = '[{"text": "first"}, {"text": "' + "word " * 3000
    for rest in ('}, {"text": "a row that would be lost with it}, {"text": "last"}]', '"'):
        with pytest.raises(DataError, match=r"row 1: not valid JSON \([^)]*\). The file may be truncated"):
            stream_of(Source(put(tmp_path / "a.json", start + rest), on_error="skip"), small)


def test_a_long_string_of_an_array_is_its_own_text_unless_it_holds_a_row(tmp_path, small, made):
    texts = ['é "word" ' * 1000, "short", "more\n" * 1000]
    path = put(tmp_path / "a.json", json.dumps([*texts[:2], json.dumps({"text": texts[2]})]))
    assert stream_of(path, small) == expected_stream(small, texts) and made


@pytest.mark.parametrize("before", [None, 1])
def test_lining_up_uses_no_document_up_before_it_is_copied(monkeypatch, before):
    monkeypatch.setattr(arrays, "_MOVED_BYTES", 12)
    monkeypatch.setattr(arrays, "_give_back", lambda values: values.fill(0))
    rng = np.random.default_rng(0)
    for _ in range(100):
        lengths, order, nothing = rng.integers(0, 5, 6), rng.permutation(6), np.zeros(6, np.int64)
        ids, yes, pairs = np.arange(10, 10 + lengths.sum(), dtype=np.int32), nothing == 0, np.full((6, 2), TRAINED)
        texts = [part.tolist() for part in np.split(ids, lengths.cumsum()[:-1])]
        tokens = encoded.Encoded({"ids": ids}, lengths, is_spare=True)
        rows = Documents(tokens, *[nothing] * 4, yes, yes, pairs, nothing, pairs, ~yes, nothing)
        buffer = line_up(rows, order, SpecialTokens(0, before, 2), (), 4)
        expected = [id for at in order for id in (before, *texts[at], 2) if id]
        assert buffer.columns["ids"][: buffer.size].tolist() == expected
