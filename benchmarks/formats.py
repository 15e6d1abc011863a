"""streampack alone: formats, packings, remote storage, memory, huge rows, and the cost to a training loop."""

import gzip
import json
import os
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import harness
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import tokenizers
import torch
from harness import BATCH, BLOCK, GPT2, Meter, medians, print_table, run_case

from streampack import PackedDataset, PackedLoader
from streampack.storage.compression import zstd

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from servers import Server


def epoch(source, options, block_size=BLOCK):
    tokenizer, files = tokenizers.Tokenizer.from_pretrained(GPT2), 0
    meter = Meter()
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


def training_cost(source, rounds):
    """A loop of small torch calls at 500,000 tokens a second: on the loader, and on batches held in memory."""
    torch.set_num_threads(1)
    loader = PackedLoader(PackedDataset(source, tokenizers.Tokenizer.from_pretrained(GPT2), BLOCK, epochs=None), BATCH)
    held, weight = cycle(list(islice(loader, 800))), torch.ones(8)

    def train(batches, calls):
        began = time.perf_counter()
        for batch in batches:
            # As a move to the GPU would. It also makes each loop pay for tidying the heap after its small calls,
            # which glibc leaves to the next large allocation.
            batch["input_ids"].clone()
            for _ in range(calls):
                weight.mul_(1.0)
        return time.perf_counter() - began

    calls = round(10_000 * BATCH * BLOCK / 500_000 / (train(islice(held, 20), 10_000) / 20))
    # Short turns cancel the machine's drift. A turn on the loader lasts until its threads are idle, so that all of
    # their work falls into its own time.
    lane, batches, totals = loader._position._consumer.lanes[0], iter(loader), []
    lane.coming.result()
    for _ in range(rounds):
        on_loader, in_memory, window = 0.0, 0.0, lane.known_blocks
        while lane.known_blocks == window:
            steps = 0
            while not steps or not lane.coming.done():
                on_loader, steps = on_loader + train(islice(batches, 1), calls), steps + 1
            in_memory += sum(train(islice(held, 1), calls) for _ in range(steps))
        totals.append(on_loader / in_memory)
    began = time.perf_counter()
    for _ in range(1000):
        loader.state_dict()
    return {"ratio": median(totals), "state_microseconds": (time.perf_counter() - began) * 1000}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["speed", "remote", "memory", "training"], help="one table")
    options = parser.parse_args()
    texts = harness.read_texts(options.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {} if options.only in ("training", "memory") else write_formats(Path(scratch), texts)
        if options.only in (None, "speed"):
            speed_table(folders, options.runs)
        if options.only in (None, "remote"):
            remote_table(folders)
        if options.only in (None, "memory"):
            memory_table(Path(scratch, "memory"), texts)
        if options.only in (None, "training"):
            cost = run_case("formats", "training_cost", options.corpus.resolve(), 2 * options.runs + 1)
            print_table(
                ["Training loop slowed by", "state_dict(), microseconds"],
                [[f"{cost['ratio'] - 1:.2%}", f"{cost['state_microseconds']:.0f}"]],
            )


if __name__ == "__main__":
    main()
