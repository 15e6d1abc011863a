"""The examples, run as a user runs them."""

import json
import re
import shutil
import signal
import time

import pytest
import torch
from forked import run_ranks
from support import ROOT, digests, documents, finish, put, start_ranks, write

from streampack import PackedDataset, PackedLoader

pytestmark = pytest.mark.slow
REQUEUE = 75
AS_A_SCRIPT = """
import os, runpy, sys
_, folder, *sys.argv = sys.argv
os.chdir(folder)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
code = 0
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as stop:
    code = stop.code or 0
print("exit code", code)
"""
SIGNAL_AFTER_A_SAVE = """
import os, signal, sys, threading, time
def signal_later(path, before):
    while os.stat(path).st_mtime_ns == before:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGTERM)
if os.environ["RANK"] == "1":
    path = os.path.join(sys.argv[1], "checkpoint.pt")
    threading.Thread(target=signal_later, args=(path, os.stat(path).st_mtime_ns), daemon=True).start()
"""


@pytest.fixture
def usual(corpus, small_folder, tmp_path):
    return [corpus, "--tokenizer", small_folder, "--output", tmp_path, "--block-size", 32, "--steps", 12]


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Gives the first rank's output. The ranks are forked, which saves each the import of torch and transformers."""

    def run(example, *arguments, world_size=1, code=0, first=""):
        script = put(tmp_path_factory.mktemp("script") / "as_a_script.py", first + AS_A_SCRIPT)
        outputs = run_ranks(world_size, script, tmp_path, ROOT / "examples" / example, *arguments)
        assert all(f"exit code {code}\n" in output for output in outputs), outputs
        return outputs[0]

    return run


def test_plain_loop_survives_a_kill_while_saving_and_a_signal_and_fewer_ranks(usual, run, corpus, small, tmp_path):
    endless, path = [*usual, "--steps", 100_000, "--save-every", 1], tmp_path / "checkpoint.pt"
    processes = start_ranks(2, ROOT / "examples" / "train_clm.py", *endless, cwd=tmp_path)
    while not (path.exists() and path.with_suffix(".unfinished").exists()):  # in the middle of a later save
        assert all(process.poll() is None for process in processes), finish(processes, None)
        time.sleep(0.0005)
    for process in processes:
        process.kill()
    finish(processes, -signal.SIGKILL)
    killed = torch.load(path, weights_only=True)
    run("train_clm.py", *endless, world_size=2, code=REQUEUE, first=SIGNAL_AFTER_A_SAVE)
    stopped = torch.load(path, weights_only=True)
    steps = len(stopped["history"]) + 30
    run("train_clm.py", *usual, "--steps", steps)
    final = torch.load(path, weights_only=True)
    assert len(killed["history"]) < len(stopped["history"]) < len(final["history"]) == steps
    reference = PackedLoader(PackedDataset(corpus, small, 32, epochs=None, lanes=2), 8)
    digests(reference, steps)
    assert final["loader"] == reference.state_dict()
    assert final["history"][-1][0] < final["history"][0][0]


@pytest.mark.parametrize(
    ("example", "final"),
    [("trainer", "checkpoint-12/streampack_state.json"), ("accelerate", "step-12"), ("lightning", "checkpoint.ckpt")],
)
def test_framework_examples_stop_and_finish(usual, run, tmp_path, example, final):
    run(f"train_with_{example}.py", *usual, "--time-limit", 0, code=REQUEUE)
    assert list(tmp_path.iterdir())
    run(f"train_with_{example}.py", *usual)
    assert (tmp_path / final).exists()


def test_fsdp2_resumes_with_the_same_batches_and_losses(usual, run, tmp_path):
    def steps(*arguments):
        return re.findall(r"step \d+: .*", run("train_with_fsdp2.py", *usual, *arguments, world_size=2))

    whole = steps("--save-every", 5)
    for step in (10, 12):
        shutil.rmtree(tmp_path / f"step-{step}")
    assert len(whole) == 12 and steps() == whole[5:]


def test_bert_learns_through_a_stop_and_two_phases(run, tmp_path, small_folder):
    path = write(tmp_path / "a.jsonl", documents(400, lines=12))
    command = ["pretrain_bert.py", path, "--output", tmp_path, "--tokenizer", small_folder]
    run(*command, "--stop-at", 15, code=REQUEUE)
    output = run(*command)
    first, last = re.search(r"short, to step 36 of 36: loss (\S+) -> (\S+)", output).groups()
    assert float(last) < float(first) - 0.3
    assert "long, to step 4 of 4" in output and "after 288 blocks of pass 0: block_size (was 128, is 512)" in output
    assert json.loads((tmp_path / "checkpoint-40" / "streampack_state.json").read_text())["slot"] == 320


def test_the_mixture_anneals(usual, run):
    output = run("anneal_mixture.py", *usual, "--steps", 120, "--batch-size", 32)
    before, after = map(int, re.findall(r"step 90, the final source had (\d+)%", output))
    assert before == pytest.approx(10, abs=2) and after == pytest.approx(70, abs=6)


def test_weights_follow_the_loss_and_a_resume_keeps_them(run, tmp_path, small_folder, corpus):
    easy = write(tmp_path / "easy.jsonl", [f"{number} " + "the same words " * 20 for number in range(200)])
    command = ["weights_from_loss.py", corpus, easy, "--tokenizer", small_folder, "--output", tmp_path]
    command += ["--block-size", 32, "--batch-size", 16, "--buffer-bytes", 50_000]
    (weight,) = re.findall(r"step 20: .*easy.* gets (\d+)%", run(*command, "--steps", 20))
    (share,) = re.findall(r"easy.* share of (\d+)%", run(*command, "--steps", 30))
    assert int(weight) < 30 and int(share) == pytest.approx(int(weight), abs=7)


def test_the_loss_falls_on_a_mixture_of_prose_code_and_chat(usual, run):
    output = run("train_on_a_mixture.py", *usual, "--steps", 80, "--block-size", 64, "--buffer-bytes", 100_000)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+),", output).groups())
    assert last < first - 0.5
