"""What the loader costs a loop that holds the GIL, and what helper processes gain for a slow `text=` function."""

import logging
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median

from harness import BATCH, BLOCK, GPT2, medians, parser, print_table, read_texts, run_case, write_jsonl
from processors import SMOL2, write_chats

TOKENS_A_SECOND = 500_000
LOOPS = [("text", "default"), ("Chat", "default"), ("text", 0), ("text", 1), ("Chat", 1), ("function", 1)]


def cleaned(row):
    """Cleaning as it is often written: word by word, in Python."""
    lines = ([word for word in line.split(" ") if not re.match(r"https?://", word)] for line in row["text"].split("\n"))
    return "\n".join(map(" ".join, lines))


def clean_all(rows):
    return sum(len(cleaned(row)) for row in rows)


def make_loader(source, kind, processes):
    from streampack import Chat, PackedDataset, PackedLoader

    options = {"text": {}, "Chat": {"processor": Chat()}, "function": {"text": cleaned}}[kind]
    dataset = PackedDataset(source, SMOL2 if kind == "Chat" else GPT2, BLOCK, epochs=None, **options)
    return PackedLoader(dataset, BATCH, **({} if processes == "default" else {"processes": processes}))


def slowdown(source, kind, processes, methods, windows):
    """A loop of small torch calls: on the loader, and on batches held in memory. It is the median over windows.

    With the default settings it first trains until the loader has moved to a helper process.
    """
    import torch

    torch.set_num_threads(1)
    loader = make_loader(source, kind, processes)
    held, weight = cycle(list(islice(loader, 500))), torch.ones(8)

    def train(batches, calls):
        began = time.perf_counter()
        for batch in batches:
            # As a move to the GPU would. It also makes each loop pay for tidying the heap after its small calls,
            # which glibc leaves to the next large allocation.
            batch["input_ids"].clone()
            for _ in range(calls):
                weight.mul_(1.0)
        return time.perf_counter() - began

    lane = loader._position._consumer.lanes[0]
    lane.coming.result()  # a thread that is still building would slow this trial, and so make the steps too short
    calls = round(10_000 * BATCH * BLOCK / TOKENS_A_SECOND / (train(islice(held, 20), 10_000) / 20))
    batches, began = iter(loader), time.perf_counter()
    logging.getLogger("streampack").setLevel(logging.INFO)
    logging.getLogger("streampack").addHandler(log := BufferingHandler(10_000))
    while processes == "default" and not any("from here on" in record.getMessage() for record in log.buffer):
        if train(islice(batches, 1), calls) and time.perf_counter() - began > 300:
            raise SystemExit("The loader has not moved to a helper process. That needs Linux and two CPUs.")
    moved = time.perf_counter() - began
    lane.coming.result()

    def in_turns():
        """A turn on the loader lasts until the next window is there, so all the work on that falls into its time."""
        on_loader, in_memory, window = 0.0, 0.0, lane.known_blocks
        while lane.known_blocks == window:
            steps = 0
            while not steps or not lane.coming.done():
                on_loader, steps = on_loader + train(islice(batches, 1), calls), steps + 1
            in_memory += sum(train(islice(held, 1), calls) for _ in range(steps))
        return on_loader / in_memory

    def step_by_step():
        """A helper on a shared core then slows both sides alike. The loader pays for all of this process's threads."""
        extra, in_memory, window = time.thread_time() - time.process_time(), 0.0, lane.known_blocks
        while lane.known_blocks == window:
            extra += train(islice(batches, 1), calls) - (seconds := train(islice(held, 1), calls))
            in_memory += seconds
        return 1 + (extra + time.process_time() - time.thread_time()) / in_memory

    ways = {"in turns": in_turns, "step by step": step_by_step}
    pace = 50 * BATCH * BLOCK / train(islice(held, 50), calls)
    return {"moved": moved, "pace": pace} | {name: median(ways[name]() for _ in range(windows)) for name in methods}


def function_alone(source, processes):
    """What this machine gains from a second process, with no loader."""
    rows = [{"text": text} for text in read_texts(Path(source))[:3000]]
    with ProcessPoolExecutor(processes) as pool:
        list(pool.map(cleaned, rows[:99]))
        began = time.perf_counter()
        list(pool.map(clean_all, [rows] * processes))
        return {"speed": processes / (time.perf_counter() - began)}


def throughput(source, processes):
    """Tokens a second after the first batch, up to the first batch of the sixth window."""
    loader = make_loader(source, "function", processes)
    next(batches := iter(loader))
    began, lane = time.perf_counter(), loader._position._consumer.lanes[0]
    first, ends = lane.known_blocks, set()
    while len(ends) < 6:
        next(batches)
        ends.add(lane.known_blocks)
    return {"speed": (max(ends) - first) * BLOCK / (time.perf_counter() - began)}


def print_throughput(source, runs):
    cases = {("loader", n): ("training_loop", "throughput", source, n) for n in (0, 2)}
    cases |= {("alone", n): ("training_loop", "function_alone", source, n) for n in (1, 2)}
    speeds = {name: found["speed"] for name, found in medians(cases, runs).items()}
    rows = [
        ["`processes=2`, to threads", f"{speeds['loader', 2] / speeds['loader', 0]:.2f}"],
        ["The function alone in two processes, to one", f"{speeds['alone', 2] / speeds['alone', 1]:.2f}"],
    ]
    print_table([f"Tokens a second (threads give {speeds['loader', 0] / 1e6:.2f} million)", "Ratio"], rows)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--windows", type=int, default=3, help="how many each slowdown is the median of")
    arguments.add_argument("--only", default="", help="run the loops with this `processes`, such as default")
    options = arguments.parse_args()
    texts = read_texts(options.corpus)
    with tempfile.TemporaryDirectory() as scratch:
        sources = dict.fromkeys(["text", "function"], write_jsonl(Path(scratch, "text"), texts))
        sources["Chat"] = write_chats(Path(scratch, "chat.jsonl"), "\n".join(texts)[:90_000_000], 2, 300, 1200)
        if not options.only:
            print_throughput(sources["text"], options.runs)
        rows = []
        for kind, processes in (case for case in LOOPS if options.only in str(case[1])):
            methods = ["in turns", "step by step"] if processes else ["in turns"]
            found = run_case("training_loop", "slowdown", sources[kind], kind, processes, methods, options.windows)
            costs = [f"{found[name] - 1:.2%}" if name in found else "" for name in ("in turns", "step by step")]
            moved = f"{found['moved']:.0f}" * (processes == "default")
            rows.append([kind, processes, f"{found['pace']:,.0f}", *costs, moved])
        slower = "Slower by, in turns", "Slower by, step by step"
        print_table(["Source", "`processes`", "Tokens a second", *slower, "Moved after, s"], rows)


if __name__ == "__main__":
    main()
