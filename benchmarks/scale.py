"""One rank of 1,024 on 100,000 files of 10 TB; and a run of 64 ranks that resumes on 56. Ranks are simulated."""

import json
import os
import tempfile
from itertools import islice
from pathlib import Path

import harness
import tokenizers
from harness import BATCH, BLOCK, GPT2, Meter, print_table, run_case

from streampack import PackedDataset, PackedLoader, Source
from streampack.state.codec import save
from streampack.storage.disk import Disk


def loader(source, tokenizer, rank, world_size, **options):
    source = Source(source, allow_copies=True)  # the files are links to one
    dataset = PackedDataset(source, tokenizer, BLOCK, epochs=None, rank=rank, world_size=world_size, **options)
    return PackedLoader(dataset, BATCH)


def link_files(folder, target, count):
    folder.mkdir()
    for index in range(count):
        os.symlink(target, folder / f"{index:06}.jsonl")
    return folder


def first_batch(source, rank, world_size, state_path=None):
    tokenizer, read, original = tokenizers.Tokenizer.from_pretrained(GPT2), {}, Disk.read

    def counted(self, file, start, end):
        read[file.path] = read.get(file.path, 0) + end - start
        return original(self, file, start, end)

    meter = Meter()
    batches = loader(source, tokenizer, rank, world_size)
    Disk.read = counted
    if state_path:
        batches.load_state_dict(json.loads(Path(state_path).read_text()))
    next(iter(batches))
    first = meter.seconds()
    for _ in islice(batches, 3000):
        pass
    batches.close()
    state = batches.state_dict()
    result = meter.finish()
    bookmark = max(len(json.dumps(mark)) for mark in state["bookmarks"])
    size = len(json.dumps(state | {"bookmarks": []})) + state["lanes"] * (bookmark + 2)
    return result | {
        "first": first,
        "state": size,
        "opened": len(read),
        "idle": sum(size <= 8192 for size in read.values()),
    }


def save_64_ranks(source, path):
    """The state of a run that is 4,000 blocks into every lane."""
    tokenizer, states = tokenizers.Tokenizer.from_pretrained(GPT2), []
    dataset = loader(source, tokenizer, 0, 64).dataset
    for rank in range(64):
        dataset.runtime.ranks.chosen = rank, 64
        with PackedLoader(dataset, 1000) as batches:
            for _ in islice(batches, 4):
                pass
            states.append(batches.state_dict())
    Path(path).write_text(json.dumps(save(dataset.runtime.restore(states))))
    return {}


def main():
    texts = harness.read_texts(harness.parser(__doc__).parse_args().corpus)
    with tempfile.TemporaryDirectory() as scratch:
        shard = harness.write_jsonl(Path(scratch, "shard"), texts, 1) / "0.jsonl"
        with shard.open("r+b") as file:
            file.seek(min(100_000_000, shard.stat().st_size - 1))
            file.truncate(file.tell() + len(file.readline()))
        huge, large = link_files(Path(scratch, "huge"), shard, 100_000), link_files(Path(scratch, "large"), shard, 1000)
        state = Path(scratch, "state.json")
        run_case("scale", "save_64_ranks", large, state)
        cases = {
            f"rank 517 of 1,024; 100,000 files, {shard.stat().st_size / 1e7:.0f} TB": (huge, 517, 1024),
            "64 ranks resumed on 64": (large, 5, 64, state),
            "64 ranks resumed on 56": (large, 5, 56, state),
        }
        rows = []
        for name, arguments in cases.items():
            r = run_case("scale", "first_batch", *arguments)
            rows.append(
                [
                    name,
                    f"{r['first']:.1f}",
                    f"{r['cpu']:.1f}",
                    f"{r['memory']:.0f}",
                    f"{r['state'] / 1e3:.0f}",
                    r["opened"],
                    r["idle"],
                ]
            )
    header = [
        "One rank",
        "First batch, s",
        "CPU s for 3,000 batches",
        "Memory, MB",
        "State of all lanes, kB",
        "Files opened",
        "Of those, not read",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
