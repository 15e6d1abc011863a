"""What filters and `Source.by` cost: speed, bytes read, memory and the size of the state."""

import json
import random
import re
import tempfile
import time
from itertools import islice
from operator import truediv
from pathlib import Path
from statistics import median

from harness import BATCH, BLOCK, GPT2, medians, parser, print_table, read_texts, run_case

ROWS_A_GROUP, FILES = 200, 4


def write(folder, texts):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    rows = [
        {
            "id": f"<urn:uuid:{number:036}>",
            "text": text,
            "score": rng.randrange(100),
            "third": rng.randrange(3),
            "rank": 100 * number // len(texts),
        }
        for number, text in enumerate(texts)
    ]
    for format in ("jsonl", "parquet"):
        (folder / format).mkdir()
    for index in range(FILES):
        own = rows[len(rows) * index // FILES : len(rows) * (index + 1) // FILES]
        (folder / f"jsonl/{index}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        pq.write_table(pa.Table.from_pylist(own), folder / f"parquet/{index}.parquet", row_group_size=ROWS_A_GROUP)


def not_in(ids):
    return [("id", "not in", [f"<urn:uuid:{100 * number:036}>" for number in range(ids)])]


def measure(path, filters, values, ids, batches):
    """`values` mixes by so many scores, and `ids` leaves out so many ids."""
    import tokenizers

    from streampack import PackedDataset, PackedLoader, Source
    from streampack.storage.base import File

    sizes, read = [], File.read
    File.read = lambda file, start, end: sizes.append(end - start) or read(file, start, end)
    source = Source(path, filters=not_in(ids) if ids else filters, special_tokens="text")
    sources = source.by("score" if values > 3 else "third", dict.fromkeys(range(values), 1)) if values else source
    dataset = PackedDataset(sources, tokenizers.Tokenizer.from_pretrained(GPT2), BLOCK, epochs=None if batches else 1)
    loader = PackedLoader(dataset, BATCH, threads=1, processes=0)
    dataset.runtime.request.encoder.engine  # noqa: B018 - loading the engine is no part of the speed
    loader.state_dict()  # nor is the digest of a list, which is made once
    began, before = time.process_time(), sum(sizes)
    for _ in islice(loader, batches):
        pass
    return {
        "speed": loader.stats.tokens / (time.process_time() - began),
        "read": sum(sizes) - before,
        "peak": int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3,
        "state": len(json.dumps(loader.state_dict())),
    }


def ratios(path, rounds=5):
    """Of the speeds with and without a filter. They take turns in one process, as the machine's speed drifts."""
    import tokenizers

    from streampack import PackedDataset, PackedLoader, Source

    tokenizer = tokenizers.Tokenizer.from_pretrained(GPT2)
    sources = {"none": Source(path), "half": Source(path, filters=[("score", "<", 50)])}
    sources["ids"] = Source(path, filters=not_in(1_000_000))
    speeds = {name: [] for name in sources}
    for seed in range(rounds):
        for name, source in sources.items():
            loader = PackedLoader(PackedDataset(source, tokenizer, BLOCK, seed=seed), BATCH, threads=1, processes=0)
            batches = iter(loader)
            next(batches)
            began, before = time.process_time(), loader.stats.tokens
            for _ in islice(batches, 2400):
                pass
            speeds[name].append((loader.stats.tokens - before) / (time.process_time() - began))
    return {name: median(map(truediv, own, speeds["none"])) for name, own in speeds.items()}


def main():
    arguments = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), read_texts(arguments.corpus))
        jsonl, parquet = f"{scratch}/jsonl", f"{scratch}/parquet"
        half, tenth = [("score", "<", 50)], [("rank", "<", 10)]
        cases = {  # each with the case that it is compared with
            "JSONL": (None, jsonl, None, 0, 0, 2000),
            "JSONL, half of the rows": ("JSONL", jsonl, half, 0, 0, 2000),
            "JSONL, not in a million ids": ("JSONL", jsonl, None, 0, 1_000_000, 2000),
            "JSONL, by 3 values": (None, jsonl, None, 3, 0, 700),
            "JSONL, by 100 values": ("JSONL, by 3 values", jsonl, None, 100, 0, 700),
            "Parquet": (None, parquet, None, 0, 0, 2000),
            "Parquet, half of the rows": ("Parquet", parquet, half, 0, 0, 2000),
            "Parquet, by 3 values": (None, parquet, None, 3, 0, 700),
            "Parquet, by 100 values": ("Parquet, by 3 values", parquet, None, 100, 0, 700),
            "Parquet, one epoch": (None, parquet, None, 0, 0, None),
            "Parquet, one epoch of a sorted tenth": ("Parquet, one epoch", parquet, tenth, 0, 0, None),
        }
        found = medians({name: ("filters", "measure", *case[1:]) for name, case in cases.items()}, arguments.runs)
        speeds = {format: run_case("filters", "ratios", f"{scratch}/{format}") for format in ("jsonl", "parquet")}
    print_table(
        ["Format", "Half of the rows", "Not in a million ids"],
        [[format, f"{own['half']:.2f}", f"{own['ids']:.2f}"] for format, own in speeds.items()],
    )
    rows = []
    for name, (other, *_) in cases.items():
        own, base = found[name], found[other or name]
        shares = (f"{own[key] / base[key]:.2f}" for key in ("speed", "read"))
        rows.append([name, *shares, f"{own['peak'] - base['peak']:+.0f}", f"{own['state']:,.0f}"])
    print_table(["Case", "Tokens a CPU second", "Bytes read", "Peak memory, MB", "State, bytes"], rows)


if __name__ == "__main__":
    main()
