"""Whether the order is fair and memory bounded on corpora of real shapes. Each row is printed beside its target."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median, stdev

import harness
import order_fairness as fairness
from harness import print_table, run_case
from order_corpora import FRAMES, Corpora, sorted_rows, topic_edges

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from servers import Server


def worst_tenth(label, source, is_code, lanes, seeds):
    """The furthest that any seed's tenth is from the true share. That seed's tenths go to the log."""
    runs = [fairness.tenths(source, is_code, lanes, seed) for seed in seeds]
    shares, truth = max(runs, key=lambda run: abs(run[0] - run[1]).max())
    print(f"{label}: code is {truth:.2f}, by tenth", *(f"{share:.2f}" for share in shares), file=sys.stderr)
    return abs(shares - truth).max()


def uneven(corpora, options):
    worst = {
        lanes: worst_tenth(f"lanes={lanes}", corpora.uneven(), fairness.is_in_code_shard, lanes, options.seeds)
        for lanes in (1, 8, 64)
    }
    return (
        "200 small prose shards and 4 code shards ten times larger, zstd",
        "the worst tenth is off by " + ", ".join(f"{off:.3f} with lanes={lanes}" for lanes, off in worst.items()),
        "within 0.08",
        max(worst.values()) <= 0.08,
    )


def sorted_parquet(corpora, options):
    def worst_of(files, lanes):
        label, source, top = f"{files} files, lanes={lanes}", corpora.sorted_parquet(files), sorted_rows(files)[0]
        return worst_tenth(label, source, lambda location: location.row >= top, lanes, options.seeds)

    worst = {files: max(worst_of(files, lanes) for lanes in (1, 8)) for files in (64, 65, 256)}
    return (
        "Parquet, sorted inside each file, on 1 and 8 lanes",
        "the worst tenth is off by " + ", ".join(f"{off:.3f} with {files} files" for files, off in worst.items()),
        "within 0.08",
        max(worst.values()) <= 0.08,
    )


def training(corpora, options):
    import order_training as runs  # transformers' models are slow to import

    folder, size = corpora.topics(), options.buffer_bytes
    cases = {
        "plain files": (corpora.topics_as("plain"), size),
        "uneven zstd shards": (folder / "train", size),
        "gzip shards sorted inside": (corpora.topics_as("sorted"), size),
        "windows an eighth as long": (folder / "train", size // 8),
    }
    losses, control = runs.compare(folder, cases, options.seeds)
    costs = {name: mean(ours - perfect) for name, (ours, perfect) in losses.items()}
    perfect = [loss for _, of_case in losses.values() for loss in of_case]
    return (
        "A small model's loss above a perfect shuffle's",
        ", ".join(f"{cost:.3f} with {name}" for name, cost in costs.items())
        + f"; no shuffle costs {control - mean(perfect):.3f}, and seed noise is {stdev(perfect):.3f}",
        "under 0.01",
        max(costs.values()) < 0.01,
    )


def shortfall(label, source, tokenizer, limits, seeds):
    shares = {ranks: mean(fairness.shortfall(source, tokenizer, ranks, seed) for seed in seeds) for ranks in limits}
    return (
        f"How much shorter the mean lane is than the longest: {label}",
        ", ".join(f"{share:.1%} on {ranks} ranks" for ranks, share in shares.items()),
        "under " + " and ".join(f"{limit:.0%}" for limit in limits.values()),
        all(shares[ranks] < limit for ranks, limit in limits.items()),
    )


def shortfall_zstd(corpora, options):
    label = "1,100 zstd shards sorted by topic"
    return shortfall(label, corpora.by_topic(), corpora.small_tokenizer(), {8: 0.02, 64: 0.08}, options.seeds)


def shortfall_parquet(corpora, options):
    label = "100 Parquet files, half with an embedding column"
    return shortfall(label, corpora.embeddings(), corpora.small_tokenizer(), {8: 0.04}, options.seeds)


def rare_source(corpora, options):
    present = fairness.arrivals(corpora.plain("prose") / "files", corpora.plain("code") / "files", 16, 1000)
    # Lanes that take it together all lack it together, for about as long as each does.
    from_all, from_one = fairness.longest_absence(present.any(1)), median(map(fairness.longest_absence, present.T))
    return (
        "A source with weight 0.001, on 16 lanes",
        f"{present[:50].any(0).sum()} lanes take it in the first 50 steps; it is absent from all for up to {from_all} "
        f"steps, and from the median lane for {from_one:.0f}",
        "at different times: absent from all for under half as long as from one",
        from_all < from_one / 2,
    )


def stretches(corpora, options):
    shapes = {
        "32 plain files": (32, "jsonl", 1),
        "8 plain files": (8, "jsonl", 1),
        "64 plain files": (64, "jsonl", 1),
        "32 gzip shards": (32, "jsonl.gz", 1),
        "32 gzip shards on 8 lanes": (32, "jsonl.gz", 8),
        "one gzip file": (1, "jsonl.gz", 1),
        "one zstd file of many frames": (1, "jsonl.zst", 1),
    }
    ratios = {
        label: mean(
            fairness.stretch_distance(corpora.sorted_inside(files, suffix), topic_edges(files), lanes, seed)
            for seed in options.seeds
        )
        for label, (files, suffix, lanes) in shapes.items()
    }
    return (
        "Files sorted by topic inside: how far 64 blocks in a row are from the mixture, where a full shuffle is 1",
        ", ".join(f"{ratio:.2f} with {label}" for label, ratio in ratios.items()),
        "under 1.2",
        max(ratios.values()) < 1.2,
    )


def unpacking(corpora, options):
    found = {
        label: fairness.unpacked_for_each_used(corpora.linked(name, 30)[0], corpora.small_tokenizer(), 256, files=4)
        for label, name in (("one frame", "shard.jsonl.zst"), (f"{FRAMES} frames", "frames.jsonl.zst"))
    }
    return (
        "30 zstd files on 256 ranks, in a whole epoch; 8.5 ranks share each file",
        "; ".join(
            f"with {label} a file, text is unpacked {measured:.1f} times, and `inspect` predicts {predicted:.1f}"
            for label, (measured, predicted) in found.items()
        ),
        "under 8.5, and predicted within 20%",
        all(measured < 8.5 and abs(predicted / measured - 1) < 0.2 for measured, predicted in found.values()),
    )


def entering(corpora, options):
    waits = {
        label: max(fairness.first_batch_seconds(source, corpora.small_tokenizer(), rank, 256) for rank in (7, 8))
        for label, frames in (("one frame", 1), ("many frames", FRAMES))
        for source in [corpora.gigabytes(frames) / "links"]
    }
    return (
        "30 zstd files of 1 GB on 256 ranks: the first batch of a rank whose share ends a file",
        ", ".join(f"{seconds:.1f} s with {label}" for label, seconds in waits.items()),
        "under 20 s",
        max(waits.values()) < 20,
    )


def memory(sources, text_bytes, **options):
    return run_case("order_memory", "read", sources, text_bytes, options)


def many_sources(corpora, options):
    # Every lane has more files of each source than it would open at once.
    parquet, zstd = (
        memory(corpora.linked(name, 200, sources), 300e6, rank=3, world_size=8)["peak"]
        for name, sources in (("shard.parquet", 30), ("shard.jsonl.zst", 100))
    )
    return (
        "30 Parquet sources, and 100 zstd sources, on one rank of 8",
        f"{parquet:.2f} GB and {zstd:.2f} GB",
        "under 1 GB",
        max(parquet, zstd) < 1,
    )


def many_lanes(corpora, options):
    peak = memory(corpora.linked("shard.parquet", 1000), 1e9, lanes=48)["peak"]
    return "Parquet, `lanes=48` on one rank", f"{peak:.2f} GB", "under 2 GB", peak < 2


def http(corpora, options):
    [folder] = corpora.linked("short.parquet", 500)
    with Server(folder) as server:
        remote = memory([[f"{server.url}/{path.name}" for path in sorted(folder.iterdir())]], 1.5e9)
    local = memory([folder], 1.5e9)
    return (
        "500 Parquet files over HTTP",
        f"{remote['early']:.2f} GB after 50 MB of text, {remote['peak']:.2f} GB after 1.5 GB; "
        f"locally {local['early']:.2f} GB and {local['peak']:.2f} GB",
        "flat (within 15%), and under 0.8 GB",
        remote["peak"] < min(1.15 * remote["early"], 0.8),
    )


ROWS = {
    "uneven": uneven,
    "sorted-parquet": sorted_parquet,
    "training": training,
    "shortfall-zstd": shortfall_zstd,
    "shortfall-parquet": shortfall_parquet,
    "rare-source": rare_source,
    "stretches": stretches,
    "unpacking": unpacking,
    "entering": entering,
    "many-sources": many_sources,
    "many-lanes": many_lanes,
    "http": http,
}


def main():
    parser = harness.parser(__doc__, runs="how many seeds the tenths, the shortfall and the training are of")
    parser.add_argument("--only", choices=ROWS, action="append", help="one row; may be repeated")
    parser.add_argument("--scratch", type=Path, help="keep the corpora in this folder, and reuse those that are there")
    # This lasts the model about 80 steps. The default of 8 MB lasts a batch of 8 blocks of 1,024 tokens about 390.
    parser.add_argument("--buffer-bytes", type=int, default=256 << 10, help="the window in the training row")
    options = parser.parse_args()
    options.seeds, rows = range(options.runs), []
    with tempfile.TemporaryDirectory() as scratch:
        corpora = Corpora(options.corpus, options.scratch or Path(scratch))
        for name in options.only or ROWS:
            began = time.perf_counter()
            label, found, target, is_met = ROWS[name](corpora, options)
            print(f"{name}, in {time.perf_counter() - began:.0f} s: {found}", file=sys.stderr, flush=True)
            rows.append([label, found, target, "yes" if is_met else "no"])
    print_table(["Corpus", "Measured", "Target", "Met"], rows)


if __name__ == "__main__":
    main()
