"""streampack beside its peers: speed, start-up, resume, memory, disk and lost tokens."""

import json
import random
import tempfile
from pathlib import Path

import harness
from harness import BATCH, BERT, BLOCK, GPT2, medians, print_table, run_case

PEERS = ["datasets streaming", "datasets.map", "zephon", "Grain"]
FALLBACKS = {"gpt2": GPT2, "T5": "google-t5/t5-small", "XLM-R": "FacebookAI/xlm-roberta-base"}


def sample(texts, megabytes):
    """The peers are slow enough for their start-up to vanish in far less text than streampack needs."""
    return random.Random(0).sample(texts, min(len(texts), round(len(texts) * megabytes * 1e6 / sum(map(len, texts)))))


def epoch(name, folder, tokenizer=GPT2, engine="tokenizers", **options):
    return "loaders", "one_epoch", name, folder, tokenizer, engine, options


def main_table(whole, part, ready, options):
    cases = {"streampack": epoch("streampack", whole), "streampack, on the peers' text": epoch("streampack", part)}
    cases |= {name: epoch(name, part) for name in [*PEERS, "run_clm.py recipe"]}
    cases |= {f"{name} + fastokens by hand": epoch(name, whole, engine="fastokens") for name in options.by_hand}
    cases["ready tokens in a datasets table"] = ("loaders", "ready_tokens", ready)
    results = medians(cases, options.runs)
    rows = []
    for name, result in results.items():
        on_part = cases[name][3:4] == (part,)
        lost = 1 - result["tokens"] / results["streampack, on the peers' text" if on_part else "streampack"]["tokens"]
        speeds = [f"{result[key] / 1e6:.2f}" for key in ("per_cpu", "per_second")]
        rows.append(
            [
                name,
                *speeds,
                f"{result['first']:.2f}",
                f"{result['memory']:.0f}",
                f"{result['written']:.0f}",
                f"{lost:.2%}",
            ]
        )
    print_table(
        [
            "gpt2",
            "M tokens a CPU second",
            "M tokens a second",
            "First batch, s",
            "Memory, MB",
            "Written, MB",
            "Tokens lost",
        ],
        rows,
    )
    return results


def resume_table(whole, part, results):
    rows = []
    for name in ("streampack", *PEERS):
        found = run_case(
            "loaders",
            "resume",
            name,
            whole if name == "streampack" else part,
            GPT2,
            results[name]["tokens"] // (BLOCK * BATCH),
        )
        rows.append([name, f"{found['early']:.2f}", f"{found['late']:.2f}"])
    print_table(["Seconds to resume", "at 10%", "at 90%"], rows)


def draw(results, path):
    from matplotlib.figure import Figure

    names = [name for name in results if "ready" not in name and "peers'" not in name]
    names.sort(key=lambda name: results[name]["per_cpu"])
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if name == "streampack" else "#9aa4b0" for name in names]
    axes.bar_label(axes.barh(names, [results[name]["per_cpu"] / 1e6 for name in names], color=colours), fmt=" %.2f")
    axes.set_xlabel("Million gpt2 tokens a CPU second, start-up included")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.savefig(path, dpi=130)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--peer-megabytes", type=float, default=8, help="the text that the slow rows get")
    parser.add_argument(
        "--by-hand",
        nargs="*",
        default=["datasets.map", "zephon", "Grain"],
        choices=PEERS,
        help="peers to give fastokens",
    )
    parser.add_argument("--chart", type=Path, help="draw the first table into this file")
    options = parser.parse_args()
    # `datasets` cannot parse a row of 1 MB, so nobody gets one.
    texts = [text for text in harness.read_texts(options.corpus) if len(json.dumps(text)) < 900_000]
    with tempfile.TemporaryDirectory() as scratch:
        whole, ready = harness.write_jsonl(Path(scratch, "whole"), texts), Path(scratch, "ready")
        part = harness.write_jsonl(Path(scratch, "part"), sample(texts, options.peer_megabytes))
        run_case("loaders", "save_ready_tokens", whole, GPT2, ready)
        results = main_table(whole, part, ready, options)
        if options.chart:
            draw(results, options.chart)
        best = max(PEERS, key=lambda name: results[name]["per_cpu"])
        cases = {"BERT": epoch("streampack", whole, BERT, objective="mlm"), "BERT peer": epoch(best, part, BERT)}
        for label, name in FALLBACKS.items():
            cases |= {label: epoch("streampack", part, name), f"{label} peer": epoch(best, part, name)}
            cases[label][-1]["engine"] = "tokenizers"
        others = medians(cases, options.runs)

        ours = results["streampack"]
        ratios = [
            (f"gpt2 per CPU second, to the best peer ({best})", ours["per_cpu"] / results[best]["per_cpu"], 25),
            ("gpt2 per CPU second, to datasets streaming", ours["per_cpu"] / results[PEERS[0]]["per_cpu"], 20),
            (
                "gpt2 per second, to ready tokens",
                ours["per_second"] / results["ready tokens in a datasets table"]["per_second"],
                0.6,
            ),
        ]
        for label in ("BERT", *FALLBACKS):
            how = "with masks" if label == "BERT" else "on the fallback engine"
            ratio = others[label]["per_cpu"] / others[f"{label} peer"]["per_cpu"]
            ratios.append((f"{label} {how} per CPU second, to {best}", ratio, 10 if label == "BERT" else 1))
        print_table(["Ratio", "Measured", "Target"], [[name, f"{ratio:.2f}", target] for name, ratio, target in ratios])
        resume_table(whole, part, results)


if __name__ == "__main__":
    main()
