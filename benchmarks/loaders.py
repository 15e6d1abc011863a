"""streampack and its peers, each set up to give shuffled batches of packed blocks as fast as it can.

Every peer gets `encode_batch_fast`, NumPy arrays, and two workers or threads. Each function takes a folder, a
tokenizer and an `encode` function, and gives an iterable of batches.
"""

import json
import os
from itertools import chain, islice
from pathlib import Path

import datasets
import grain
import numpy as np
import zephon
from harness import BATCH, BLOCK, Meter
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import AutoTokenizer, default_data_collator
from zephon.io import Dataset as ZephonDataset
from zephon.work import StaticMixtureWorkSource

from streampack import PackedDataset, PackedLoader

WORKERS = 2


def encoder(tokenizer, engine):
    """A function from texts to each one's ids, with the separator."""
    separator = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    backend, built = tokenizer.backend_tokenizer, {}

    def with_tokenizers(texts):
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array([*encoding.ids, separator], np.int32) for encoding in encodings]

    def with_fastokens(texts):
        if os.getpid() not in built:
            import fastokens

            built[os.getpid()] = fastokens.Tokenizer.from_json_str(backend.to_str())
        ids, edges = built[os.getpid()].encode_batch_flat(texts)
        edges = np.frombuffer(edges, np.int64)[1:]
        return np.split(
            np.insert(np.frombuffer(ids, np.int32), edges, separator), (edges + np.arange(1, len(edges) + 1))[:-1]
        )

    return with_fastokens if engine == "fastokens" else with_tokenizers


def files(folder):
    return sorted(map(str, Path(folder).glob("*.jsonl")))


def load_rows(folder, streaming=False):
    return datasets.load_dataset("json", data_files=files(folder), split="train", streaming=streaming)


