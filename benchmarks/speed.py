"""streampack beside its peers: speed, start-up, resume, memory, disk and lost tokens."""

import json
import tempfile
from pathlib import Path

import harness
from harness import BATCH, BERT, BLOCK, GPT2, medians, print_table, run_case

PEERS = ["datasets streaming", "datasets.map", "zephon", "Grain"]
READY, RECIPE = "ready tokens in a datasets table", "run_clm.py recipe"
FALLBACKS = {"gpt2": GPT2, "T5": "google-t5/t5-small", "XLM-R": "FacebookAI/xlm-roberta-base"}
PART_MEGABYTES = 30  # for the fallback engine and the resumes, where the whole would only take longer
COLUMNS = {
    "M tokens a CPU second": lambda result: f"{result['per_cpu'] / 1e6:.2f}",
    "M tokens a second": lambda result: f"{result['per_second'] / 1e6:.2f}",
    "First batch, s": lambda result: f"{result['first']:.2f}",
    "Memory, MB": lambda result: f"{result['memory']:.0f}",
    "Written, MB": lambda result: f"{result['written']:.0f}",
    "Tokens lost": lambda result: f"{result['lost']:.2%}",
}


def first(texts, megabytes):
    return texts[: round(len(texts) * megabytes * 1e6 / sum(map(len, texts)))]


def epoch(name, folder, tokenizer=GPT2, engine="tokenizers", options=None):
    return "loaders", "one_epoch", name, folder, tokenizer, engine, options


def main_table(folder, ready, runs):
    total = run_case("loaders", "save_ready_tokens", folder, GPT2, ready)["tokens"]
    cases = {name: epoch(name, folder) for name in ["streampack", *PEERS]}
    cases |= {f"{name} + fastokens by hand": epoch(name, folder, engine="fastokens") for name in PEERS}
    results = medians(cases | {READY: ("loaders", "ready_tokens", ready)}, runs)
    results |= medians({RECIPE: epoch(RECIPE, folder)}, 1)  # the slowest by far, and no ratio rests on it
    for result in results.values():
        result["lost"] = max(0, 1 - result["tokens"] / total)  # a peer's padding passes for tokens
    rows = [[name, *(show(result) for show in COLUMNS.values())] for name, result in results.items()]
    print_table(["gpt2", *COLUMNS], rows)
    return results


def other_tokenizers(whole, part, peer, runs):
    """For each: streampack's tokens a CPU second, the peer's, and the target for their ratio."""
    pairs = {"bert-base-uncased, with masks": (whole, BERT, {"objective": "mlm"}, 10)}
    pairs |= {
        f"{label}, fallback engine": (part, name, {"engine": "tokenizers"}, 1) for label, name in FALLBACKS.items()
    }
    cases = {}
    for label, (folder, name, options, _) in pairs.items():
        cases[label] = epoch("streampack", folder, name, options=options)
        cases[f"{label}: {peer}"] = epoch(peer, folder, name)
    results = medians(cases, runs)
    return {
        label: (results[label]["per_cpu"], results[f"{label}: {peer}"]["per_cpu"], target)
        for label, (*_, target) in pairs.items()
    }


def ratio_table(results, others, peer):
    ours = results["streampack"]
    ratios = {
        f"gpt2, a CPU second, to the best peer ({peer})": (ours["per_cpu"], results[peer]["per_cpu"], 25),
        f"gpt2, a CPU second, to {PEERS[0]}": (ours["per_cpu"], results[PEERS[0]]["per_cpu"], 20),
        "gpt2, a second, to ready tokens": (ours["per_second"], results[READY]["per_second"], 0.6),
        **{f"{label}, a CPU second, to {peer}": speeds for label, speeds in others.items()},
    }
    rows = [
        [name, f"{a / 1e6:.2f}", f"{b / 1e6:.2f}", f"{a / b:.2f}", target] for name, (a, b, target) in ratios.items()
    ]
    print_table(["M tokens", "streampack", "The other", "Ratio", "Target"], rows)


def resume_table(whole, part, tokens):
    share = sum(path.stat().st_size for path in part.iterdir()) / sum(path.stat().st_size for path in whole.iterdir())
    cases = {name: (name, part, share) for name in ("streampack", *PEERS)}
    rows = []
    for label, (name, folder, size) in (cases | {"streampack, whole corpus": ("streampack", whole, 1)}).items():
        found = run_case("loaders", "resume", name, folder, GPT2, round(tokens * size / (BLOCK * BATCH)))
        rows.append([label, found["early"], found["late"]])
    print_table(["Seconds to resume", "at 10%", "at 90%"], rows)


def draw(results, path):
    from matplotlib.figure import Figure

    names = sorted(results.keys() - {READY}, key=lambda name: results[name]["per_cpu"])
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if name == "streampack" else "#9aa4b0" for name in names]
    axes.bar_label(axes.barh(names, [results[name]["per_cpu"] / 1e6 for name in names], color=colours), fmt=" %.2f")
    axes.set_xlabel("Million gpt2 tokens a CPU second, start-up included")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.savefig(path, dpi=130)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--megabytes", type=float, help="use only so much of the corpus; start-up then weighs more")
    parser.add_argument("--chart", type=Path, help="draw the first table into this file")
    options = parser.parse_args()
    # `datasets` cannot parse a row of 1 MB, so nobody gets one.
    texts = [text for text in harness.read_texts(options.corpus) if len(json.dumps(text)) < 900_000]
    texts = first(texts, options.megabytes) if options.megabytes else texts
    with tempfile.TemporaryDirectory() as scratch:
        whole = harness.write_jsonl(Path(scratch, "whole"), texts)
        part = harness.write_jsonl(Path(scratch, "part"), first(texts, PART_MEGABYTES))
        results = main_table(whole, Path(scratch, "ready"), options.runs)
        if options.chart:
            draw(results, options.chart)
        peer = max(PEERS, key=lambda name: results[name]["per_cpu"])
        ratio_table(results, other_tokenizers(whole, part, peer, options.runs), peer)
        resume_table(whole, part, results["streampack"]["tokens"])


if __name__ == "__main__":
    main()
