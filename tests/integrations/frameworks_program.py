"""What each process does in test_frameworks.py: `frameworks_program.py PHASE FOLDER TOKENIZER`.

In the phase "start", every framework makes one whole run, and one that a signal to the last rank stops.
Any other phase resumes a copy of the stopped run.
"""

import os
import shutil
import signal
import sys
from itertools import chain, islice, repeat
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from streampack import PackedDataset, PackedLoader, Preemption, Source, StreamPackError, evaluate
from streampack.integrations.lightning import SaveOnPreemption
from streampack.integrations.trainer import PackedTrainer

STEPS, GLOBAL_BATCH = 16, 8


class Run:
    """A model that notes its inputs and losses, and raises the signal during its `stop`-th forward pass."""

    def __init__(self, output, epochs, stop=None, dropout=0.0):
        torch.manual_seed(0)
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        self.model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1, **drops))
        self.model.register_forward_pre_hook(self.note, with_kwargs=True)
        self.dataset = PackedDataset(folder / "corpus", tokenizer, 64, buffer_bytes=2000, epochs=epochs)
        self.output, self.stop, self.resumes = output, stop, output.exists()
        self.inputs, self.losses = [], []

    def note(self, module, arguments, options):
        self.inputs.append(options["input_ids"].tolist())
        if len(self.inputs) == self.stop and rank == world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def loop(self, model, optimizer, loader, step, backward):
        with Preemption() as preemption:
            for batch in islice(chain.from_iterable(repeat(loader)), STEPS - step):
                loss = model(**batch).loss
                backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                self.losses.append(loss.item())
                if preemption.should_stop():
                    break
        return step + len(self.losses)


