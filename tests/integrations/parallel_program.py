"""What each process does in test_parallelism.py: `parallel_program.py SCENARIOS FOLDER TOKENIZER`."""

import gc
import os
import sys
import time
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from parallel_models import TRAINING, Attender, dataset, llama, outcome, use_ring_attention_on_cpus
from recorder import Recorder
from support import digests
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from streampack import PackedLoader, PackedTrainer, StreamPackError, evaluate


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def refusal(action):
    try:
        action()
    except (StreamPackError, ValueError) as error:
        return str(error)


def replicas():
    found = {"before any mesh": digests(PackedLoader(data(), 2), 1)}
    for sizes in ({"dp": 2, "tp": 2}, {"pp": 2, "ep": 1, "dp_shard": 2}):
        loader = PackedLoader(data(), 2, mesh=(mesh := mesh_of(**sizes)))
        found[" ".join(sizes)] = {"batches": digests(loader, 5), "state": loader.state_dict(), "rest": digests(loader)}
    found["evaluation"] = evaluate(llama(tokenizer), data(), mesh=mesh)
    found["by hand"] = digests(PackedLoader(data(rank=dist.get_rank() % 2, world_size=2), 2), 5)
    found["refusals"] = {
        "Pass that mesh as mesh=": refusal(lambda: next(PackedLoader(data(), 2))),
        "Pass that mesh": refusal(lambda: next(iter(DataLoader(data(epochs=None), 2, num_workers=1)))),
        "or to evaluate": refusal(lambda: evaluate(llama(tokenizer), data())),
        "the whole mesh": refusal(lambda: PackedLoader(data(), 2, mesh=mesh["dp_shard"])),
        "the name 'x'": refusal(lambda: PackedLoader(data(), 2, mesh=mesh_of(x=4))),
        "no name": refusal(lambda: PackedLoader(data(), 2, mesh=init_device_mesh("cpu", (4,)))),
        "has 2 replica": refusal(lambda: PackedLoader(data(rank=0, world_size=4), 2, mesh=mesh)),
    }
    return found


def other_seeds():
    """All the ranks are one replica, so no collective would ever show that they differ."""
    loader = PackedLoader(
        data(seed=dist.get_rank(), epochs=None), 2, mesh=mesh_of(tp=dist.get_world_size()), peer_timeout=1
    )
    found = refusal(lambda: [time.sleep(0.1) for _ in zip(range(200), loader, strict=False)])
    dist.barrier()
    return found


def context():
    mesh, found = mesh_of(dp=2, cp=2), {}
    for isolate in (None, "flex"):
        model = Attender(len(tokenizer), mesh["cp"].get_group()) if isolate else llama(tokenizer)
        averaged, steps = DistributedDataParallel(model), []
        options = {"isolate": isolate, "packing": "best-fit" if isolate else "none"}
        loader = PackedLoader(data(**options), 2, mesh=mesh)
        for batch in [next(loader) for _ in range(3)]:
            model.zero_grad()
            with loader.context_parallel():
                (loss := averaged(**batch).loss).backward()
            steps.append((loss.detach(), batch["target_count"], [own.grad.clone() for own in model.parameters()]))
        with loader.context_parallel():
            found[isolate] = steps, evaluate(model, data(is_mixture=True, **options), mesh=mesh)
    found["refusals"] = {
        "block_size=28": refusal(lambda: PackedLoader(data(block_size=30), 2, mesh=mesh)),
        "pass isolate='flex'": refusal(lambda: PackedLoader(data(isolate="positions"), 2, mesh=mesh)),
        "needs objective='clm'": refusal(lambda: PackedLoader(data(objective="tokens"), 2, mesh=mesh)),
        "loader.context_parallel()": refusal(lambda: list(PackedLoader(data(epochs=3), 2, mesh=mesh))),
    }
    (own := PackedLoader(data(epochs=3), 2, mesh=mesh)).context_parallel(own_attention=True)
    found["with its own attention"] = len(list(own))
    return found


def with_trainer(model, **options):
    trainer = PackedTrainer(model, TrainingArguments(folder, **TRAINING, **options), train_dataset=data(packing="none"))
    return outcome(trainer), trainer.evaluate(data(packing="none", is_mixture=True))


def trainer_with_tensor_parallelism():
    if dist.get_rank() == 0:
        llama(tokenizer).save_pretrained(folder / "model")
    dist.barrier()
    Accelerator.multi_device = True  # or it would wrap a model on CPUs in DDP
    config = transformers.distributed.DistributedConfig(tp_size=2)
    return with_trainer(transformers.LlamaForCausalLM.from_pretrained(folder / "model", distributed_config=config))


def trainer_with_context_parallelism():
    return with_trainer(llama(tokenizer), parallelism_config=ParallelismConfig(cp_size=2))


def trainer_with_ulysses():
    from accelerate.utils import DeepSpeedSequenceParallelConfig
    from deepspeed.comm import init_distributed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a quicker all-reduce, which is slow to compile
    init_distributed("gloo")
    config = ParallelismConfig(sp_size=2, sp_handler=DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa"))
    sizes = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size", "gradient_clipping"]
    settings = dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True}
    return with_trainer(llama(tokenizer), parallelism_config=config, deepspeed=settings)


def with_accelerate():
    found = {}
    for kind in ("tp_size", "cp_size"):
        AcceleratorState._reset_state()
        accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(**{kind: 2}))
        found[kind] = next(accelerator.prepare(PackedLoader(data(packing="none"), 2)))
    model, batch = accelerator.prepare(llama(tokenizer)), {name: own.clone() for name, own in found["cp_size"].items()}
    buffers = [own for own in batch.values() if own.ndim == 2]
    with accelerator.maybe_context_parallel(buffers, [1] * len(buffers), set(buffers)):
        accelerator.backward(model(**batch).loss)
    return found | {"gradients": [own.grad for own in model.parameters()]}


def with_lightning():
    class Module(Recorder):
        def configure_model(self):
            pass

    strategy = lightning.pytorch.strategies.ModelParallelStrategy(1, 2, process_group_backend="gloo")
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
    trainer.fit(module := Module(), PackedLoader(data(), 2), PackedLoader(data(), 3))
    return module.trained, module.validated[2:]


if __name__ == "__main__":
    folder, tokenizer = Path(sys.argv[2]), transformers.AutoTokenizer.from_pretrained(sys.argv[3])
    data, results = partial(dataset, tokenizer), {}
    dist.init_process_group("gloo")
    use_ring_attention_on_cpus()
    ParallelismConfig._validate_accelerator = lambda *_: None  # it allows only GPUs
    for scenario in sys.argv[1].split(","):
        results[scenario] = globals()[scenario]()
        gc.collect()
    torch.save(results, folder / f"{os.environ['RANK']}.pt")
    dist.barrier()
