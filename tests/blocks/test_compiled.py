"""The C code beside the engine, against the standard library and against the Python that stands in for it.

FUZZ_TIMES=50 runs fifty times as many cases, and `make test-sanitized` also checks every use of memory.
"""

import json
import os
import random
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from support import digests, documents, expected_stream, put, stream_of

from streampack import DataError, MaskedLM, PackedDataset, PackedLoader, SentencePairs, Source, compiled
from streampack._util.arrays import copy_runs, starts_of
from streampack.formats.json_rows import _usual_texts

TIMES = int(os.environ.get("FUZZ_TIMES", 1))
PARTS = [
    *'aaa  \n\n\t\r\b\f\0\x1f\x7f""\\\\/ué\x80\u07ff\u0800中\ud7ff\ue000\uffff\U00010000\U0010ffff',
    "x" * 29,
    "y" * 61,
]
FAULTS = [
    *(bytes([byte]) for byte in b'\0\n\x1f "\\,:[]{}-+.0e9uD\x80\xbf\xc0\xc2\xe0\xed\xf0\xf4\xf5\xff'),
    *(b"", b"\\ud83d", b"\\ude00", b"\\u00", b"\\uDBFF\\uDFFF", b"\\x", b"NaN", b"null", b'"text":', b',"text":"b"'),
    *(b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf", b"\xf4\x90\x80\x80", b"\xf8\x90\x80\x80"),
]


@contextmanager
def uncompiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "function", lambda *arguments: None)
        yield


def random_text(rng):
    return "".join(rng.choices(PARTS, k=rng.choice([0, 1, 3, 10, 100])))


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.3:
        values = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return rng.choice([values, dict(zip(("text", random_text(rng), "id"), values, strict=False))])
    return rng.choice([None, True, False, 0, -12, 0.5, -1e-30, 1e300, random_text(rng)])


def random_row(rng):
    items = [("text", random_text(rng) + "z"), *((key, random_value(rng)) for key in ("texts", "tex", "é"))]
    row = dict(rng.sample(items[: (count := rng.randint(1, 4))], count))
    separators = rng.choice([(",", ":"), (", ", ": "), ("\t,\r", " :  ")])
    line = json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=separators)
    line = line.replace("/", "\\/") if rng.random() < 0.2 else line
    return f"{rng.choice(['', ' '])}{line}{rng.choice(['', chr(10), chr(13) + chr(10)])}".encode()


def text_by_python(line):
    """None for a row that is not strictly valid, or has no text."""
    try:
        text = json.loads(line.decode(), parse_constant=int)["text"]
        return text.encode() if text.strip() else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def test_the_text_of_every_usual_row_is_found():
    rng = random.Random(0)
    lines = [random_row(rng) for _ in range(5000 * TIMES)]
    assert _usual_texts(lines, "text") == [json.loads(line)["text"].encode() for line in lines]


def test_a_damaged_row_is_given_up_on_or_read_as_python_reads_it():
    rng, lines = random.Random(1), []
    for _ in range(30_000 * TIMES):
        at = rng.randrange(len(line := random_row(rng)))
        lines.append(line[:at] + rng.choice(FAULTS) + line[at + rng.choice([0, 0, 1, 2, len(line)]) :])
    found = {line: text for line, text in zip(lines, _usual_texts(lines, "text"), strict=True) if text is not None}
    assert 0.1 < len(found) / len(lines) < 0.7
    assert not [line for line, text in found.items() if text != text_by_python(line)]


def test_each_character_is_read_and_no_space_passes_for_a_text():
    codes = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000 and (code < 70000 or code % 31)]
    characters = list(map(chr, codes[:70000] + codes[70000::97]))
    for escapes in (True, False):
        lines = [json.dumps({"text": one}, ensure_ascii=escapes).encode() for one in characters]
        expected = [None if one.isspace() or one < " " else one.encode() for one in characters]
        assert _usual_texts(lines, "text") == expected


@pytest.mark.parametrize(
    "line",
    [
        b'{"text": "a", "text": null}',
        b'{"meta": {"text": "a"}}',
        b'[{"text": "a"}]',
        b'{"text": "a"} {"text": "b"}',
        b'{"text": "a",}',
        b'{"text": "a", "n": 01}',
        b'{"text": "a", "deep": ' + b"[" * 10**6,
        b'{"text": "a"}\0',
    ],
    ids=range(8),
)
def test_an_odd_row_is_left_to_the_library(line):
    assert _usual_texts([line, None, b'{"text": "a", "t\\u0065xt": "b"}'], "text") == [None, None, b"b"]


@pytest.mark.parametrize("neighbour", [b"", b"\n", b'{"text": null}\n'])
def test_a_rows_fate_does_not_depend_on_its_neighbours(tmp_path, small, neighbour):
    path = put(tmp_path / "a.jsonl", b'{"text": "one"}\n{"text": "two", "title": "caf\xe9"}\n' + neighbour)
    assert stream_of(path, small) == expected_stream(small, ["one", "two"])
    with pytest.raises(DataError, match=r"line 2.*not valid UTF-8"):
        stream_of(put(tmp_path / "b.jsonl", b'{"text": "one"}\n{"text": "caf\xe9"}\n' + neighbour), small)


@pytest.mark.parametrize(
    ("shape", "kind", "wanted"), [((), "i4", "i4"), ((), "i4", "i8"), ((2,), "i4", "i4"), ((), "?", "?")]
)
def test_runs_are_copied_as_slices_would_be(shape, kind, wanted):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.integers(-9, 9, (200, *shape)).astype(kind)[:: rng.integers(1, 3)]
        starts, lengths = rng.integers(0, 50, (2, rng.integers(0, 6)))
        expected = [one for at, count in zip(starts, lengths, strict=True) for one in values[at : at + count].tolist()]
        found = np.zeros((len(expected), *shape), wanted)
        copy_runs(found, starts_of(lengths), values, starts, lengths)
        assert found.tolist() == expected


@pytest.mark.parametrize("run", [(0, 8, 3), (8, 0, 3), (-1, 0, 1), (0, -1, 1), (0, 0, -1), (0, 2**62, 2**62)])
def test_a_run_outside_its_array_is_refused(run):
    place, start, length = np.array(run)[:, None]
    with pytest.raises(IndexError):
        copy_runs(np.zeros(10), place, np.ones(10), start, length)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"objective": MaskedLM(1.0)}),
        (32, {"objective": MaskedLM(0.9, mask_share=0.3, random_share=0.7), "packing": "none"}),
        (128, {"objective": MaskedLM(0.01, mask_share=0.0, random_share=0.0), "packing": "best-fit"}),
        (128, {"objective": SentencePairs(max_predictions=5)}),
        (4096, {"objective": "mlm"}),
        (64, {"separator": "[SEP]", "extras": ["offsets", "word_ids"], "isolate": "positions"}),
    ],
)
def test_the_batches_are_the_same_without_it(tmp_path, bert, size, options):
    texts = [*documents(20 if size < 10 else 300), "\U0001f600 " * 200, "a \U0001f600 \U0001f600 " * 200, " "]
    path = put(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))

    def epoch():
        loader = PackedLoader(PackedDataset(Source(path), bert, size, buffer_bytes=20_000, **options), 3)
        return digests(loader), loader.stats.targets, loader.stats.skipped_rows

    with uncompiled():
        expected = epoch()
    assert compiled.library() and epoch() == expected and expected[1] > 100
