"""streampack alone: formats, packings, remote storage, memory and huge rows."""

import gzip
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import tokenizers
from harness import BATCH, BLOCK, GPT2, Meter, medians, print_table, run_case

from streampack import PackedDataset, PackedLoader, Source
from streampack.storage.compression import zstd

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from servers import Server


def epoch(source, options, block_size=BLOCK):
    tokenizer, files = tokenizers.Tokenizer.from_pretrained(GPT2), 0
    meter, source = Meter(), Source(source, allow_copies=True, **options.pop("of_source", {}))
    loader = PackedLoader(PackedDataset(source, tokenizer, block_size, **options), BATCH)
    for step, _ in enumerate(loader):
        if step % 200 == 0:
            files = max(files, len(os.listdir("/dev/fd")))
    result, stats = meter.finish(), loader.stats
    speeds = {"per_cpu": stats.tokens / result["cpu"], "per_second": stats.tokens / result["seconds"]}
    return result | speeds | {"files": files, "padding": stats.padding / stats.tokens, "inexact": stats.inexact_cuts}


def case(source, block_size=BLOCK, **options):
    return "formats", "epoch", source, options, block_size


def write_formats(scratch, texts, files=8):
    plain = harness.write_jsonl(scratch / "jsonl", texts, files)
    tiny = [text[at : at + 100] for text in texts for at in range(0, len(text), 100)]
    folders = {"JSONL": plain, "JSONL, rows of 100 bytes": harness.write_jsonl(scratch / "tiny", tiny)}
    for index in range(files):
        path = plain / f"{index}.jsonl"
        table, data = pa.table({"text": texts[index::files]}), path.read_bytes()
        contents = {
            "jsonl.gz": gzip.compress(data, 4),
            "jsonl.zst": zstd.compress(data),
            "json": b"[" + data[:-1].replace(b"\n", b",") + b"]",
            "txt": "\n\n".join(texts[index::files]).encode(),
        }
        writers = {"parquet": pa.parquet.write_table, "arrow": pa.feather.write_feather, "csv": pa.csv.write_csv}
        for suffix in (*contents, *writers):
            folders[suffix] = scratch / suffix
            folders[suffix].mkdir(exist_ok=True)
            target = folders[suffix] / f"{index}.{suffix}"
            target.write_bytes(contents[suffix]) if suffix in contents else writers[suffix](table, target)
    return folders


def speed_table(folders, runs):
    cases = {name: case(folder) for name, folder in folders.items()}
    cases |= {
        "best-fit": case(folders["JSONL"], packing="best-fit"),
        "isolate=positions": case(folders["JSONL"], isolate="positions"),
    }
    results = medians(cases, runs)
    rows = [
        [name, f"{r['per_cpu'] / 1e6:.1f}", f"{r['per_cpu'] / results['JSONL']['per_cpu']:.2f}", f"{r['memory']:.0f}"]
        for name, r in results.items()
    ]
    print_table(["Case", "M tokens a CPU second", "To plain JSONL", "Memory, MB"], rows)
    paddings = {
        size: run_case(*case(folders["JSONL"], size, packing="best-fit"))["padding"] for size in (512, 2048, 8192)
    }
    print_table(["Best-fit block", "Padding"], [[size, f"{padding:.3%}"] for size, padding in paddings.items()])


def remote_table(folders):
    rows = []
    for name in ("JSONL", "jsonl.zst", "parquet"):
        with Server(folders[name]) as server:
            server.fault = lambda number: time.sleep(0.05)
            result = run_case(*case([f"{server.url}/{path.name}" for path in sorted(folders[name].iterdir())]))
            rows.append([name, f"{result['per_second'] / 1e6:.1f}", len(server.requests)])
    print_table(["HTTP with 50 ms of latency", "M tokens a second", "Requests"], rows)


def memory_table(scratch, texts):
    # Memory grows with the files that are open, up to 32, so both sizes have that many.
    cases, folders = {}, write_formats(scratch, texts, files=32)
    for name in ("JSONL", "jsonl.zst", "parquet"):
        tenfold = scratch / f"ten {name}"
        tenfold.mkdir()
        for copy in range(10):
            for path in folders[name].iterdir():
                (tenfold / f"{copy}-{path.name}").symlink_to(path)
        cases |= {name: case(folders[name]), f"{name}, ten times over": case(tenfold)}
    text = " ".join(texts)
    rows = {"1 kB": text[:1000], "15 MB": text[:15_000_000], "150 MB": text[:150_000_000]}
    rows["15 MB, no spaces"] = "".join(text[:30_000_000].split())[:15_000_000]
    for name, row in rows.items():
        (scratch / f"{name}.jsonl").write_text(json.dumps({"text": row}))
        cases[f"one row of {name}"] = case(scratch / f"{name}.jsonl")
    cases["one row of 15 MB, fallback engine"] = case(scratch / "15 MB.jsonl", engine="tokenizers")
    rows = [
        [name, f"{r['memory']:.0f}", r["files"], f"{r['seconds']:.1f}", r["inexact"]]
        for name, r in medians(cases, 1).items()
    ]
    print_table(["Corpus", "Memory, MB", "Open files", "Seconds", "Inexact cuts"], rows)


def row_table(scratch, texts):
    """The row is the corpus end to end, so it has characters of every width."""
    row = " ".join(texts)[:150_000_000]
    line, table, size = json.dumps({"text": row}).encode(), pa.table({"text": [row]}), len(row.encode()) / 1e6
    writers = {
        "jsonl": lambda path: path.write_bytes(line),
        "jsonl.zst": lambda path: path.write_bytes(zstd.compress(line)),
        "txt": lambda path: path.write_bytes(row.encode()),
        "parquet": partial(pa.parquet.write_table, table),
        "arrow": partial(pa.feather.write_feather, table),
        "json": lambda path: path.write_bytes(b"[%b]" % line),
        "csv": partial(pa.csv.write_csv, table),
    }
    rows = []
    for suffix, write in writers.items():
        write(path := scratch / f"row.{suffix}")
        limit = {"max_row_bytes": 1 << 30} if suffix == "csv" else {}  # it has more lines than a row usually may
        memory = run_case(*case(path, of_source=limit))["memory"]
        rows.append([suffix, f"{memory:.0f}", f"{memory / size:.1f}"])
        path.unlink()
    print_table([f"One row of {size:.0f} MB", "Memory with the engine's, MB", "Times the row"], rows)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["speed", "remote", "memory", "row"], help="one table")
    options = parser.parse_args()
    texts = harness.read_texts(options.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {} if options.only in ("memory", "row") else write_formats(Path(scratch), texts)
        if options.only in (None, "speed"):
            speed_table(folders, options.runs)
        if options.only in (None, "remote"):
            remote_table(folders)
        if options.only in (None, "memory"):
            memory_table(Path(scratch, "memory"), texts)
        if options.only in (None, "row"):
            row_table(Path(scratch), texts)


if __name__ == "__main__":
    main()