def plain(run):
    loader, optimizer, step = PackedLoader(run.dataset, GLOBAL_BATCH // world_size), run.optimizer(), 0
    parts = [run.model, optimizer, loader]
    if run.resumes:
        step, *states = torch.load(run.output / "checkpoint.pt", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    model = DistributedDataParallel(run.model) if world_size > 1 else run.model
    step = run.loop(model, optimizer, loader, step, torch.Tensor.backward)
    if rank == 0:
        run.output.mkdir(exist_ok=True)
        torch.save([step, *(part.state_dict() for part in parts)], run.output / "checkpoint.pt")


def with_accelerate(run):
    accelerator = Accelerator(cpu=True)
    loader = PackedLoader(run.dataset, GLOBAL_BATCH // world_size)
    model, optimizer, loader = accelerator.prepare(run.model, run.optimizer(), loader)
    accelerator.register_for_checkpointing(loader)
    if run.resumes:
        accelerator.load_state(run.output)
    step = int((run.output / "step").read_text()) if run.resumes else 0
    step = run.loop(model, optimizer, loader, step, accelerator.backward)
    accelerator.save_state(run.output)
    (run.output / "step").write_text(str(step))


def arguments(output, **options):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": GLOBAL_BATCH // 2 // world_size}
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "logging_nan_inf_filter": False}
    return TrainingArguments(output, max_steps=STEPS, optim="sgd", learning_rate=0.1, **sizes, **quiet, **options)


def with_trainer(run):
    trainer = PackedTrainer(model=run.model, args=arguments(run.output), train_dataset=run.dataset)
    trainer.train(resume_from_checkpoint=run.resumes)
    run.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert trainer.preempted == bool(run.stop)


def with_lightning(run):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(**batch).loss
            run.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return run.optimizer()

    module, path = Module(), run.output / "checkpoint.ckpt"
    module.model = run.model
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=world_size, max_steps=STEPS, callbacks=[SaveOnPreemption(path)], **quiet
    )
    trainer.fit(module, PackedLoader(run.dataset, GLOBAL_BATCH // world_size), ckpt_path=path if run.resumes else None)


def unsafe_uses():
    def prepared(dispatch_batches, workers):
        loader = DataLoader(Run(folder, 1).dataset, 2, num_workers=workers)
        accelerator = Accelerator(cpu=True)
        accelerator.dataloader_config.dispatch_batches = dispatch_batches
        return lambda: next(iter(accelerator.prepare(loader)))

    def stock_trainer(dispatch_batches):
        run = Run(folder / "stock", 1)
        args = arguments(run.output, accelerator_config={"dispatch_batches": dispatch_batches})
        return Trainer(model=run.model, args=args, train_dataset=run.dataset).train

    errors = []
    for dispatches in (True, False):
        for action in (prepared(dispatches, 0), prepared(dispatches, 1), stock_trainer(dispatches)):
            try:
                errors.append(action() and None)
            except StreamPackError as error:
                errors.append(str(error))
    return errors


def evaluation_losses():
    run = Run(folder / "evaluation", 1)
    dataset = PackedDataset(folder / "corpus", tokenizer, 64, packing="none")
    trainer = PackedTrainer(
        model=run.model, args=arguments(run.output, per_device_eval_batch_size=5), eval_dataset=dataset
    )
    return [trainer.evaluate()["eval_loss"] for _ in range(2)]


def mixture_figures():
    """What `evaluate` and Trainer report of a mixture, and the whole run's progress as this rank sees it."""
    sources = [
        Source(path, name=path.stem, weight=1 + at) for at, path in enumerate(sorted((folder / "corpus").iterdir()))
    ]
    run, dataset = Run(folder / "evaluation", 1), PackedDataset(sources, tokenizer, 64, packing="none")
    logged = PackedTrainer(model=run.model, args=arguments(run.output), eval_dataset=dataset).evaluate()
    options = {"epochs": None, "buffer_bytes": 2000, "extras": ["source_ids"]}
    loader = PackedLoader(PackedDataset(sources, tokenizer, 64, **options), 4)
    owners = torch.cat([batch["source_ids"].flatten() for batch in islice(loader, 50)])
    dist.barrier()
    progress = [own.tokens for own in loader.progress().values()]
    return {"helper": evaluate(run.model, dataset), "logged": logged, "seen": owners.bincount(), "progress": progress}


def two_epochs():
    run = Run(folder / "epochs", 1)
    args = arguments(run.output)
    args.max_steps, args.num_train_epochs = -1, 2
    (trainer := PackedTrainer(model=run.model, args=args, train_dataset=run.dataset, processes=1)).train()
    return {"steps": trainer.state.global_step, "tokens": trainer.train_loader.stats.tokens}


if __name__ == "__main__":
    phase, folder, tokenizer = sys.argv[1], Path(sys.argv[2]), AutoTokenizer.from_pretrained(sys.argv[3])
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo")
    barrier = dist.barrier if world_size > 1 else lambda: None
    results = {}
    if phase == "start":
        results["unsafe"], results["evaluation"] = unsafe_uses(), evaluation_losses()
        results["mixture"], results["epochs"] = mixture_figures(), two_epochs()
    for framework in (plain, with_accelerate, with_trainer, with_lightning):
        for epochs in (None, 1) if world_size > 1 else (None,):
            name = f"{framework.__name__} {epochs}"
            if phase != "start" and rank == 0:
                shutil.copytree(folder / f"{name} stopped", folder / f"{name} {phase}")
            stop = 9 * (2 if framework is with_trainer else 1)
            for kind in ("whole", "stopped") if phase == "start" else (phase,):
                barrier()
                dropout = 0.1 * (epochs == 1 and framework in (with_trainer, with_accelerate))  # these save the RNG
                run = Run(folder / f"{name} {kind}", epochs, stop if kind == "stopped" else None, dropout)
                barrier()
                framework(run)
                results[f"{name} {kind}"] = {
                    "weights": run.model.state_dict(),
                    "inputs": run.inputs,
                    "losses": run.losses,
                }
    torch.save(results, folder / f"{phase}-{rank}.pt")
    barrier()
    if world_size > 1:
        dist.destroy_process_group()
