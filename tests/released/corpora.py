"""The corpora of the deep cases. The saved states depend on every byte of them, so only add to this file.

No library's generator, compressor or writer is used, because their output may change with a release.
"""

import hashlib
import json
import shutil
import struct
import zlib
from functools import cache
from pathlib import Path

import datasets
import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

GOLDEN = Path(__file__).parent.parent / "golden"
SYLLABLES = ["ma", "za", "na", "né", "ba", "ro", "fe", "ka", "po", "ra", "zu", "ri", "di", "si", "do", "du"]
PIECE, HORIZON = 64 << 10, 32 << 10
LONG_TOKENS = {"long token": 50, "huge token": 2000}


def draws(*key):
    return iter(hashlib.shake_128(repr(key).encode()).digest(512))


def document(name, number, lines=4, words=8):
    """Up to so many lines of up to so many words."""
    draw = draws(name, number)

    def word():
        return "".join(SYLLABLES[next(draw) % 16] for _ in range(1 + next(draw) % 3))

    def line():
        return " ".join(word() for _ in range(1 + next(draw) % words)) + "."

    return "\n".join(line() for _ in range(1 + next(draw) % lines))


@cache
def documents(name, count, lines=4, words=8):
    return [document(name, number, lines, words) for number in range(count)]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def padded(data, size):
    """The same rows in exactly `size` bytes."""
    assert len(data) <= size
    return data[:-1].ljust(size - 1) + b"\n"


def stored_gzip(data):
    """A gzip file of one uncompressed block."""
    block = b"\1" + struct.pack("<HH", len(data), len(data) ^ 0xFFFF) + data
    return b"\x1f\x8b\x08\0\0\0\0\0\0\xff" + block + struct.pack("<II", zlib.crc32(data), len(data))


