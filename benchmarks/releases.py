"""This checkout beside another, such as the last release: CPU time and memory of whole epochs and of resumes."""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median

import harness
import tokenizers
from formats import write_formats
from harness import BATCH, BLOCK, GPT2, Meter, print_table, run_case

from streampack import PackedDataset, PackedLoader, Source

HERE = Path(__file__).resolve().parent.parent


def make(tokenizer, folders, weights, **options):
    sources = [
        Source(folder, name=Path(folder).name, weight=dict(weight) if isinstance(weight, list) else weight)
        for folder, weight in zip(folders, weights, strict=True)
    ]
    return PackedLoader(PackedDataset(sources, tokenizer, BLOCK, allow_changes=True, **options), BATCH)


def epoch(folders, weights, options):
    tokenizer, meter = tokenizers.Tokenizer.from_pretrained(GPT2), Meter()
    loader = make(tokenizer, folders, weights, **options)
    for _ in loader:
        loader.state_dict()
    return meter.finish()


def resume(folders, weights, later_weights):
    """The first job has loaded the engine, so this is the cost of finding the place."""
    tokenizer = tokenizers.Tokenizer.from_pretrained(GPT2)
    with make(tokenizer, folders, weights) as first:
        for _ in islice(first, 1000):
            pass
        state = json.dumps(first.state_dict())
    meter, loader = Meter(), make(tokenizer, folders, later_weights)
    loader.load_state_dict(json.loads(state))
    for _ in islice(loader, 500):
        pass
    return meter.finish()


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_formats(Path(scratch), harness.read_texts(options.corpus))
        both, steps = [folders["jsonl.zst"], folders["parquet"]], [(10**7 * step, 1 + step % 2) for step in range(10)]
        cases = {
            name: ("epoch", [folders[name]], [1], {}) for name in ("JSONL", "JSONL, rows of 100 bytes", "jsonl.gz")
        }
        cases |= {
            "Parquet, best-fit, 4 lanes": ("epoch", [folders["parquet"]], [1], {"packing": "best-fit", "lanes": 4}),
            "mixture": ("epoch", both, [1, 1], {}),
            "mixture, a schedule of 10 steps": ("epoch", both, [steps, 1], {"epochs": 1}),
            "resume, then 500 steps": ("resume", both, [1, 1], [1, 1]),
            "resume with new weights, then 500 steps": ("resume", both, [1, 1], [1, 3]),
        }
        rows = []
        for name, case in cases.items():
            found = {options.other: [], HERE: []}
            for round in range(options.runs):
                print(f"run {round + 1} of {options.runs}: {name}", file=sys.stderr, flush=True)
                for checkout in list(found)[:: (-1) ** round]:
                    os.environ["PYTHONPATH"] = str(checkout)
                    found[checkout].append(run_case("releases", *case))
            other, ours = ({key: median(run[key] for run in runs) for key in runs[0]} for runs in found.values())
            ratios = (f"{ours[key] / other[key]:.2f}" for key in ("cpu", "seconds"))
            rows.append([name, f"{ours['cpu']:.1f}", *ratios, f"{ours['memory']:.0f}", f"{other['memory']:.0f}"])
        print_table(["Case", "CPU seconds", "CPU ratio", "Time ratio", "Memory, MB", "The other's, MB"], rows)


if __name__ == "__main__":
    main()
