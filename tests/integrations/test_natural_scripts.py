"""Trainer, TRL, Accelerate and Fabric, written as their own manuals would have it."""

import json
import math
from itertools import islice

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from support import digest, digests, is_older, tiny_model
from transformers import TrainingArguments

from streampack import Completion, PackedDataset, PackedLoader, PackedTrainer, StateError, StreamPackError
from streampack.integrations import trainer_steps
from streampack.integrations.trainer import PackedTrainerMixin

QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": []}


@pytest.fixture
def dataset(texts, small):
    return lambda **options: PackedDataset(texts[:4].copy, small, 32, **options)


def train(dataset, model, folder, checkpoint=None, **options):
    """The trainer, and the blocks that the model saw."""
    seen = []

    def note(model, arguments, inputs):
        seen.extend(inputs["input_ids"].tolist() if (inputs["labels"] != -100).any() else ())

    model.register_forward_pre_hook(note, with_kwargs=True)
    args = TrainingArguments(folder, per_device_train_batch_size=3, **QUIET, **options)
    (trainer := PackedTrainer(model, args, train_dataset=dataset)).train(checkpoint)
    return trainer, seen


def blocks_of(dataset, count):
    loader = PackedLoader(dataset, 3)
    return [row for _ in range(count) for batch in loader for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize(("accumulation", "error"), [(1, 1), (3, 1), (2, 0.4), (2, 1.5)])
def test_num_train_epochs_makes_exactly_so_many_passes_however_wrong_the_estimate(
    dataset, small, tmp_path, monkeypatch, accumulation, error
):
    steps_for = trainer_steps.steps_for
    monkeypatch.setattr("streampack.integrations.trainer.steps_for", lambda *given: round(steps_for(*given) * error))
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": accumulation, "save_steps": 1, "logging_steps": 1}
    trainer, seen = train(dataset(), tiny_model(small), tmp_path / "a", **options)
    steps = 2 * math.ceil(len(wanted := blocks_of(dataset(), 2)) / 2 / 3 / accumulation)
    assert seen == wanted and trainer.state.global_step == steps and trainer.state.epoch == 2 and not trainer.preempted
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    assert error != 1 or 0 < rates[-1] < 2 * rates[0] / steps  # the schedule ends with the run, or one step later
    for step in (steps // 2, steps - 1, steps):
        resumed, rest = train(
            dataset(), tiny_model(small), tmp_path / "b", tmp_path / f"a/checkpoint-{step}", **options
        )
        assert rest == wanted[len(wanted) - len(rest) :] and resumed.state.global_step == steps
    assert not rest
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_a_part_of_a_pass_several_epochs_a_pass_and_an_endless_one(dataset, small, tmp_path):
    assert train(dataset(epochs=2), tiny_model(small), tmp_path, num_train_epochs=1)[1] == blocks_of(
        dataset(epochs=2), 1
    )
    half = train(dataset(), tiny_model(small), tmp_path, num_train_epochs=0.5)[1]
    assert len(half) == pytest.approx(len(blocks_of(dataset(), 1)) / 2, abs=4)
    with pytest.raises(ValueError, match="Set max_steps"):
        train(dataset(epochs=None), tiny_model(small), tmp_path)


def test_a_finished_run_trains_no_further_step_and_data_seed_is_not_ignored_in_silence(
    dataset, small, tmp_path, caplog
):
    with pytest.raises(ValueError, match="seed=7 to the PackedDataset"):
        train(dataset(), tiny_model(small), tmp_path, max_steps=3, data_seed=7)
    train(dataset(), tiny_model(small), tmp_path, max_steps=3)
    trainer, seen = train(dataset(), tiny_model(small), tmp_path, True, max_steps=3)
    assert not seen and trainer.state.global_step == 3 and "raise max_steps" in caplog.text
    assert train(dataset(), tiny_model(small), tmp_path, True, max_steps=4)[1] == blocks_of(dataset(), 1)[9:12]


@pytest.mark.parametrize(
    ("kind", "config", "options", "message", "remedy"),
    [
        ("BertForMaskedLM", {}, {}, "learn to copy.*objective='mlm'", {"objective": "mlm"}),
        ("BertLMHeadModel", {}, {}, "learn to copy", None),
        ("LlamaForCausalLM", {}, {"objective": "mlm"}, "objective='clm'", {}),
        ("LlamaForCausalLM", {"max_position_embeddings": 16}, {}, "block_size=16", {"block_size": 16}),
        (
            "RobertaForMaskedLM",
            {"max_position_embeddings": 32},
            {"objective": "mlm"},
            "block_size=30",
            {"objective": "mlm", "block_size": 30},
        ),
        ("MistralForCausalLM", {"sliding_window": 8}, {"isolate": "mask"}, "sliding window", {"packing": "none"}),
    ],
)
def test_a_model_that_does_not_suit_is_refused(texts, small, tmp_path, kind, config, options, message, remedy):
    def run(options):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        model = getattr(transformers, kind)
        model = model(model.config_class(vocab_size=len(small), num_key_value_heads=1, **sizes, **config))
        return train(PackedDataset(texts.copy, small, **{"block_size": 32, **options}), model, tmp_path, max_steps=1)[1]

    with pytest.raises(StreamPackError, match=message):
        run(options)
    assert remedy is None or run(remedy)


def test_a_model_that_ignores_pairs_or_has_too_few_words_gets_a_warning(texts, small, tmp_path, caplog):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **sizes))
    with pytest.raises(TypeError if is_older("transformers", "5") else IndexError):  # 4 refuses the pairs' labels
        train(PackedDataset(texts.copy, small, 32, objective="mlm-nsp"), model, tmp_path, max_steps=1)
    assert "BertForPreTraining does" in caplog.text and "resize_token_embeddings" in caplog.text