def prose(name, size):
    """Exactly `size` bytes of short lines."""
    text = ("\n".join(documents(name, 150)) + "\n").replace("é", "e").encode()
    return (text * (size // len(text) + 1))[:size]


def with_marks(name, marks, tail):
    """A text with one of these strings at each multiple of PIECE, where the search for a cut begins.

    Each is given with how many of its bytes come before that place.
    """
    data = bytearray(prose(name, PIECE * len(marks) + tail))
    for number, (before, text) in enumerate(marks, 1):
        start = number * PIECE - before
        data[start : start + len(text.encode())] = text.encode()
    return bytes(data)


def unspaced(start):
    """A start after which the search for a cut finds only letters."""
    return start + "mazana" * (HORIZON // 6 + 20)


def far_spaces(context):
    """A space at the last place where a cut is looked for, and one just past it."""
    return [(3, "q" * (3 + HORIZON - context + past) + " ") for past in (-1, 0)]


def awkward_text():
    """Each rule for cutting decides one of its cuts."""
    marks = [
        (3, "maza,na7ro\nba ro"),
        (3, unspaced("mazana7ro,ba\nro")),
        (3, unspaced("mazana7ro_,ba,ro")),
        (3, unspaced("123456ro89")),
        (3, unspaced("中" * 12 + "7")),
        (3, unspaced("中" * 13 + "7")),
        (1, unspaced("amazana")),
        (1, unspaced("\U0001f600\U0001f600\U0001f600")),
        (1, "\r\n" * (HORIZON // 2 + 20)),
        *far_spaces(40),
    ]
    return with_marks("awkward", marks, HORIZON + 5000)


def more_awkward_text():
    """Cuts after an underscore, in a long number and after a lone CR."""
    marks = [(3, unspaced("mazana_,ba,ro")), (3, unspaced("1234567890" * 2 + "ro89")), (1, unspaced("\rx"))]
    return with_marks("more awkward", marks, HORIZON + 5000)


def huge_rows():
    """Rows at the limits of cutting. A cut inside a word shows in WordPiece as a second unknown token."""
    spaced = [("q" * (PIECE + HORIZON + past) + " ma ").ljust(2 * PIECE + 100, "q") for past in (-1, 0)]
    rows = ["q" * (2 * PIECE), "q" * (2 * PIECE + 1), "q" * (3 * PIECE), "q" * (3 * PIECE + 1), *spaced]
    return [text for row in rows for text in (row, *documents("between", 4))]


def single_lines():
    """After a good start, 2.4 MB with no true pair, so that a window grows as far as it may."""
    lone = [f"{text} {'q' * 8000}" for text in documents("lone", 300, 1, 3)]
    return [*documents("paired", 8), *lone, *documents("paired again", 8)]


def some_of_one_token():
    return [text for number in range(60) for text in (document("one token", number), SYLLABLES[1 + number % 15])]


def tar(members):
    """A tar archive, with just the fields that a reader needs."""
    data = b""
    for name, content in members.items():
        header = name.encode().ljust(100, b"\0") + b"0000644\0" * 3 + b"%011o\0%011o\0" % (len(content), 0)
        header = (header + b" " * 8 + b"0").ljust(257, b"\0") + b"ustar\x0000".ljust(255, b"\0")
        data += header[:148] + b"%06o\0 " % sum(header) + header[156:] + content + bytes(-len(content) % 512)
    return data + bytes(1024)


def misread_files():
    """A folder for each way in which the first release trained on the wrong thing."""
    texts = documents("misread", 80)
    lines = [text.replace("\n", " ") for text in texts]
    record = "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: {}\r\n\r\n{}\r\n\r\n"
    return {
        "held out/c4-train.0.jsonl": jsonl(texts[:50]),
        "held out/c4-validation.0.jsonl": jsonl(texts[50:]),
        "strays/a.jsonl": jsonl(texts),
        "strays/a.jsonl.gz": stored_gzip(jsonl(texts)),
        "strays/urls.txt": b"https://example.org/a.jsonl\n" * 30,
        "strays/more.tar": tar({"b.txt": prose("more", 90_000)}),
        "strays/more.jsonl.lz4": b"never opened",
        "tar headers/pages": tar({"0" * 90 + ".txt": prose("tar", 8000), "1.txt": texts[0].encode()}),
        "WARC headers/a.warc.wet": "".join(record.format(len(t.encode()), t) for t in texts[:30]).encode(),
        "article tags/wiki_00": "".join(f'<doc id="1" title="T">\n{text}\n</doc>\n' for text in texts).encode(),
        "JSON syntax/a.txt": jsonl(texts),
        "JSON encoded twice/a.jsonl": "".join(json.dumps(json.dumps({"text": t})) + "\n" for t in texts).encode(),
        "NUL bytes/a.txt": prose("zeroed", 1500) + bytes(64) + prose("zeroed", 1500),
        "own EOS/a.jsonl": jsonl(f"{text}</s>" for text in texts),
        "no header/a.tsv": "".join(f"{number}\t{line}\n" for number, line in enumerate(lines)).encode(),
        "Breton.br": prose("Breton", 5000),
    }


def word_pieces():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*specials, ".", *SYLLABLES[1:], *(f"##{syllable}" for syllable in SYLLABLES)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in enumerate(specials)],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: id for id, piece in enumerate(pieces)},
        },
    }


def with_added_token(length):
    tokenizer = json.loads((GOLDEN / "tokenizer.json").read_bytes())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 400, "content": "<".ljust(length, "x")})
    return tokenizer


