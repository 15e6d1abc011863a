"""`PackedLoader.change` from the callbacks of Lightning and Trainer."""

from dataclasses import replace

import lightning
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from recorder import Recorder
from support import digest, digests, tiny_model
from transformers import TrainerCallback, TrainingArguments

from streampack import PackedDataset, PackedLoader, PackedTrainer, Source, StreamPackError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHANGES = {0: {"block_size": 24}, 2: {"weights": {"b": 5}}, 3: {"block_size": 48}}  # after so many steps


@pytest.fixture
def dataset(texts, small):
    sources = [Source(texts[:9].copy, name="a", weight=1), Source(texts[9:18].copy, name="b", weight=1)]
    return lambda: PackedDataset(sources, small, 32, epochs=None, buffer_bytes=4000)


def plain_loop(loader, accumulation=1):
    batches = []
    for step in range(6):
        loader.change(**CHANGES.get(step, {}))
        batches += [next(loader) for _ in range(accumulation)]
    return batches


def fit(loader, *callbacks, checkpoint=None, given=None, **options):
    def change(trainer, *others):
        loader.change(**CHANGES.get(trainer.global_step, {}))

    callbacks = [LambdaCallback(on_train_start=change, on_train_batch_end=change), *callbacks]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"enable_checkpointing": len(callbacks) > 1, "max_steps": 6}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **options)
    trainer.fit(module := Recorder(), given or loader, ckpt_path=checkpoint)
    return module.trained


@pytest.mark.parametrize("limit", [None, 4])  # with a limit, it does not look ahead
def test_under_lightning_a_change_replaces_the_batch_that_was_fetched_ahead(dataset, tmp_path, limit):
    plain, live = PackedLoader(dataset(), 2), PackedLoader(dataset(), 2)
    expected, saving = (
        digests(plain_loop(plain)),
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
    )
    assert fit(live, saving, limit_train_batches=limit) == expected
    digests(plain, int(limit is None))
    assert replace(live.stats, wait_seconds=0) == replace(plain.stats, wait_seconds=0)
    for step in (2, 4):
        resumed = fit(PackedLoader(dataset(), 2), checkpoint=tmp_path / f"step={step}.ckpt", limit_train_batches=limit)
        assert resumed == expected[step:]


class Copying:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (dict(batch) for batch in self.loader)


def test_a_wrapper_that_copies_the_batch_that_was_fetched_ahead_is_refused(dataset):
    with pytest.raises(StreamPackError, match="PackedLoader itself"):
        fit(loader := PackedLoader(dataset(), 2), given=Copying(loader))


def test_a_callback_changes_the_loader_of_a_trainer(dataset, small, tmp_path):
    def train(checkpoint=None, changes=CHANGES):
        class Changing(TrainerCallback):
            def on_step_end(self, args, state, control, **others):
                trainer.train_loader.change(**changes.get(state.global_step, {}))

            def on_train_begin(self, args, state, control, **others):
                if not state.global_step:
                    self.on_step_end(args, state, control)

        def note(model, arguments, inputs):
            seen.append(digest({"ids": inputs["input_ids"]}))

        seen, model = [], tiny_model(small)
        model.register_forward_pre_hook(note, with_kwargs=True)
        options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        args = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        trainer = PackedTrainer(model, args, train_dataset=dataset(), callbacks=[Changing()])
        trainer.train(checkpoint)
        return seen

    expected = [digest({"ids": batch["input_ids"]}) for batch in plain_loop(PackedLoader(dataset(), 2), 2)]
    assert train() == expected and train(tmp_path / "checkpoint-3") == expected[6:]
    with pytest.raises(StreamPackError, match="positions for 1,024"):
        train(changes={1: {"block_size": 2048}})
