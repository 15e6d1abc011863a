"""Ranks that are forked from one server, which imports the large libraries once for all of them."""

import atexit
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import torch
from support import free_port

# Not streampack's runtime: it has shared memory, which each rank must make for itself.
_PRELOADED = [
    "accelerate",
    "lightning",
    "pyarrow.parquet",
    "pytest",
    "streampack",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
]


def run_ranks(world_size, program, *arguments, env=None, timeout=240):
    """Run a program on each rank, with a launcher's variables and in a session of its own. Gives their outputs."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_PRELOADED)
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        logs, ranks = [Path(folder, str(rank)) for rank in range(world_size)], []
        try:
            for rank, log in enumerate(logs):
                variables = {"RANK": rank, "LOCAL_RANK": rank, **shared} if world_size > 1 else {}
                log.touch()
                process = server.Process(target=_run, args=([program, *arguments], variables | (env or {}), log))
                process.start()
                ranks.append(process)
            deadline = time.monotonic() + timeout
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        outputs = [log.read_text() for log in logs]
    assert [process.exitcode for process in ranks] == [0] * world_size, "\n".join(outputs)
    return outputs


def _run(command, variables, log):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update({name: str(value) for name, value in variables.items()}, OMP_NUM_THREADS="1")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.argv = list(map(str, command))
    runpy.run_path(sys.argv[0], run_name="__main__")
    atexit._run_exitfuncs()  # a child of multiprocessing would leave them out