def write(folder):
    """Put all the files into an empty folder."""
    faulty = jsonl(documents("faulty", 90)).splitlines(keepends=True)
    for row in range(3, 90, 7):
        faulty[row] = [b"\n", b'{"text": null}\n', b'{"text": "cut\n', b'{"text": " "}\n'][row % 4]
    files = {
        "small.jsonl": jsonl(documents("small", 25)),
        "medium.jsonl": jsonl(documents("medium", 120)),
        "large.jsonl": jsonl(documents("large", 5000, 2, 5)),
        "digits.jsonl": jsonl(str(7**number)[:60] for number in range(1, 200)),
        "uneven.jsonl": jsonl(document("uneven", row) * (40 if row % 9 == 0 else 1) for row in range(40)),
        "long lines.jsonl": jsonl(text.replace(" ", " ma za " * 9) for text in documents("long lines", 30)),
        "faulty.jsonl": b"".join(faulty),
        "shared.jsonl.gz": stored_gzip(jsonl(documents("shared", 400, 2, 5))),
        "numbers.txt": "".join(f"{number}\n" for number in range(150_000)).encode(),
        "array rows.jsonl": "".join(
            json.dumps([text * (1 if row else 200), "a label"]) + "\n"
            for row, text in enumerate(documents("rows", 111))
        ).encode(),
        "lines.json": jsonl(documents("lines", 120)),
        "no frame.json": json.dumps(word_pieces() | {"post_processor": None}).encode(),
        "running.txt": prose("running", 4 * PIECE + HORIZON - 1),
        "running on.txt": b"\xef\xbb\xbf" + prose("running on", 2 * PIECE + HORIZON - 3),
        "awkward.txt": awkward_text(),
        "more awkward.txt": more_awkward_text(),
        "word pieces.json": json.dumps(word_pieces()).encode(),
    }
    for name, length in LONG_TOKENS.items():
        files[f"{name}.json"] = json.dumps(with_added_token(length)).encode()
        files[f"{name}.txt"] = with_marks(name, far_spaces(min(1024, length + 1)), HORIZON + 5000)
    # With three lanes, one file ends just near enough to an edge to move it, and the next just too far.
    for number, size in enumerate([20199, 20001, 19800]):
        files[f"edges/{number}.jsonl"] = padded(jsonl(documents(f"edge {number}", 600, 1, 4)), size)
    for number in range(70):
        texts = documents(f"many {number}", 1 + number % 5)
        files[f"many/{number:02}.jsonl"] = jsonl(texts)
        files[f"arrays/{number:02}.json"] = json.dumps([{"text": text} for text in texts], indent=1).encode()
        files[f"one array/{number:02}.json"] = jsonl(texts) if number else files["arrays/00.json"].ljust(300)
    files["many/empty.jsonl"] = b""
    files |= misread_files()
    # A state knows the files of a source by their paths from the folder that they share.
    files |= {name: (GOLDEN / name).read_bytes() for name in ("a.txt", "a.arrow")}
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    for count in (64, 65):
        (folder / f"{count} tables").mkdir()
        for number in range(count):
            table = GOLDEN / ("b.parquet" if number % 3 else "c.parquet")
            shutil.copyfile(table, folder / f"{count} tables" / f"{number:02}.parquet")
    return folder


class VastFiles(AbstractFileSystem):
    """`vast://N.jsonl` is a file of N rows of 128 KiB, mostly blanks, that are made up as they are read.

    `vast://N.txt` is prose of the same size.
    """

    protocol = "vast"
    ROW = 128 << 10

    def info(self, path, **options):
        path = self._strip_protocol(path)
        return {"name": path, "size": int(Path(path).stem) * self.ROW, "type": "file"}

    def _open(self, path, mode="rb", **options):
        return VastFile(self, path, cache_type="none")


class VastFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        size, end = VastFiles.ROW, min(end, self.size)
        rows = b"".join(map(self.row, range(start // size, -(-end // size))))
        return rows[start % size :][: end - start]

    def row(self, number):
        if self.path.endswith(".txt"):
            return prose(f"vast {number % 7}", VastFiles.ROW)
        return padded(jsonl([document("vast", number)]), VastFiles.ROW)


fsspec.register_implementation("vast", VastFiles, clobber=True)


@cache
def numbers(count):
    return datasets.Dataset.from_dict({"number": range(count)})


def seemingly_vast(count):
    """A text= for `numbers(count)`. The rows that planning samples are so long that each row becomes a segment."""
    sampled = {count * index // 32 for index in range(32)}
    return lambda row: "ma " * 200_000 if row["number"] in sampled else document("table", row["number"])
