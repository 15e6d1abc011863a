"""Runs torchtitan's own training script on the example's recipe: `program corpus tokenizer folder jobs`.

The jobs run one after another. Their ranks are forked from this process, so that torchtitan is imported only once.
"""

import gc
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchtitan_shims
from support import ROOT, free_port

torchtitan_shims.allow_training()
sys.path.insert(0, str(ROOT))

from torchtitan import train, trainer  # noqa: E402
from torchtitan.components.tokenizer import HuggingFaceTokenizer  # noqa: E402
from torchtitan.observability.metrics import MetricsProcessor  # noqa: E402

from examples.train_with_torchtitan import debug_model  # noqa: E402
from streampack.integrations.torchtitan import TitanLoader  # noqa: E402

corpus, tokenizer, folder = sys.argv[1:4]


def recipe(job):
    config = debug_model(corpus, tokenizer, block_size=32, held_out=300)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.activation_remat = None  # it needs torch 2.15
    config.training.steps, config.checkpointer.interval, config.validator.freq = 4, 2, 3
    config.training.mixed_precision_param, config.debug.seed = "float32", 0
    config.checkpointer.async_mode = job.get("async_mode", "disabled")
    config.checkpointer = None if "pretends" in job else config.checkpointer
    return config


def read_in_pairs(job, rank, note):
    """One pass with no model, as under tensor parallelism, which torchtitan cannot run with an older torch."""
    dist.init_process_group("gloo")
    sizes = {"dp_world_size": job["ranks"] // 2, "max_context_length": 32, "num_tokens_per_microbatch": 256}
    config = TitanLoader.Config(source=corpus, repeat=False, options={"buffer_bytes": 2000})
    loader = config.build(dp_rank=rank // 2, tokenizer=HuggingFaceTokenizer(tokenizer_path=tokenizer), **sizes)
    for step, batch in enumerate(loader, 1):
        note(targets=batch.labels[batch.labels >= 0].tolist())
        dist.barrier()
        if step == 3:
            dcp.save({"dataloader": loader}, checkpoint_id=f"{folder}/{job['output']}")
    dist.barrier()  # rank 0 hosts the store


def run_rank(job, rank, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job["ranks"], "MASTER_PORT": port}
    os.environ.update({name: str(own) for name, own in variables.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def note(**facts):
        with Path(folder, f"{job['name']}-{rank}.jsonl").open("a") as file:
            print(json.dumps(facts), file=file)

    if job.get("in_pairs"):
        return read_in_pairs(job, rank, note)

    def noting_blocks(self, batch):
        made = microbatch(self, batch)
        if not self.loader.is_evaluation:
            note(blocks=made.input.view(-1, 32).tolist())
        return made

    def noting_loss(self, step, loss, *_, **__):
        note(step=step, loss=loss)
        if step == job.get("killed_at"):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    microbatch, TitanLoader._microbatch, MetricsProcessor.log = TitanLoader._microbatch, noting_blocks, noting_loss
    MetricsProcessor.log_validation = lambda self, loss, step: note(validation=loss)
    trainer.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)  # it would rest at its end
    sys.modules["recipes"] = SimpleNamespace(small=lambda: recipe(job))
    sys.argv[1:] = ["--module", "recipes", "--config", "small", "--output-dir", f"{folder}/{job['output']}"]
    sys.argv += ["--resume-step", str(job["from"])] if "from" in job else []
    if "pretends" in job:
        os.environ["NGPU"] = str(job["pretends"])
        sys.argv += ["--comm-backend", "fake"]
    train.main()


gc.freeze()  # torchtitan collects garbage at each save, and would go through all that has been imported
for job in json.loads(sys.argv[4]):
    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(job, rank, port)) for rank in range(job["ranks"])]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
        process.kill()
    assert [one.exitcode for one in ranks] == [-signal.SIGKILL if "killed_at" in job else 0] * len(ranks), job
