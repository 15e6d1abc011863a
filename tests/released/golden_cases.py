"""The cases behind tests/golden/states.json. Run this file to add those that it lacks; it never changes one.

The corpus and the tokenizer are committed beside the states, so that nothing here depends on another release
of any library. Their text is random words.
"""

import json
from pathlib import Path

import datasets
from support import digests

from streampack import CausalLM, MaskedLM, PackedDataset, PackedLoader, Source

FOLDER = Path(__file__).parent.parent / "golden"
STATES = FOLDER / "states.json"
SAVED_AFTER, FOLLOWING = 9, 30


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
    options = {"block_size": 32, "buffer_bytes": 1500, "lanes": 3, "epochs": None, "seed": 5, **options}
    return PackedLoader(PackedDataset(source, str(FOLDER / "tokenizer.json"), **options), 4)


def save(name):
    batches = loader(name)
    digests(batches, SAVED_AFTER)
    return {"state": batches.state_dict(), "following": digests(batches, FOLLOWING)}


def add_cases(path, names, save, version=1):
    """Add to a file of states the cases that it lacks."""
    if (written := loader("jsonl").state_dict().get("version")) != version:
        raise SystemExit(f"{path.name} holds states of format {version}, and this streampack writes format {written}.")
    saved = json.loads(path.read_text()) if path.exists() else {}
    saved |= {name: save(name) for name in sorted(names) if name not in saved}
    path.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in saved.items()) + "\n}\n"
    )


if __name__ == "__main__":
    add_cases(STATES, cases(), save)