def cut(encode):
    def blocks(rows):
        ids = np.concatenate(encode(list(rows["text"])))
        return {"input_ids": ids[: len(ids) // BLOCK * BLOCK].reshape(-1, BLOCK)}

    return blocks


def stack(rows):
    return {"input_ids": np.stack([row["input_ids"] for row in rows])}


def streampack(folder, tokenizer, encode, **options):
    return PackedLoader(PackedDataset(folder, tokenizer, BLOCK, **options), BATCH)


def datasets_streaming(folder, tokenizer, encode):
    rows = load_rows(folder, streaming=True).reshard()
    blocks = rows.map(cut(encode), batched=True, remove_columns=["text"]).shuffle(seed=0, max_buffer_input_shards=1)
    return StatefulDataLoader(blocks, BATCH, num_workers=WORKERS, collate_fn=stack)


def ready_table(folder, encode):
    rows = load_rows(folder)
    return rows.map(cut(encode), batched=True, remove_columns=["text"], num_proc=WORKERS).with_format("numpy")


def datasets_map(folder, tokenizer, encode):
    return StatefulDataLoader(ready_table(folder, encode), BATCH, shuffle=True, collate_fn=stack)


def run_clm(folder, tokenizer, encode):
    """The steps of transformers' example, on lists."""

    def group_texts(rows):
        joined = {name: list(chain(*values)) for name, values in rows.items()}
        starts = range(0, len(joined["input_ids"]) // BLOCK * BLOCK, BLOCK)
        blocks = {name: [values[at : at + BLOCK] for at in starts] for name, values in joined.items()}
        return blocks | {"labels": blocks["input_ids"].copy()}

    rows = load_rows(folder)
    rows = rows.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text"], num_proc=WORKERS)
    blocks = rows.map(group_texts, batched=True, num_proc=WORKERS)
    return StatefulDataLoader(blocks, BATCH, shuffle=True, collate_fn=default_data_collator)


class Zephon:
    def __init__(self, folder, tokenizer, encode):
        class Shaped:
            name_or_path, pad_token, pad_token_id, eos_token_id = "benchmark", "pad", 0, 0

            def __call__(self, texts, **options):
                return {"input_ids": encode(list(texts))}

        work = StaticMixtureWorkSource(
            [ZephonDataset.from_path("corpus", folder)],
            {"corpus": 1.0},
            chunk_size=1024,
            shuffle_within_shard=True,
            exhausted_policy="redistribute",
        )
        self.pipeline = (
            zephon.Pipeline(work)
            .fetch(max_batch=1024)
            .tokenize(Shaped(), field="text", add_attention_mask=False, special_tokens="none", parallelism=WORKERS)
            .pack_flat(BLOCK, algorithm="wrap", emit_positions=False)
            .batch(BATCH, drop_last=False)
        )
        self.state_dict, self.load_state_dict = self.pipeline.checkpoint, self.pipeline.restore

    def __iter__(self):
        return (stack([record.payload for record in batch.records]) for batch in self.pipeline)


class Grain:
    """Grain has no JSONL source, so this scans for the lines' offsets."""

    def __init__(self, folder, tokenizer, encode):
        self.lines = []
        for path in files(folder):
            with open(path, "rb") as file:
                sizes = list(map(len, file))
            descriptor = os.open(path, os.O_RDONLY)
            self.lines += [
                (descriptor, size, int(end) - size) for size, end in zip(sizes, np.cumsum(sizes), strict=True)
            ]
        rows = grain.MapDataset.source(self.lines).shuffle(0).map(lambda line: json.loads(os.pread(*line))["text"])
        rows = rows.map(lambda text: {"input_ids": encode([text])[0]}).to_iter_dataset(grain.ReadOptions(WORKERS, 64))
        blocks = grain.experimental.ConcatThenSplitIterDataset(rows, length_struct={"input_ids": BLOCK})
        self.batches = iter(blocks.batch(BATCH))
        self.state_dict, self.load_state_dict = self.batches.get_state, self.batches.set_state

    def __iter__(self):
        return self.batches


MAKERS = {
    "streampack": streampack,
    "datasets streaming": datasets_streaming,
    "datasets.map": datasets_map,
    "run_clm.py recipe": run_clm,
    "zephon": Zephon,
    "Grain": Grain,
}


def drain(make):
    meter, tokens, first = Meter(), 0, None
    loader = make()
    for batch in loader:
        first = first or meter.seconds()
        tokens += len(batch["input_ids"]) * BLOCK
    result = meter.finish()
    tokens = loader.stats.tokens if isinstance(loader, PackedLoader) else tokens
    return result | {
        "tokens": tokens,
        "first": first,
        "per_cpu": tokens / result["cpu"],
        "per_second": tokens / result["seconds"],
    }


def _maker(name, folder, tokenizer_name, engine, options):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the peers' workers are their parallelism
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    return lambda: MAKERS[name](folder, tokenizer, encoder(tokenizer, engine), **options)


def one_epoch(name, folder, tokenizer_name, engine="tokenizers", options=None):
    """Measured from having the tokenizer, so start-up counts."""
    if engine == "fastokens":
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
    return drain(_maker(name, folder, tokenizer_name, engine, options or {}))


def ready_tokens(path):
    return drain(lambda: DataLoader(datasets.load_from_disk(path).with_format("torch"), BATCH, shuffle=True))


def save_ready_tokens(folder, tokenizer_name, path):
    """Also counts the corpus's tokens, separators included, without any loader."""
    encode = encoder(AutoTokenizer.from_pretrained(tokenizer_name), "fastokens")
    ready_table(folder, encode).save_to_disk(path)
    return {"tokens": sum(len(ids) for rows in load_rows(folder).iter(1000) for ids in encode(rows["text"]))}


def resume(name, folder, tokenizer_name, batches):
    """Seconds to the next batch in a new loader, from 10% and 90% of the epoch."""
    make = _maker(name, folder, tokenizer_name, "tokenizers", {})
    loader, states = make(), {}
    for step, _ in enumerate(islice(loader, batches * 9 // 10), 1):
        if step in (batches // 10, batches * 9 // 10):
            states["early" if not states else "late"] = loader.state_dict()
    del loader
    result = {}
    for when, state in states.items():
        meter, loader = Meter(), make()
        loader.load_state_dict(state)
        has_batch = next(iter(loader), None) is not None  # an inexact resume can lose all that was left
        result[when] = f"{meter.finish()['seconds']:.2f}" if has_batch else "no batch"
        del loader
    return result
