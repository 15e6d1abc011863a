"""transformers' Trainer on a PackedDataset, with exact resume."""

import inspect
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator
from transformers.data.data_collator import DataCollatorWithPadding
from transformers.trainer_utils import EvalLoopOutput

from .._util.checks import PROCESSES, TIME_LIMIT, checked
from .._util.hints import FixedSettings
from ..blocks.objectives.base import EXTRAS, BlockConfig
from ..dataset import PackedDataset
from ..errors import StreamPackError, warn_once
from ..loader import PackedLoader
from ..runtime.leaks import computing_dtype, refuse_leaks
from ..runtime.replicas import replicas_under
from ..runtime.signals import Preemption
from ..runtime.tensors import cast_mask, guard_loss, is_flex_mask, targets_in
from ..state.codec import STATE_FILE
from ..tokenization.encoded import IGNORED
from .evaluation import nothing_to_measure
from .model_checks import check_model
from .trainer_evaluation import WeighedEvaluation
from .trainer_steps import Passes, StepRecord, checkpoint_to_resume, last_complete_checkpoint, read_state, steps_for

__all__ = ["PackedTrainer", "PackedTrainerMixin", "last_complete_checkpoint"]

_PRIVATE_HOOKS = ("_save_checkpoint", "_save_rng_state", "_get_output_dir", "_prepare_inputs")
_CHECKED_BATCHES = 16
_TRL_OPTIONS = {  # that would have no effect, each with its remedy
    "packing": "the PackedDataset packs by itself",
    "padding_free": "pass isolate='flash' to the PackedDataset instead",
    "assistant_only_loss": "pass processor=Chat() to the PackedDataset instead",
    "completion_only_loss": "pass processor=Completion() to the PackedDataset instead",
}
# Older releases make no step at the end of a pass unless its batches are complete, so they get some with no targets.
_STEPS_WHEN_SHORT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class PackedTrainerMixin(FixedSettings, _Base):  # type: ignore[misc,valid-type]
    """Put it before Trainer, or your subclass of it: `class MyTrainer(PackedTrainerMixin, TheirTrainer)`.

    On SIGTERM or SIGUSR1, or ahead of `time_limit`, `train()` saves a checkpoint and returns with `preempted` set.

    Args:
        time_limit: Seconds from the trainer's creation; see `Preemption`.
        skip_steps: Steps whose data is not to be trained on, such as range(1200, 1400), counted from 1 as in the log.
            At the first of each such run of steps, the data moves on by as many steps, and training goes on.
        processes: The helper processes of the training data's `PackedLoader`.
    """

    _is_closed = False

    @checked(time_limit=TIME_LIMIT, processes=PROCESSES)
    def __init__(
        self,
        *arguments: Any,
        time_limit: float | None = None,
        skip_steps: Iterable[int] = (),
        processes: int | None = None,
        **options: Any,
    ) -> None:
        trainer = super()
        if missing := [name for name in _PRIVATE_HOOKS if not callable(getattr(trainer, name, None))]:
            raise StreamPackError(
                f"The Trainer has no {', '.join(missing)}, which saving the data's position relies on. Put "
                "PackedTrainerMixin before Trainer among the bases; if it is, install transformers 5.27 or upgrade "
                "streampack."
            )
        self._preemption, self._steps = Preemption(time_limit), StepRecord(skip_steps)
        self._processes = processes
        self._is_trl = any(kind.__module__.startswith("trl.") for kind in type(self).__mro__)
        self._placeholders: list[tuple[Any, PackedDataset]] = []
        given = [*arguments, *options.values()]
        args: Any = next((one for one in given if isinstance(one, TrainingArguments)), None)
        for name, remedy in _TRL_OPTIONS.items() if self._is_trl else ():
            if getattr(args, name, False):
                raise ValueError(f"{name}=True would have no effect. Leave it out: {remedy}.")
        # Trainer's constructor wants a length unless it has `max_steps`, and TRL's take only objects of `datasets`.
        if self._is_trl or args is None or args.max_steps <= 0:
            arguments = tuple(map(self._to_placeholder, arguments))
            options = {name: self._to_placeholder(one) for name, one in options.items()}
        super().__init__(*arguments, **options)
        self.train_dataset: Any = self._from_placeholder(self.train_dataset)
        self.eval_dataset: Any = self._from_placeholder(self.eval_dataset)
        if self._is_trl and not any(self.data_collator is one for one in given):
            self.data_collator: Any = default_data_collator
        if isinstance(self.train_dataset, PackedDataset) and not processes:
            self.train_dataset.start_engine()
        self._passes: Passes | None = None
        self._whole_passes: int | None = None  # to make, if the run goes by `num_train_epochs`
        if getattr(self.args, "enable_jit_checkpoint", False):
            raise ValueError(
                "enable_jit_checkpoint can save in the middle of a step, which cannot be resumed exactly. Leave it "
                "off: this trainer saves on SIGTERM by itself."
            )
        self.train_loader: PackedLoader | None = None
        self.preempted = False
        self._resumed_state: dict[str, Any] | None = None
        self._saving_to: Path | None = None
        self._casts_masks = False
        self._mean_targets: torch.Tensor | None = None  # of this step's batches, if the model does not divide by it
        self._counted: int | None = None
        self._checks_left = _CHECKED_BATCHES
        self._checked_blocks: BlockConfig | None = None
        self._replicas = replicas_under(self.accelerator)
        self._context = self._replicas.context if self._replicas else None
        # DeepSpeed's adapter would gather a batch from each rank and keep them, past the saved position. We cut ours.
        self.accelerator.deepspeed_ulysses_dl_adapter = lambda loader, model: loader
        self.add_callback(_Hooks(self._check_model, self._should_stop))

    def _to_placeholder(self, value: Any) -> Any:
        if isinstance(value, dict) and any(isinstance(one, PackedDataset) for one in value.values()):
            return {name: self._to_placeholder(one) for name, one in value.items()}
        if not isinstance(value, PackedDataset):
            return value
        self._placeholders.append((Dataset.from_list([{"input_ids": [0], "labels": [0]}]), value))
        return self._placeholders[-1][0]

    def _from_placeholder(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self._from_placeholder(one) for name, one in value.items()}
        return next((real for placeholder, real in self._placeholders if placeholder is value), value)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """TRL's step that tokenizes and packs."""
        is_ours = isinstance(self._from_placeholder(dataset), PackedDataset)
        return dataset if is_ours else super()._prepare_dataset(dataset, *arguments, **options)

    @checked()
    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, *rest: Any, **options: Any
    ) -> Any:
        """Train as Trainer does. A run that has finished makes no further step.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the newest complete one. If there is none yet,
                True begins the run.
        """
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoint_to_resume(self.args.output_dir)
        self._resumed_state = None
        if resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            if not self.args.ignore_data_skip:
                self._resumed_state = read_state(Path(resume_from_checkpoint))
        self._steps.load(Path(str(resume_from_checkpoint)) if self._resumed_state else None)
        self.preempted = False
        max_steps, self._whole_passes = self.args.max_steps, None
        if max_steps <= 0 and isinstance(self.train_dataset, PackedDataset):
            passes = self.args.num_train_epochs
            size = self.args.train_batch_size * self.args.gradient_accumulation_steps
            replicas = self.train_dataset.ranks.among(self._replicas).world_size
            self.args.max_steps = steps_for(self.train_dataset, passes, size * replicas)
            self._whole_passes = int(passes) if float(passes).is_integer() else None
        skips, self.args.ignore_data_skip = self.args.ignore_data_skip, True  # the loader seeks, so Trainer must not
        try:
            with self._preemption:
                return super().train(resume_from_checkpoint or None, *rest, **options)
        finally:
            self.args.ignore_data_skip, self.args.max_steps = skips, max_steps
            if self.train_loader:
                self.train_loader.close()

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, PackedDataset):
            raise TypeError(f"train_dataset must be a PackedDataset, not {type(self.train_dataset).__name__}")
        self.train_loader = self._loader(self.train_dataset, self._train_batch_size, evaluation=False)
        self.train_loader.begin_new_run()
        if self._resumed_state:
            self.train_loader.load_state_dict(self._resumed_state)
        self._passes = Passes(self.train_loader, self._for_training, self._before_batch, self._whole_passes)
        return self._passes

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if isinstance(dataset, PackedDataset):
            return self._loader(dataset, self.args.eval_batch_size, evaluation=True)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, PackedDataset):
            return self._loader(test_dataset, self.args.eval_batch_size, evaluation=True)
        return super().get_test_dataloader(test_dataset)

    def _loader(self, dataset: PackedDataset, batch_size: int, evaluation: bool) -> PackedLoader:
        spec = dataset.spec
        if spec.stages.packer.look_ahead:
            raise ValueError("CausalLM(shift=True) is for hand-written loops. Trainer's models shift by themselves.")
        if evaluation and not spec.is_finite:
            raise ValueError("An evaluation set with epochs=None would never end.")
        if self.data_collator is not default_data_collator and not isinstance(
            self.data_collator, DataCollatorWithPadding
        ):
            raise ValueError("A PackedDataset's batches are complete, and data_collator would go unused. Leave it out.")
        self._casts_masks |= spec.blocks.isolate == "mask" and dataset.mask_dtype is None
        pins = self.args.dataloader_pin_memory and self.args.device.type == "cuda"
        loader = PackedLoader(
            dataset, batch_size, processes=0 if evaluation else self._processes, pin_memory=pins, evaluation=evaluation
        )
        return loader.with_guarded_loss().use_replicas(self._replicas, gives_whole_blocks=True)  # for `prepare_batch`

    def prepare_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Override this to change a batch, such as to set some labels to -100, before its targets are counted.

        It is called for training and for evaluation. In `compute_loss` it is too late, as the count is made by then.

        Args:
            batch: The batch. Return it, or another in its place.
        """
        return batch

    def _before_batch(self, loader: PackedLoader) -> bool:
        """Whether training goes on. Trainer itself makes one more step when a finished run is started again."""
        if self.is_in_train and not self._whole_passes and 0 < self.state.max_steps <= self.state.global_step:
            warn_once(f"this run has made its {self.state.max_steps:,} steps. To train on, raise max_steps.")
            return False
        if self._checked_blocks not in (None, loader.dataset.spec.blocks):  # a callback has changed the block size
            check_model(self.model, loader.dataset.spec)
            self._checked_blocks = loader.dataset.spec.blocks
        self._steps.before_batch(self.state.global_step + 1, loader, self.args.gradient_accumulation_steps)
        return True

    def _prepared(self, batch: dict[str, Any], dataset: PackedDataset) -> dict[str, Any]:
        batch = self.prepare_batch(batch)
        if dataset.spec.stages.labeler.predicts_next:
            batch["labels"][:, 0] = IGNORED  # never a target, but Trainer may count it as one
        return self._context.completed(batch) if self._context else batch

    def _for_training(self, batch: dict[str, Any], dataset: PackedDataset) -> dict[str, Any]:
        batch = self._prepared(batch, dataset)
        return self._context.cut(batch) if self._context else batch

    def get_batch_samples(self, iterator: Any, wanted: int, *arguments: Any, **options: Any) -> Any:
        """Causal models divide their loss by the step's targets. Others give each batch's mean, which is weighed."""
        batches, count = super().get_batch_samples(iterator, wanted, *arguments, **options)
        if batches and not _STEPS_WHEN_SHORT and "labels" in batches[-1]:
            unlabelled = {name: torch.full_like(own, IGNORED) for name, own in batches[-1].items() if "label" in name}
            unlabelled |= {name: 0 * own for name, own in batches[-1].items() if name == "target_count"}
            batches += [batches[-1] | unlabelled for _ in range(wanted - len(batches))]
        if self._passes and self._whole_passes and batches:  # these decide the last step, and not the estimate
            step = self.state.global_step + 1
            self.state.max_steps = step if self._passes.is_finished else max(self.state.max_steps, step + 1)
        self._mean_targets = None
        if not (self.train_dataset.spec.stages.labeler.predicts_next or self.compute_loss_func):
            count = None  # BERT and T5 accept the count and ignore it, so their loss would grow with the accumulation
        if count is None and batches and "labels" in batches[0]:
            targets = sum(map(_all_targets_in, batches)).to(self.args.device) / len(batches)  # type: ignore[union-attr]
            self._mean_targets = self.accelerator.reduce(targets, "mean").clamp(min=1e-9)
        return batches, count

    def training_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        # Comparing makes the CPU wait for the GPU, so only the first steps are checked.
        is_checked = self._checks_left > 0 and "labels" in inputs and not self._context
        self._counted = int(targets_in(inputs)) if is_checked else None
        self._checks_left -= 1
        try:
            return super().training_step(model, inputs, *arguments, **options)
        finally:
            self._counted = None

    def _check_model(self) -> None:
        spec = self.train_dataset.spec
        if self.args.data_seed not in (None, spec.order.seed):
            raise ValueError(
                f"data_seed would have no effect. Leave it out, and in a new run pass seed={self.args.data_seed} to "
                "the PackedDataset."
            )
        check_model(self.model, spec)
        refuse_leaks(self.model, spec.stages.labeler, self._train_batch_size)
        self._checked_blocks = spec.blocks

    def _should_stop(self) -> bool:
        # Trainer's own figure takes the whole run for one epoch, and begins again in each job.
        if self._whole_passes:
            self.state.epoch = self._whole_passes * self.state.global_step / self.state.max_steps
        elif self.train_loader:
            self.state.epoch = self.train_loader.epochs_read()
        self.preempted = self._preemption.should_stop() and self.state.global_step < self.state.max_steps
        return self.preempted

    def _prepare_inputs(self, inputs: dict[str, Any]) -> Any:
        """Give the mask of isolate="mask" the type that the model computes in, unless the user chose one."""
        inputs = super()._prepare_inputs(inputs)
        if is_flex_mask(mask := inputs.get("attention_mask")):  # Trainer moves only tensors
            inputs["attention_mask"] = mask.to(self.args.device, non_blocking=True)
        if self._casts_masks and torch.is_tensor(mask) and mask.ndim == 4 and mask.is_floating_point():
            mixed = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.accelerator.mixed_precision)
            inputs["attention_mask"] = cast_mask(mask, mixed or computing_dtype(self.model))
        return inputs

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **options: Any) -> Any:
        taken = inspect.signature(self.model.forward).parameters
        optional = EXTRAS if any(one.kind is one.VAR_KEYWORD for one in taken.values()) else (*EXTRAS, "use_cache")
        kept = {name: value for name, value in inputs.items() if name not in optional or name in taken}
        kept = {name: value for name, value in kept.items() if name not in ("target_count", "num_items_in_batch")}
        if not self.model.training and options.get("num_items_in_batch") is not None and "labels" in inputs:
            # Trainer's own count is divided by the ranks of a replica, as if it had been summed over them.
            options["num_items_in_batch"] = targets_in(inputs).clamp(min=1)
        if self._is_trl and not kept.keys() & {"attention_mask", "position_ids"}:  # it counts tokens by one
            kept["attention_mask"] = torch.ones_like(kept["input_ids"])
        result = super().compute_loss(model, kept, return_outputs=return_outputs, **options)
        if "labels" not in inputs or inputs["labels"].ndim != 2:
            return result
        if self._counted is not None and self._counted != targets_in(inputs):
            warn_once(
                "compute_loss has changed which labels are -100, but the step's targets were counted before that, so "
                "the loss is divided by a wrong number. Override the trainer's prepare_batch(batch), and change "
                "them there."
            )
        loss, context = result[0] if return_outputs else result, self._context
        if context and not context.is_balanced and self.model.training:  # Trainer gives the mean of the whole blocks
            weight = _all_targets_in(inputs)
        else:
            loss, weight = guard_loss(loss, inputs), targets_in(inputs) * (context.size if context else 1)
        if self._mean_targets is not None and self.model.training:
            loss = loss * weight / self._mean_targets
        return (loss, result[1]) if return_outputs else loss

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, PackedLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        if not dataloader.dataset.spec.sources:  # one of `by_source()`, of which the resumed run holds out nothing
            return EvalLoopOutput(None, None, {}, 0)
        check_model(self.model, dataloader.dataset.spec)
        weighed = WeighedEvaluation(self, dataloader.dataset, self._prepared, self._context)
        if weighed.dataset is not dataloader.dataset:
            dataloader = self._loader(weighed.dataset, dataloader.batch_size, evaluation=True)
        with dataloader, weighed.following():
            output = super().evaluation_loop(dataloader, *arguments, **options)
        if not (found := weighed.results()) and output.predictions is None:
            raise nothing_to_measure()
        output.metrics.update(
            {f"{options.get('metric_key_prefix', 'eval')}_{name}": value for name, value in found.items()}
        )
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs and self.train_loader:
            logs.update(self.train_loader.metrics())
        super().log(logs, *arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        self._saving_to = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:  # a folder that is written again must not look complete meanwhile
            (self._saving_to / "trainer_state.json").unlink(missing_ok=True)
        super()._save_checkpoint(model, trial, *arguments, **options)
        if self._saving_to and not self.args.save_only_model:
            raise StreamPackError("This transformers release saved no data position. Install transformers 5.27.")

    def _save_rng_state(self, output_dir: str) -> None:
        """Each rank's last file. Then come our state, trainer_state.json, and only then the deletion of old ones."""
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.should_save and self.train_loader:
            self._steps.save(Path(output_dir))
            Path(output_dir, STATE_FILE).write_text(json.dumps(self.train_loader.state_dict()))
        self._saving_to = None


class PackedTrainer(PackedTrainerMixin, Trainer):  # type: ignore[misc]
    """transformers' Trainer for a `PackedDataset`. It takes Trainer's arguments, and those of `PackedTrainerMixin`.

    It needs `accelerate`, and no collator. `num_train_epochs=2` makes exactly two passes, and the learning-rate
    schedule gets an estimate of their steps that errs on the long side. With `max_steps`, a new pass begins whenever
    one ends. The loss is the mean over all the targets of a step.

    Its logs have `loader.metrics()`, and an evaluation gives the figures of `evaluate`, such as `eval_web_loss`. Your
    `compute_metrics` may also see blocks of padding, whose labels are all -100. `train_loader` is its `PackedLoader`.
    """


def _all_targets_in(batch: dict[str, Any]) -> torch.Tensor:
    """With those in the other context ranks' parts."""
    return batch["target_count"] if "target_count" in batch else targets_in(batch)


class _Hooks(TrainerCallback):  # type: ignore[misc]
    """Checks the model before the first step, and asks after each step whether to save and stop."""

    def __init__(self, check_model: Callable[[], None], should_stop: Callable[[], bool]) -> None:
        self._check_model, self._should_stop = check_model, should_stop

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._check_model()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._should_stop():
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False
