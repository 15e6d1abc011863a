"""What a changed resume costs beside a plain one, and what saving a state costs with 100,000 files."""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import harness
import tokenizers
from harness import BATCH, BLOCK, GPT2, Meter, medians, print_table, run_case
from scale import link_files

from streampack import PackedDataset, PackedLoader, Source

SHARES = (0.001, 0.1, 0.5, 0.9)  # of the pass, at which the run is stopped


def make(folder, tokenizer, is_changed):
    """The changed run has other weights, one more source, one file fewer and one more, and blocks twice as long."""
    sources = [
        Source(f"{folder}/a", name="a", weight=1, exclude="0.jsonl" if is_changed else "7.jsonl"),
        Source(f"{folder}/b", name="b", weight=3 if is_changed else 1),
        Source(f"{folder}/c", name="c", weight=1 if is_changed else 0),
    ]
    return PackedLoader(PackedDataset(sources, tokenizer, BLOCK * (1 + is_changed), allow_changes=True), BATCH)


def save_states(folder):
    loader = make(folder, tokenizers.Tokenizer.from_pretrained(GPT2), False)
    states = [loader.state_dict() for _ in loader]
    for share in SHARES:
        Path(folder, f"{share}.json").write_text(json.dumps(states[int(share * len(states))]))
    return {}


def resume(folder, share, is_changed):
    tokenizer, meter = tokenizers.Tokenizer.from_pretrained(GPT2), Meter()
    loader = make(folder, tokenizer, is_changed)
    loader.load_state_dict(json.loads(Path(folder, f"{share}.json").read_text()))
    next(iter(loader))
    return meter.finish()


def saving(folder):
    """Before and after a change of the files, which adds a second plan and a second phase to the state."""
    tokenizer, found, state = tokenizers.Tokenizer.from_pretrained(GPT2), {}, None
    for name, left_out in (("plain", "000000.jsonl"), ("changed", "000001.jsonl")):
        dataset = PackedDataset(
            Source(folder, exclude=left_out, allow_copies=True), tokenizer, BLOCK, allow_changes=True
        )
        with PackedLoader(dataset, BATCH) as loader:
            if state:
                loader.load_state_dict(state)
            times = []
            for _ in islice(loader, 200):
                began = time.perf_counter()
                state = loader.state_dict()
                times.append(time.perf_counter() - began)
        found |= {f"{name} first": times[0], f"{name} later": median(times), f"{name} size": len(json.dumps(state))}
    return found


def main():
    options = harness.parser(__doc__).parse_args()
    texts = harness.read_texts(options.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate("abc"):
            harness.write_jsonl(Path(scratch, name), texts[index::3])
        run_case("changes", "save_states", scratch)
        cases = {
            (share, kind): ("changes", "resume", scratch, share, kind) for share in SHARES for kind in (False, True)
        }
        found = {case: result["seconds"] for case, result in medians(cases, options.runs).items()}
        rows = [
            [
                f"{share:.1%}",
                f"{found[share, False]:.2f}",
                f"{found[share, True]:.2f}",
                f"{found[share, True] / found[share, False]:.2f}",
            ]
            for share in SHARES
        ]
        print_table(["Stopped at", "Plain resume, s", "Changed resume, s", "Ratio"], rows)
        result = run_case(
            "changes", "saving", link_files(Path(scratch, "many"), Path(scratch, "a", "1.jsonl"), 100_000)
        )
        rows = [
            [
                name,
                f"{result[f'{name} first'] * 1e3:.0f}",
                f"{result[f'{name} later'] * 1e3:.2f}",
                f"{result[f'{name} size'] / 1e3:.0f}",
            ]
            for name in ("plain", "changed")
        ]
        print_table(["100,000 files", "First state_dict(), ms", "Later ones, ms", "State, kB"], rows)


if __name__ == "__main__":
    main()
