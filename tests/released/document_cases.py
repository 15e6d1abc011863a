"""The runs behind tests/golden/documents.json, which began when stories, books and rows were read otherwise.

Their words are those of `counted_cases`, with so much space between them that a file has several pieces. The states
depend on every byte, so never edit the files. This adds the states that the release in use has yet to write:

    PYTHONPATH=checkout-0.1 python tests/released/document_cases.py
    PYTHONPATH=checkout-0.2 python tests/released/document_cases.py
"""

import csv
import json
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import counted_cases
import oracle
import pyarrow as pa
import pyarrow.parquet as pq
from corpora import GOLDEN, jsonl, stored_gzip, tar
from jobs import Job, through_json

import streampack
from streampack import Source

STATES, JSON_COLUMN = GOLDEN / "documents.json", GOLDEN / "json column.parquet"
WORDS = range(len(counted_cases.OTHER_TOKENS), 3607)
MARKER = "<|endoftext|>"


def _texts(words, size, space=" "):
    return [space.join(f"w{id}" for id in words[start : start + size]) for start in range(0, len(words), size)]


def write(folder):
    (folder / "words.json").write_text(json.dumps(counted_cases._tokenizer()))
    a, b, c = ("".join(f"{text}\n{MARKER}\n" for text in _texts(WORDS[at::3], 7, " " * 300)) for at in range(3))
    packed = b"".join(stored_gzip(b[start : start + 60_000].encode()) for start in range(0, len(b), 60_000))
    files = {"stories/a.txt": a.encode(), "stories/b.txt.gz": packed, "more.tar": tar({"c.txt": c.encode()})}
    files["stories/c.txt"] = c.encode()
    files |= {f"books/{at}.txt": text.encode() for at, text in enumerate(_texts(WORDS, 400, " " * 450))}
    lines = [row for text in _texts(WORDS, 9) for row in ("", f"{text}\n")]
    files |= {"lines.jsonl": jsonl(lines), "cut.jsonl": jsonl(_texts(WORDS, 9)) + b'{"text": "w'}
    for name, quote in (("stray quotes.tsv", '"'), ("quoted.tsv", '"a"')):
        files[name] = "".join(["note\ttext\n", *(f"{quote}\t{text}\n" for text in _texts(WORDS, 9))]).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def cases(folder):
    def job(source, after=14, **options):
        defaults = {"block_size": 16, "buffer_bytes": 100_000, "epochs": 1}
        return Job.of(source, after, tokenizer=folder / "words.json", **defaults | options)

    def with_quoting(name, quoting):
        """Releases up to 0.2 had an argument of its own for that."""
        is_old = hasattr(Source, "quoted")
        options = {"quoted": quoting != csv.QUOTE_NONE} if is_old else {"csv_options": {"quoting": quoting}}
        return job(Source(folder / name, **options), **rows)

    stories = folder / "stories"
    archive = [stories / "a.txt", stories / "b.txt.gz", folder / "more.tar"]
    rows = {"buffer_bytes": 2000}
    return {
        "0.1: stories": job(stories),
        "0.1: books": job(folder / "books"),
        "0.1: rows that are lines": job(folder / "lines.jsonl", **rows),
        "0.2: stories": job(archive, lanes=3),
        "0.2: stories, split": job(archive, 9, side=0, validation=0.3),
        "0.2: stories, by lines": job(Source(stories, sample_by="line")),
        "0.2: books": job(folder / "books"),
        "0.2: books, split": job(folder / "books", 9, side=0, validation=0.3),
        "0.2: rows that are lines": job(folder / "lines.jsonl", **rows),
        "0.2: JSON column": job(JSON_COLUMN, **rows),
        "0.2: quoted=False": with_quoting("stray quotes.tsv", csv.QUOTE_NONE),
        "0.2: quoted=True": with_quoting("quoted.tsv", csv.QUOTE_MINIMAL),
        "0.2: cut file": job(Source(folder / "cut.jsonl", on_error="skip"), shuffle=False, lanes=1, **rows),
    }


def words_of(job, batches):
    found = oracle.words_of(job, batches)
    return {id: count for id, count in found.items() if id in WORDS}


if __name__ == "__main__":
    if not JSON_COLUMN.exists():
        column = pa.array([json.dumps(f" {text} ") for text in _texts(WORDS, 9)], pa.json_())
        pq.write_table(pa.table({"text": column}), JSON_COLUMN, row_group_size=50, compression="zstd")
    saved = oracle.read(STATES)
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in cases(write(Path(scratch))).items():
            if name not in saved and streampack.__version__.startswith(name[:3]):
                handed = words_of(job, islice(loader := job.loader(), job.after))
                held_out = words_of(job, replace(job, side=1).loader()) if job.side == 0 else ()
                state = through_json(loader.state_dict())
                saved[name] = {
                    "state": state,
                    "handed": oracle.pack(sorted(handed)),
                    "held_out": oracle.pack(sorted(held_out)),
                }
    STATES.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in saved.items()) + "\n}\n"
    )
