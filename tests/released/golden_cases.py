"""The cases behind tests/golden/states.json, which release 0.1 wrote. No later one can, so never edit them.

The corpus and the tokenizer are committed beside the states, so that nothing here depends on another release
of any library. Their text is random words.
"""

import json
from pathlib import Path

import datasets

from streampack import CausalLM, MaskedLM, PackedDataset, PackedLoader, Source

FOLDER = Path(__file__).parent.parent / "golden"
STATES = FOLDER / "states.json"
DEFAULTS = {"block_size": 32, "buffer_bytes": 1500, "lanes": 3, "epochs": None, "seed": 5}
SAVED_AFTER, BATCH_SIZE = 9, 4


def rows():
    return [json.loads(line) for line in (FOLDER / "a.jsonl").read_bytes().splitlines()]


def cases():
    plain, long_row = FOLDER / "a.jsonl", " ".join(row["text"] for row in rows()) * 12
    table = datasets.Dataset.from_list(rows())
    sources = {name: FOLDER / f"a.{name}" for name in ("jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow")}
    sources |= {unit: Source(FOLDER / "a.txt", sample_by=unit) for unit in ("line", "paragraph")}
    sources |= {
        "running text": FOLDER / "long.txt.xz",
        "several files": [plain, FOLDER / "a.parquet", FOLDER / "a.jsonl.gz"],
        "Dataset": table,
        "IterableDataset": table.to_iterable_dataset(num_shards=3),
        "function": rows,
        "huge row": lambda: [long_row],
        "mixture": [Source(plain, weight=2), Source(FOLDER / "a.csv", weight=1)],
    }
    found = {name: (source, {}) for name, source in sources.items()}
    objectives = {"clm": "clm", "shift": CausalLM(shift=True), "mlm": "mlm", "words": MaskedLM(whole_word=True)}
    for name, objective in objectives.items():
        for packing in ("concat", "best-fit", "none"):
            found[f"{name}, {packing}"] = plain, {"objective": objective, "packing": packing, "isolate": "positions"}
    return found | {
        "mlm-nsp": (plain, {"objective": "mlm-nsp"}),
        "extras": (plain, {"extras": ["offsets", "word_ids", "special_tokens_mask", "document_ids", "source_ids"]}),
        "unshuffled": (plain, {"shuffle": False, "lanes": 1}),
        "one lane, default window": (plain, {"lanes": 1, "buffer_bytes": 8 << 20}),
        "finite": (plain, {"epochs": 1, "block_size": 128}),
    }


def loader(name):
    source, options = cases()[name]
    return PackedLoader(PackedDataset(source, str(FOLDER / "tokenizer.json"), **DEFAULTS | options), BATCH_SIZE)
