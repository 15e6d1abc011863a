"""streampack beside its peers: speed, start-up, resume, memory, disk and lost tokens."""

import json
import tempfile
from pathlib import Path

import harness
from families import T5, XLMR, save_sentencepiece
from harness import BATCH, BERT, BLOCK, GPT2, SMOL3, medians, print_table, run_case

PEERS = ["datasets streaming", "datasets.map", "zephon", "Grain"]
READY, RECIPE = "ready tokens in a datasets table", "run_clm.py recipe"
BEST_PEER = PEERS[0]  # for each CPU second, in the table of all the peers
FAMILIES = {  # the tokenizer, our options, whether it reads the whole corpus, and the target
    "Byte-level BPE: gpt2": (GPT2, {}, True, 35),
    "Byte-level BPE: SmolLM3": (SMOL3, {}, True, ""),
    "WordPiece: BERT, with masks": (BERT, {"objective": "mlm"}, False, 20),
    "SentencePiece BPE: Mistral": ("Mistral", {}, False, 7),
    "Unigram: T5": (T5, {}, False, 12),
    "Unigram: XLM-R": (XLMR, {}, False, 7),
    "gpt2 on the fallback engine": (GPT2, {"engine": "tokenizers"}, False, 1),
}
PART_MEGABYTES = 30  # for the other tokenizers and the resumes, where the whole would only take longer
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


def family_table(whole, part, saved, runs):
    """Each tokenizer in streampack and in the best peer, on the same text."""
    cases = {}
    for label, (name, options, is_whole, _) in FAMILIES.items():
        folder, name = whole if is_whole else part, saved.get(name, name)
        cases[label, "ours"] = epoch("streampack", folder, name, options=options)
        cases[label, "peer"] = epoch(BEST_PEER, folder, name)
    results = medians(cases, runs)
    speeds = {label: [results[label, side]["per_cpu"] / 1e6 for side in ("ours", "peer")] for label in FAMILIES}
    rows = [
        [
            label,
            f"{ours:.2f}",
            f"{peer:.2f}",
            f"{ours / peer:.2f}",
            FAMILIES[label][3],
            f"{results[label, 'ours']['first']:.1f}",
        ]
        for label, (ours, peer) in speeds.items()
    ]
    print_table(["M tokens a CPU second", "streampack", BEST_PEER, "Ratio", "Target", "Our first batch, s"], rows)
    return speeds


def resume_table(whole, part, tokens):
    share = sum(path.stat().st_size for path in part.iterdir()) / sum(path.stat().st_size for path in whole.iterdir())
    cases = {name: (name, part, share) for name in ("streampack", *PEERS)}
    rows = []
    for label, (name, folder, size) in (cases | {"streampack, whole corpus": ("streampack", whole, 1)}).items():
        found = run_case("loaders", "resume", name, folder, GPT2, round(tokens * size / (BLOCK * BATCH)))
        rows.append([label, found["early"], found["late"]])
    print_table(["Seconds to resume", "at 10%", "at 90%"], rows)


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for side, (name, colour) in enumerate([("streampack", "#1f6feb"), (f"{BEST_PEER}, the best peer", "#9aa4b0")]):
        places, values = [at + 0.4 * side - 0.2 for at in range(len(speeds))], [pair[side] for pair in speeds.values()]
        axes.bar_label(axes.barh(places, values, 0.4, color=colour, label=name), fmt=" %.2f", fontsize=8)
    axes.set_yticks(range(len(speeds)), speeds)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    axes.set_xlabel("Million tokens a CPU second, start-up included")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.savefig(path, dpi=130)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--megabytes", type=float, help="use only so much of the corpus; start-up then weighs more")
    parser.add_argument("--chart", type=Path, help="draw the first table into this file")
    parser.add_argument("--only", choices=["families", "peers"], help="one of the two parts")
    options = parser.parse_args()
    # `datasets` cannot parse a row of 1 MB, so nobody gets one.
    texts = [text for text in harness.read_texts(options.corpus) if len(json.dumps(text)) < 900_000]
    texts = first(texts, options.megabytes) if options.megabytes else texts
    with tempfile.TemporaryDirectory() as scratch:
        whole = harness.write_jsonl(Path(scratch, "whole"), texts)
        part = harness.write_jsonl(Path(scratch, "part"), first(texts, PART_MEGABYTES))
        if options.only in (None, "families"):
            speeds = family_table(whole, part, save_sentencepiece(Path(scratch)), options.runs)
            if options.chart:
                draw(speeds, options.chart)
        if options.only in (None, "peers"):
            results = main_table(whole, Path(scratch, "ready"), options.runs)
            resume_table(whole, part, results["streampack"]["tokens"])


if __name__ == "__main__":
    main()
