"""What data costs below each limit, at a usual size and at ten times that, and how soon a refusal comes past it.

    python benchmarks/limits.py [--only files sources]

The job is to make a dataset, save a state after the first batch, load it into another, and read the rest of the pass.
The tokenizer is a tiny one, so that its loading hides nothing. It needs Linux, and about 3 GB in the temporary folder.
"""

import argparse
import gzip
import io
import json
import logging
import multiprocessing
import random
import re
import tarfile
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
from harness import print_table

from streampack import PackedDataset, PackedLoader, Source, StreamPackError

TOKENIZER = str(Path(__file__).parents[1] / "tests" / "golden" / "tokenizer.json")
WORDS = re.findall(r"[a-z]+", (Path(__file__).parents[1] / "LICENSE").read_text())


def text(number, words=30):
    return f"{number} {' '.join(random.Random(number).choices(WORDS, k=words))}."


def rows(count, words=30, first=0, **others):
    return "".join(json.dumps({"text": text(first + n, words), **others}) + "\n" for n in range(count))


def put(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def parquet(folder, table, **options):
    pq.write_table(pa.table(table), folder / "a.parquet", **options)
    return str(folder / "a.parquet")


def wide(columns, count):
    return {"text": list(map(text, range(count))), **{f"c{n}": [n % 10] * count for n in range(columns)}}


def wide_csv(folder, columns):
    table = wide(columns, 300)
    lines = [table, *zip(*table.values(), strict=True)]
    return put(folder / "a.csv", "".join(",".join(map(str, line)) + "\n" for line in lines))


def archive(folder, members, kind):
    with (tarfile.open if kind == "tar" else zipfile.ZipFile)(folder / f"a.{kind}", "w") as file:
        for number in range(members):
            if kind == "zip":
                file.writestr(f"{number}.txt", text(number))
            else:
                (info := tarfile.TarInfo(f"{number}.txt")).size = len(data := text(number).encode())
                file.addfile(info, io.BytesIO(data))
    return str(folder / f"a.{kind}")


def files(folder, count):
    return [put(folder / f"{n}.jsonl", rows(3, first=3 * n)) for n in range(count)]


def sources(folder, count):
    return [Source(path, weight=1, name=path) for path in files(folder, count)]


def repeated(path, head, unit, megabytes):
    """A gzip file of many equal members, or a plain one."""
    block = unit * (1_000_000 // len(unit))
    pack = gzip.compress if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.writelines([pack(head), *[pack(block)] * megabytes])
    return str(path)


def shared_cell(count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [text(0, 1_700_000)])


def arrow(folder, column):
    with pa.ipc.new_stream(str(folder / "a.arrow"), (table := pa.table({"text": column})).schema) as writer:
        writer.write_table(table)
    return str(folder / "a.arrow")


def packed_arrow(folder, count):
    """A batch of so many cells of 10 MB, in a column that is not even read."""
    table = pa.table({"text": ["a"] * count, "other": pa.repeat(pa.scalar("a" * 10_000_000, pa.large_string()), count)})
    with pa.ipc.new_file(
        folder / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write_table(table)
    return str(folder / "a.arrow")


def crowded_tar(folder, thousands):
    with tarfile.open(archive(folder, 1000, "tar")) as tar:
        size = tar.getmembers()[-1].offset_data + 512
    return put(folder / "a.tar.gz", gzip.compress((folder / "a.tar").read_bytes()[:size]) * thousands)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def corpus(folder):
    return put(folder / "a.jsonl", rows(5000, 100))


# Each has its usual size, and makes a source of a size in a folder. It may add arguments for the dataset.
BELOW = {
    "row, in words": (200_000, lambda at, n: put(at / "a.jsonl", rows(1, n))),
    "row, in lines": (
        20_000,
        lambda at, n: Source(put(at / "a.txt", "\n".join(text(k, 9) for k in range(n))), sample_by="paragraph"),
    ),
    "blank lines": (40_000, lambda at, n: put(at / "a.jsonl", rows(9) + "\n" * n + rows(9, first=9))),
    "values before field=": (
        50_000,
        lambda at, n: Source(
            put(at / "a.json", json.dumps({"ids": [{"a": k} for k in range(n)], "rows": list(map(text, range(99)))})),
            field="rows",
        ),
    ),
    "JSON nesting": (50, lambda at, n: put(at / "a.jsonl", rows(3000, meta=nested(n)))),
    "columns of CSV": (1500, wide_csv),
    "columns of Parquet": (1500, lambda at, n: parquet(at, wide(n, 300), row_group_size=100)),
    "row group, in rows": (10_000, lambda at, n: parquet(at, {"text": list(map(text, range(n)))}, row_group_size=n)),
    "expansion of gzip": (
        5,
        lambda at, n: put(
            at / "a.jsonl.gz", gzip.compress("".join(rows(1, first=k) * n for k in range(2000)).encode())
        ),
    ),
    "members of tar": (1000, lambda at, n: archive(at, n, "tar")),
    "members of zip": (1000, lambda at, n: archive(at, n, "zip")),
    "files, and their state": (1000, lambda at, n: files(at, n) and str(at)),
    "sources, and their state": (100, sources),
    "lanes, and their state": (20, lambda at, n: (corpus(at), {"lanes": n})),
    "block_size": (8192, lambda at, n: (corpus(at), {"block_size": n})),
}
LINE = b"A line of text, which is about as long as those of most books.\n"
PAST = {
    "3 GB of gzip with no blank line": lambda at: Source(
        repeated(at / "a.txt.gz", b"", LINE, 3000), sample_by="paragraph"
    ),
    "the same with one letter a line": lambda at: Source(
        repeated(at / "a.txt.gz", b"", b"a\n", 3000), sample_by="paragraph"
    ),
    "the same with join_rows=": lambda at: Source(
        repeated(at / "a.txt.gz", (LINE * 3 + b"\n") * 9, LINE, 3000), join_rows="blank"
    ),
    "3 GB of blank lines in gzip": lambda at: repeated(at / "a.jsonl.gz", b"", b"\n", 3000),
    "3 GB of blank lines, plain": lambda at: Source(repeated(at / "a.txt", b"", b"\n", 3000), sample_by="line"),
    "3 GB in one line": lambda at: repeated(at / "a.jsonl.gz", b'{"text": "', b"a", 3000),
    "3 GB of key before field=": lambda at: Source(repeated(at / "a.json.gz", b'{"', b"a", 3000), field="rows"),
    "3 GB of values before field=": lambda at: Source(
        repeated(at / "a.json.gz", b'{"ids": [', b'{"a": 1}, ', 3000), field="rows"
    ),
    "200 MB of commas in CSV": lambda at: repeated(at / "a.csv.gz", b"id,text\n", b"ab,", 200),
    "a 10 MB cell 2,000 times in Parquet": lambda at: parquet(at, {"text": shared_cell(2000)}, store_schema=False),
    "the same in Arrow": lambda at: arrow(at, shared_cell(2000)),
    "a compressed Arrow batch of 2 GB": lambda at: packed_arrow(at, 200),
    "6 million members of tar": lambda at: crowded_tar(at, 6000),
    "10**12 files by braces": lambda at: f"{at}/{{0..999999}}-{{0..999999}}.jsonl",
    "block_size=10**9": lambda at: (corpus(at), {"block_size": 10**9}),
    "lanes=10**10": lambda at: (corpus(at), {"lanes": 10**10}),
}


def megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def job(source, options):
    first, second = (PackedLoader(PackedDataset(source, TOKENIZER, **options), 1, threads=1) for _ in range(2))
    with first, second:
        next(first)
        second.load_state_dict(first.state_dict())
        first.close()
        for _ in second:
            pass


def measure(made, warm_up):
    """CPU seconds, added megabytes, and the refusal if there is one."""
    job(warm_up, {})
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, began, refusal = megabytes("VmRSS"), time.process_time(), ""
    try:
        job(*(made if isinstance(made, tuple) else (made, {})))
    except (StreamPackError, ValueError) as error:
        refusal = str(error)
    return time.process_time() - began, megabytes("VmHWM") - before, refusal


def make(name, folder, *size):
    return BELOW[name][1](folder, *size) if size else PAST[name](folder)


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def run(name, runs, *size):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        made, warm_up = forked(make, name, Path(folder), *size), put(Path(other, "a.jsonl"), rows(99))
        seconds, memory, refusals = zip(*(forked(measure, made, warm_up) for _ in range(runs)), strict=True)
    if bool(refusals[0]) == bool(size):
        raise SystemExit(f"{name}: {refusals[0] or 'there was no refusal'}")
    return median(seconds), median(memory), refusals[0].replace(f"{folder}/", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is of")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names have one of these words")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    below, past = ([name for name in cases if any(word in name for word in arguments.only)] for cases in (BELOW, PAST))
    table = []
    for name in below:
        size = BELOW[name][0]
        (usual, usual_memory, _), (large, memory, _) = (run(name, arguments.runs, n) for n in (size, 10 * size))
        figures = f"{usual:.2f}", f"{large:.2f}", f"{large / usual:.1f}", f"{usual_memory:.0f}", f"{memory:.0f}"
        table.append([name, f"{size:,}", *figures])
    print_table(["Below the limit", "Usual size", "CPU s", "At 10 times", "Ratio", "MB", "At 10 times"], table)
    found = ((name, *run(name, arguments.runs)) for name in past)
    table = [[name, f"{seconds:.1f}", f"{memory:.0f}", refusal[:90]] for name, seconds, memory, refusal in found]
    print_table(["Past the limit", "CPU s", "MB", "Refusal"], table)


if __name__ == "__main__":
    main()
