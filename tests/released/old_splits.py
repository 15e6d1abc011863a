"""The split runs behind tests/golden/splits.json, which release 0.2 wrote:

    PYTHONPATH=checkout-0.2 python tests/released/old_splits.py

The saved states depend on every byte of the files and on every setting, so never edit them.
"""

import json
import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

from corpora import GOLDEN, draws, jsonl, stored_gzip
from tokenizers import Tokenizer, models, pre_tokenizers
from torchdata.stateful_dataloader import StatefulDataLoader

import streampack
from streampack import PackedDataset, PackedLoader, Source

STATES = GOLDEN / "splits.json"
WORDS, FIRST_WORD = 1500, 2
WEIGHTS = {"web": 3, "news": 1, "tiny": 1, "idle": 0}


def rows():
    """The word of each row of each file. A third of the words come twice."""
    again = [FIRST_WORD + draw % 1200 for draw in islice(draws("again"), 400)]
    own = list(range(FIRST_WORD, WORDS))
    return {
        "web/0.jsonl": again[:100] + own[:500],
        "web/1.jsonl.gz": own[500:900] + again[100:250],
        "news/0.jsonl": own[900:1200] + again[250:],
        "tiny/1.jsonl.gz": own[1200:1220],
        "idle/0.jsonl": own[1220:],
    }


def write(folder):
    for name, words in rows().items():
        data = jsonl([f"w{word} {'x' * (100 + word * 37 % 400)}" for word in words])
        (folder / name).parent.mkdir(exist_ok=True)
        members = (stored_gzip(data[start : start + 60_000]) for start in range(0, len(data), 60_000))
        (folder / name).write_bytes(b"".join(members) if name.endswith(".gz") else data)
    return folder


def split(folder):
    vocabulary = {"</s>": 0, "<unk>": 1} | {f"w{word}": word for word in range(FIRST_WORD, WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>", "<unk>"])
    sources = [Source(folder / name, name=name, weight=weight) for name, weight in WEIGHTS.items()]
    return PackedDataset(sources, tokenizer, 16, buffer_bytes=20_000).split(validation=0.2)


def loader_of(train, kind):
    if kind == "loader":
        return PackedLoader(train, 4)
    return StatefulDataLoader(train, 4, num_workers=1, multiprocessing_context="fork")


def words_of(batches):
    return Counter(word for batch in batches for word in batch["input_ids"].flatten().tolist() if word >= FIRST_WORD)


if __name__ == "__main__":
    if STATES.exists() or not streampack.__version__.startswith("0.2"):
        sys.exit("The states are written once, by release 0.2.")
    with tempfile.TemporaryDirectory(prefix="corpus") as scratch:
        saved = {"held_out": sorted(words_of(PackedLoader(split(write(Path(scratch)))[1], 4)).elements())}
        for kind in ("loader", "workers"):
            loader = loader_of(split(Path(scratch))[0], kind)
            handed = sorted(words_of(islice(loader, 20)).elements())
            saved[kind] = {"handed": handed, "state": loader.state_dict()}
    STATES.write_text(json.dumps(saved, separators=(",", ":")) + "\n")