@pytest.mark.slow
def test_the_mixin_works_with_trls_sft_trainer(texts, small_folder, tmp_path):
    from trl import SFTConfig, SFTTrainer

    class Trainer(PackedTrainerMixin, SFTTrainer):
        pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(small_folder)
    rows = [{"prompt": text[:40], "completion": text[40:200] + "."} for text in texts[:30]]

    def make(folder, **options):
        args = SFTConfig(tmp_path / folder, max_steps=4, save_steps=2, logging_steps=1, bf16=False, **QUIET, **options)
        data = {
            name: PackedDataset(rows.copy, tokenizer, 32, processor=Completion(too_long="split"))
            for name in ("train_dataset", "eval_dataset")
        }
        return Trainer(model=tiny_model(tokenizer), args=args, processing_class=tokenizer, **data)

    whole, resumed = make("whole"), make("resumed")
    everything = next(iter(PackedLoader(whole.eval_dataset, 999, evaluation=True)))
    first, mean = (
        tiny_model(tokenizer)(**{name: own[:rows] for name, own in everything.items()}).loss.item() for rows in (8, 999)
    )
    assert whole.evaluate()["eval_loss"] == pytest.approx(mean, rel=1e-4)
    whole.train()
    assert whole.state.log_history[0]["loss"] == pytest.approx(first, rel=1e-4)
    resumed.train(tmp_path / "whole" / "checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"processor=Chat\(\)"):
        make("other", assistant_only_loss=True)


def prepared(dataset, registers=False, **options):
    accelerator, model = Accelerator(cpu=True, **options), torch.nn.Linear(1, 1)
    given = (
        model,
        PackedLoader(dataset(), 3, evaluation=True),
        PackedLoader(dataset(), 3),
        PackedLoader(dataset(seed=1), 3),
    )
    _, _, loader, other = accelerator.prepare(*given)
    if registers:
        accelerator.register_for_checkpointing(loader)
    return accelerator, loader, other


@pytest.mark.parametrize("registers", [False, True])
def test_accelerate_saves_prepared_loaders_whether_or_not_they_are_registered(dataset, tmp_path, registers):
    accelerator, loader, other = prepared(dataset, registers)
    digests(loader, 4), digests(other, 2)
    accelerator.save_state(tmp_path)
    accelerator, *resumed = prepared(dataset, registers)
    accelerator.load_state(tmp_path)
    assert list(map(digests, resumed)) == [digests(loader), digests(other)]
    assert json.loads((tmp_path / "streampack_state.json").read_text())["slot"] == 12


def test_a_checkpoint_without_the_position_is_refused_and_skip_mends_it(dataset, tmp_path):
    accelerator, loader, _ = prepared(dataset)
    digests(loader, 4)
    accelerator.save_state(tmp_path)
    (tmp_path / "streampack_state.json").unlink()
    state, wanted = loader.state_dict(), digests(loader)
    for remedy in (lambda own: own.skip(4), lambda own: own.load_state_dict(state)):
        accelerator, resumed, _ = prepared(dataset)
        accelerator.load_state(tmp_path)
        with pytest.raises(StateError, match=r"no position.*loader.skip\(n\)"):
            iter(resumed)
        remedy(resumed)
        assert digests(resumed) == wanted


def test_a_checkpoint_with_more_loaders_gets_a_warning(dataset, tmp_path, caplog):
    accelerator, _, _ = prepared(dataset)
    accelerator.prepare(PackedLoader(dataset(), 3))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert "more loaders" not in caplog.text
    prepared(dataset)[0].load_state(tmp_path)
    assert "more loaders" in caplog.text


def test_accumulate_steps_at_the_end_of_a_pass_and_the_state_stays_exact(dataset):
    accelerator, loader, _ = prepared(dataset, gradient_accumulation_steps=4)
    plain = PackedLoader(dataset(), 3)
    for _ in range(2):
        steps, batches = [], iter(plain)
        for batch in loader:
            with accelerator.accumulate():
                steps.append(accelerator.sync_gradients)
            assert digest(batch) == digest(next(batches)) and loader.state_dict() == plain.state_dict()
        assert len(steps) % 4 and steps == [at % 4 == 0 or at == len(steps) for at in range(1, len(steps) + 1)]
        assert not list(batches)
    digests(loader, 1)
    assert not accelerator.gradient_state.in_dataloader


def test_prepared_batches_go_to_the_device_and_skip_first_batches_gets_an_answer(dataset, monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    loader = Accelerator(cpu=True).prepare(PackedLoader(dataset(), 3))
    assert next(iter(loader))["input_ids"].is_meta and not hasattr(loader, "drop_last")
    with pytest.raises(AttributeError, match=r"skip_first_batches.*leave that call out"):
        skip_first_batches(loader, 2)


def test_fabric_saves_and_loads_the_loader(dataset, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    loader, resumed = (PackedLoader(dataset(), 3, device=fabric.device) for _ in range(2))
    list(islice(loader, 4))
    fabric.save(tmp_path / "a.ckpt", {"loader": loader})
    fabric.load(tmp_path / "a.ckpt", {"loader": resumed})
    assert digests(resumed) == digests(loader)
