"""This checkout beside another, such as the last release: CPU time and memory of epochs, starts and resumes."""

import compileall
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
    parser.add_argument("--only", default="", help="run the cases with this in their names, such as 'first batch'")
    options = parser.parse_args()
    for checkout in (options.other, HERE):  # as installing does
        compileall.compile_dir(checkout / "streampack", quiet=2)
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
        cases = {name: ("releases", *case) for name, case in cases.items()}
        plain, state = folders["JSONL"], Path(scratch, "state.json")
        cases |= {
            "from the import to the first batch": ("first_batch", "start", plain, True),
            "from `PackedDataset` to the first batch": ("first_batch", "start", plain, False),
            "from `load_state_dict` to the first batch": ("first_batch", "resume", plain, state, 0),
            "the same first batch, with the engine loaded": ("first_batch", "resume", plain, state, 3),
        }
        rows = []
        for name, case in (item for item in cases.items() if options.only in item[0]):
            found = {options.other: [], HERE: []}
            for round in range(options.runs):
                print(f"run {round + 1} of {options.runs}: {name}", file=sys.stderr, flush=True)
                for checkout in list(found)[:: (-1) ** round]:
                    os.environ["PYTHONPATH"] = str(checkout)
                    if state in case:  # each release resumes from a state of its own
                        run_case("first_batch", "save", plain, state)
                    found[checkout].append(run_case(*case))
            other, ours = ({key: median(run[key] for run in runs) for key in runs[0]} for runs in found.values())
            ratios = (f"{ours[key] / other[key]:.2f}" for key in ("cpu", "seconds"))
            own = (f"{ours[key]:.2f}" for key in ("cpu", "seconds"))
            rows.append([name, *own, *ratios, f"{ours['memory']:.0f}", f"{other['memory']:.0f}"])
        header = ["Case", "CPU seconds", "Seconds", "CPU ratio", "Time ratio", "Memory, MB", "The other's, MB"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
