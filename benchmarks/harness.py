"""Running each case in a fresh process, side by side, and measuring its whole process tree."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
BLOCK, BATCH = 1024, 8


def parser(description, runs="how many runs each median is of"):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="a folder of JSONL files with a `text` column; see make_corpus.py")
    parser.add_argument("--runs", type=int, default=3, help=runs)
    return parser


def read_texts(corpus):
    texts = [json.loads(line)["text"] for path in sorted(corpus.glob("*.jsonl")) for line in path.open("rb")]
    if not texts:
        raise SystemExit(f"{corpus} holds no JSONL rows")
    random.Random(0).shuffle(texts)  # text that comes sorted by kind would flatter the engine's word cache
    return texts


def write_jsonl(folder, texts, files=8):
    folder.mkdir(parents=True)
    for index in range(files):
        rows = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[index::files])
        (folder / f"{index}.jsonl").write_bytes("".join(rows).encode())
    return folder


class Meter:
    """Time, CPU time and added memory of this process and its children, from now on."""

    def __init__(self):
        self._process, self._children, self._is_running = psutil.Process(), {}, True
        self._base = self._peak = self._process.memory_info().rss
        self._began, self._cpu = time.perf_counter(), time.process_time()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self):
        began = time.thread_time()
        while self._is_running:
            self._sample()
            time.sleep(0.05)
        self._cpu += time.thread_time() - began

    def _sample(self):
        memory = self._process.memory_info().rss
        for child in self._process.children(recursive=True):
            with suppress(psutil.Error):
                self._children[child.pid] = sum(child.cpu_times()[:2])
                memory += child.memory_full_info().uss  # what a fork shares with its parent counts once
        self._peak = max(self._peak, memory)

    def seconds(self):
        return time.perf_counter() - self._began

    def finish(self):
        seconds, self._is_running = self.seconds(), False
        self._thread.join()
        cpu = time.process_time() - self._cpu + sum(self._children.values())
        self._sample()
        return {"seconds": seconds, "cpu": cpu, "memory": (self._peak - self._base) / 1e6}


def run_case(module, function, *arguments):
    """Call `module.function(*arguments)` in a new process. Adds the bytes that it left in its scratch folder."""
    program = f"import json, sys, {module}; print(json.dumps({module}.{function}(*json.loads(sys.argv[1]))))"
    # The caller's path may choose the streampack to measure. The case runs in another folder, so it is made absolute.
    paths = [Path(__file__).parent, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    with tempfile.TemporaryDirectory() as scratch:
        variables = {
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "TMPDIR": scratch,
            "HF_DATASETS_CACHE": scratch,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        }
        command = [sys.executable, "-c", program, json.dumps(arguments, default=str)]
        done = subprocess.run(command, env=os.environ | variables, cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{function}{arguments} failed:\n{done.stderr[-3000:]}")
        written = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
    return json.loads(done.stdout.splitlines()[-1]) | {"written": written / 1e6}


def medians(cases, runs):
    """Each round runs every case once, so that a slow spell of the machine hits them all."""
    results = {name: [] for name in cases}
    for round in range(runs):
        for name, case in cases.items():
            print(f"run {round + 1} of {runs}: {name}", file=sys.stderr, flush=True)
            results[name].append(run_case(*case))
    return {name: {key: median(run[key] for run in found) for key in found[0]} for name, found in results.items()}


def print_table(header, rows):
    print(
        "",
        *("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]),
        sep="\n",
        flush=True,
    )
