"""One rank of 1,024 on 100,000 files of 10 TB; and a run of 64 ranks that resumes on 56. Ranks are simulated.

Then the text that all ranks tokenize, over the text that they train on, for lanes and ranks that do not fit each other.
"""

import json
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import harness
import tokenizers
import torch.distributed as dist
from harness import BATCH, BLOCK, GPT2, Meter, print_table, run_case

from streampack import PackedDataset, PackedLoader, Source
from streampack.formats.long_text import decoded
from streampack.runtime import cluster
from streampack.runtime.coordinator import Peers
from streampack.runtime.store import Store
from streampack.state.codec import save
from streampack.storage.disk import Disk
from streampack.tokenization.encoder import Encoder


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
    for rank in range(64):
        dataset = loader(source, tokenizer, rank, 64).dataset
        with PackedLoader(dataset, 1000) as batches:
            for _ in islice(batches, 4):
                pass
            states.append(batches.state_dict())
    Path(path).write_text(json.dumps(save(dataset.runtime.restore(states))))
    return {}


def whole_pass(source, lanes, world_size, has_group):
    """Each rank is a thread. With a group, each has a connection of its own to a real store."""

    def counted(self, texts):
        tokenized.append(sum(len(text.encode()) for text in decoded(texts)))
        return encode(self, texts)

    tokenizer, tokenized, lent, own = tokenizers.Tokenizer.from_pretrained(GPT2), [], [], threading.local()
    encode, put_all, host = Encoder.encode, Store.put_all, dist.TCPStore("127.0.0.1", 0, is_master=True)
    Encoder.encode = counted
    Store.put_all = lambda self, values: lent.append(len(json.dumps(values))) or put_all(self, values)
    cluster.find_peers = lambda world_size: getattr(own, "peers", None)
    options = {"lanes": lanes, "world_size": world_size, "buffer_bytes": 256 << 10}  # so that a lane has many windows
    datasets = [PackedDataset(source, tokenizer, BLOCK, rank=rank, **options) for rank in range(world_size)]
    # The threads share a few CPUs, so each is far slower than a real rank, and the others have to wait longer for it.
    loaders = [PackedLoader(dataset, BATCH, threads=1, processes=0, peer_timeout=600) for dataset in datasets]
    step = threading.Barrier(world_size, timeout=600)

    def train(rank):
        own.peers = Peers(Store(lambda: dist.TCPStore("127.0.0.1", host.port)), rank + 1) if has_group else None
        for _ in loaders[rank]:
            if has_group:
                step.wait()
        return loaders[rank].stats.tokens

    with ThreadPoolExecutor(world_size) as pool:
        tokens = sum(pool.map(train, range(world_size)))
    return {"tokenized": sum(tokenized), "stored": sum(lent) / tokens}


def repeats_table(texts):
    used, rows = sum(len(text.encode()) for text in texts), []
    with tempfile.TemporaryDirectory() as scratch:
        source = harness.write_jsonl(Path(scratch, "corpus"), texts)
        for lanes, ranks in ((64, 56), (64, 63), (64, 24), (8, 12)):
            grouped, alone = (run_case("scale", "whole_pass", source, lanes, ranks, flag) for flag in (True, False))
            figures = grouped["tokenized"] / used, alone["tokenized"] / used, grouped["stored"]
            rows.append([f"{lanes} lanes on {ranks} ranks", *(f"{figure:.2f}" for figure in figures)])
    print_table(["One pass", "Times tokenized", "Without a process group", "Bytes put in the store, a token"], rows)


def ranks_table(texts):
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


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["ranks", "repeats"], help="one table")
    options = parser.parse_args()
    texts = harness.read_texts(options.corpus)
    if options.only in (None, "ranks"):
        ranks_table(texts)
    if options.only in (None, "repeats"):
        repeats_table(texts)


if __name__ == "__main__":
    main()
