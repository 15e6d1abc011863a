"""A plain DDP loop, Accelerate, Trainer and Lightning."""

import json
import math
from itertools import islice
from pathlib import Path

import lightning
import pytest
import torch
import transformers
import unique
from accelerate import Accelerator
from forked import run_ranks
from recorder import Recorder
from support import digests, expected_documents, needs, tiny_model, write_files
from torch.utils.data import ChainDataset, DataLoader
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from streampack import (
    CausalLM,
    Completion,
    Function,
    PackedDataset,
    PackedLoader,
    Source,
    StateError,
    StreamPackError,
    evaluate,
)
from streampack.integrations.trainer import PackedTrainer, PackedTrainerMixin, last_complete_checkpoint

FRAMEWORKS = ["plain", "with_accelerate", "with_trainer", "with_lightning"]
on_ranks = pytest.mark.xdist_group("frameworks on ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, texts, small_folder):
    """Each rank's results, over all phases."""
    folder, results = tmp_path_factory.mktemp("frameworks"), [{}, {}]
    write_files(folder / "corpus", texts[:22], 2)
    for phase, world_size in (("start", 2), ("resumed", 2), ("alone", 1)):
        run_ranks(world_size, Path(__file__).with_name("frameworks_program.py"), phase, folder, small_folder)
        for rank in range(world_size):
            results[rank] |= torch.load(folder / f"{phase}-{rank}.pt")
    return results


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize("epochs", [None, 1])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_stopped_and_resumed_run_is_bit_identical(ranks, framework, epochs):
    for results in ranks:
        whole, stopped, resumed = (results[f"{framework} {epochs} {kind}"] for kind in ("whole", "stopped", "resumed"))
        assert stopped["inputs"] and resumed["inputs"]
        assert stopped["inputs"] + resumed["inputs"] == whole["inputs"]
        torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
        assert len(whole["losses"]) == 16 and all(map(math.isfinite, whole["losses"]))
    if epochs:
        assert any(
            not any(row) for results in ranks for batch in results[f"{framework} 1 whole"]["inputs"] for row in batch
        )


@pytest.mark.slow
@on_ranks
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_become_one(ranks, framework):
    def steps(runs):
        rows = [[row for batch in run["inputs"] for row in batch] for run in runs]
        share = 8 // len(runs)
        return [sorted(row for own in rows for row in own[at : at + share]) for at in range(0, len(rows[0]), share)]

    alone, whole = ranks[0][f"{framework} None alone"], [results[f"{framework} None whole"] for results in ranks]
    assert steps([alone]) == steps(whole)[9:]
    torch.testing.assert_close(alone["weights"], whole[0]["weights"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@on_ranks
def test_accelerate_and_the_stock_trainer_never_split_again(ranks):
    assert all(error and "PackedTrainer" in error for results in ranks for error in results["unsafe"])


@pytest.mark.slow
@on_ranks
def test_evaluation_loss_is_the_mean_over_all_targets(ranks, small, texts):
    model = tiny_model(small).eval()
    blocks = [
        torch.tensor([ids[at : at + 64]])
        for ids in expected_documents(small, texts[:22])
        for at in range(0, len(ids), 64)
    ]
    losses = [(model(ids, labels=ids).loss.item(), ids.shape[1] - 1) for ids in blocks if ids.shape[1] > 1]
    expected = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    assert ranks[0]["evaluation"] == ranks[1]["evaluation"] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.slow
@on_ranks
def test_each_rank_has_the_figures_of_all(ranks, small, texts):
    sources = [Source(texts[11 * at :][:11].copy, name=f"part-00{at}", weight=1) for at in range(2)]
    alone = evaluate(tiny_model(small), PackedDataset(sources, small, 64, packing="none"))
    figures = [results["mixture"] for results in ranks]
    for own in figures:
        assert own["helper"] == pytest.approx(alone, rel=1e-5) and len(alone) == 6
        assert {name: own["logged"][f"eval_{name}"] for name in alone} == pytest.approx(alone, rel=1e-5)
        assert own["progress"] == pytest.approx(sum(each["seen"] for each in figures).tolist(), abs=500)
    assert figures[0]["progress"] == figures[1]["progress"]


@pytest.mark.slow
@on_ranks
def test_ranks_with_helper_processes_make_exactly_two_epochs(ranks, small, texts):
    first, second = (results["epochs"] for results in ranks)
    assert first["tokens"] + second["tokens"] == 2 * sum(map(len, expected_documents(small, texts[:22])))
    assert first["steps"] == second["steps"]


@pytest.fixture
def make(corpus, small, tmp_path):
    def make(kind=PackedTrainer, data=None, trainer=None, **options):
        options = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, **options}
        args = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        dataset = PackedDataset(corpus, small, 32, buffer_bytes=9000, **data or {})
        return kind(model=tiny_model(small), args=args, train_dataset=dataset, **trainer or {})

    return make


def test_incomplete_checkpoints_are_passed_over(make, tmp_path):
    whole = make()
    whole.train()
    (tmp_path / "checkpoint-8").mkdir()
    (tmp_path / "checkpoint-6" / "trainer_state.json").write_text('{"global_st')
    (tmp_path / "checkpoint-4" / "streampack_state.json").unlink()
    assert last_complete_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    with pytest.raises(StateError, match="incomplete"):
        make().train(resume_from_checkpoint=tmp_path / "checkpoint-4")
    resumed = make()
    resumed.train(resume_from_checkpoint=True)
    assert resumed.train_loader.stats.blocks == 8
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_one_script_serves_every_job_and_the_logged_epoch_goes_on(make, small, tmp_path):
    corpus = write_files(tmp_path / "even", [f"{number:03} " + "a row of one length " * 40 for number in range(300)], 5)
    for steps in (20, 40):
        trainer = make(max_steps=steps, save_steps=20, logging_steps=10, per_device_train_batch_size=16)
        trainer.train_dataset = PackedDataset(corpus, small, 32, buffer_bytes=9000)
        trainer.train(resume_from_checkpoint=True)
    blocks = len(list(PackedDataset(corpus, small, 32)))
    logged = [entry["epoch"] for entry in trainer.state.log_history if "loss" in entry]
    # A row counts once the next one has begun, so the figure lags by a row of each file.
    assert logged == pytest.approx([step * 16 / blocks for step in (10, 20, 30, 40)], abs=0.03) and logged[0] > 0.03
    with pytest.raises(AttributeError, match="no effect"):
        trainer.time_limit = 60


def test_a_first_job_does_not_write_over_another_trainers_checkpoint(make, tmp_path):
    make(max_steps=2).train()
    (tmp_path / "checkpoint-2" / "streampack_state.json").unlink()
    with pytest.raises(StateError, match="ignore_data_skip=True"):
        make().train(resume_from_checkpoint=True)
    trainer = make(ignore_data_skip=True)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.train_loader.stats.blocks == 8


def test_accumulation_does_not_change_the_gradient(make):
    options = {"data": {"packing": "none"}, "max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    trainers = [make(per_device_train_batch_size=n, gradient_accumulation_steps=8 // n, **options) for n in (1, 8)]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(trainers[0].model.state_dict(), trainers[1].model.state_dict())


@needs("transformers", "5")
def test_mixin_sees_extras_and_time_limit_saves(make, tmp_path):
    class Mine(PackedTrainerMixin, Trainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            assert "offsets" in inputs
            return super().compute_loss(model, inputs, *arguments, **options)

    trainer = make(Mine, data={"extras": ["offsets"], "isolate": "positions"}, trainer={"time_limit": 0})
    trainer.train()
    assert trainer.preempted
    assert json.loads((tmp_path / "checkpoint-1" / "streampack_state.json").read_text())["slot"] == 2


@pytest.mark.parametrize(
    ("weights", "bf16", "chosen", "expected"),
    [
        (torch.bfloat16, False, None, torch.bfloat16),
        (torch.float32, True, None, torch.bfloat16),
        (torch.float32, True, torch.float32, torch.float32),
        (torch.float32, False, None, torch.float32),
    ],
)
@needs("transformers", "5")
def test_trainer_gives_the_mask_the_type_that_the_model_computes_in(
    corpus, small, tmp_path, weights, bf16, chosen, expected
):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model, masks = (
        BertForMaskedLM(BertConfig(vocab_size=len(small), attn_implementation="eager", **sizes)).to(weights),
        [],
    )
    model.register_forward_pre_hook(lambda _, args, options: masks.append(options["attention_mask"]), with_kwargs=True)
    dataset = PackedDataset(corpus, small, 32, objective="mlm", isolate="mask", mask_dtype=chosen)
    args = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, max_steps=2, bf16=bf16, save_strategy="no")
    assert math.isfinite(PackedTrainer(model=model, args=args, train_dataset=dataset).train().training_loss)
    assert masks[-1].dtype == expected and masks[-1].isfinite().all()


@needs("transformers", "5")
def test_trainer_refuses_what_it_cannot_get_right(make, monkeypatch):
    class CacheOn(TrainerCallback):
        def on_init_end(self, args, state, control, model, **others):
            model.config.use_cache = True

    make(data={"isolate": "positions"}, use_cache=True, trainer={"callbacks": [CacheOn()]}).train()
    leaking = make(data={"isolate": "positions"})
    leaking.prepare_batch = lambda batch: batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
    with pytest.raises(StreamPackError, match="see each other"):
        leaking.train()
    with pytest.raises(ValueError, match="hand-written"):
        make(data={"objective": CausalLM(shift=True)}).train()
    with pytest.raises(ValueError, match="data_collator"):
        make(trainer={"data_collator": lambda rows: rows}).train()
    monkeypatch.delattr(Trainer, "_save_rng_state")
    with pytest.raises(StreamPackError, match="no _save_rng_state"):
        make()


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_run_changes_under_each_framework(tmp_path, framework):
    files, seen = unique.Corpus(tmp_path / "data"), []
    sources = [Source(files.fill(name, 2, 150), name=name, weight=1) for name in "ab"]
    model = GPT2LMHeadModel(GPT2Config(vocab_size=unique.WORDS, n_positions=32, n_embd=8, n_layer=1, n_head=1))
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(batch), with_kwargs=True)

    def job(dataset, first_step, last_step):
        if framework == "trainer":
            options = {"max_steps": last_step, "save_steps": last_step, "per_device_train_batch_size": 2}
            args = TrainingArguments(tmp_path / "out", use_cpu=True, disable_tqdm=True, **options)
            PackedTrainer(model=model, args=args, train_dataset=dataset).train(resume_from_checkpoint=first_step > 0)
        elif framework == "accelerate":
            accelerator = Accelerator(cpu=True)
            accelerator.register_for_checkpointing(loader := accelerator.prepare(PackedLoader(dataset, 2)))
            if first_step:
                accelerator.load_state(tmp_path / "out")
            seen.extend(islice(loader, last_step - first_step))
            accelerator.save_state(tmp_path / "out")
        else:
            module, path = Recorder(), tmp_path / "saved.ckpt"
            module.on_train_batch_start = lambda batch, index: seen.append(batch)
            saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved", every_n_train_steps=last_step)
            quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
            trainer = lightning.Trainer(accelerator="cpu", max_steps=last_step, callbacks=[saver], **quiet)
            trainer.fit(module, PackedLoader(dataset, 2), ckpt_path=path if first_step else None)

    plain = unique.loader(sources[:1], batch_size=2)
    digests(plain, 5)
    rest = len(digests(unique.loader(sources, plain.state_dict(), 2, block_size=32, allow_changes=True)))
    job(unique.dataset(sources[:1]), 0, 5)
    job(unique.dataset(sources, 32, allow_changes=True), 5, 5 + rest)
    assert unique.words_of(seen) == files.words()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: ChainDataset([dataset])])
def test_accelerates_dataloader_is_refused_on_one_rank_too(corpus, small, wrap, workers):
    accelerator, dataset = Accelerator(cpu=True), PackedDataset(corpus, small, 32)
    with pytest.raises(StreamPackError, match="prepare a PackedLoader"):
        next(iter(accelerator.prepare(DataLoader(wrap(dataset), 2, num_workers=workers))))
    assert digests(accelerator.prepare(PackedLoader(dataset, 2)), 3) == digests(PackedLoader(dataset, 2), 3)


def test_the_stock_trainer_is_refused_on_one_rank_too(make):
    with pytest.raises(StreamPackError, match="PackedTrainer in place of Trainer"):
        make(Trainer).train()


def test_a_dataset_can_be_read_inside_a_loop_over_one_of_accelerates_loaders(corpus, small):
    wanted = digests(PackedDataset(corpus, small, 32), 3)
    for _ in Accelerator(cpu=True).prepare(DataLoader(range(2))):
        assert digests(PackedDataset(corpus, small, 32), 3) == wanted


class Plain(torch.nn.Module):
    """A model that takes no count of the step's targets, and gives each batch's mean."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def one_step(model, dataset, folder, kind=PackedTrainer, accumulation=4):
    """The logged loss, and the weights' change."""
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation, "optim": "sgd"}
    options |= {"learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no", "report_to": [], "use_cpu": True}
    before = [parameter.detach().clone() for parameter in model.parameters()]
    loss = kind(model, TrainingArguments(folder, max_steps=1, **options), train_dataset=dataset).train().training_loss
    return loss, [old - new.detach() for old, new in zip(before, model.parameters(), strict=True)]


@pytest.mark.parametrize("wrap", [lambda model: model, Plain], ids=["takes the count", "gives means"])
def test_the_loss_is_divided_by_the_true_number_of_targets(tmp_path, small, wrap):
    rows = [{"prompt": " a" * size, "completion": " is" * (1 + size % 40)} for size in (250, 30, 99, 15, 170, 200)]
    dataset = PackedDataset(lambda: rows, small, 96, processor=Completion(too_long="split"), shuffle=False)
    batch, model = next(iter(PackedLoader(dataset, 8))), tiny_model(small)
    counts = (batch["labels"][:, 1:] != -100).reshape(4, -1).sum(1)
    assert counts.min() == 0 < counts.sum()
    (expected := model(**batch).loss).backward()
    loss, changes = one_step(wrap(tiny_model(small)), dataset, tmp_path)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(changes, [parameter.grad for parameter in model.parameters()], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda model: model, Plain], ids=["takes the count", "gives means"])
def test_a_step_with_no_target_changes_nothing(tmp_path, small, texts, wrap):
    dataset = PackedDataset(
        lambda: texts, small, 32, processor=Function(lambda text, seed: [(text, False)], too_long="split")
    )
    loss, changes = one_step(wrap(tiny_model(small)), dataset, tmp_path)
    assert loss == 0 and not any(change.any() for change in changes)


@pytest.mark.parametrize("objective", ["mlm", "t5"])
def test_accumulation_does_not_multiply_the_loss_of_bert_or_t5(tmp_path, small_folder, corpus, objective):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small_folder, sep_token="<sep>", cls_token="<cls>")
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(20)], special_tokens=True)

    def model():
        torch.manual_seed(0)
        if objective == "t5":
            sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0}
            return transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
            )
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))

    dataset, plain = PackedDataset(corpus, tokenizer, 48, objective=objective), model()
    (expected := plain(**next(iter(PackedLoader(dataset, 8)))).loss).backward()
    loss, changes = one_step(model(), dataset, tmp_path)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(changes, [parameter.grad for parameter in plain.parameters()], rtol=1e-3, atol=1e-5)


def test_labels_are_masked_in_prepare_batch_and_compute_loss_is_told_so(tmp_path, small, corpus, caplog):
    def masked(batch):
        return {**batch, "labels": batch["labels"].masked_fill(batch["input_ids"] % 4 > 0, -100)}

    class Early(PackedTrainer):
        def prepare_batch(self, batch):
            return masked(batch)

    class Late(PackedTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            return super().compute_loss(model, masked(inputs), *arguments, **options)

    dataset = PackedDataset(corpus, small, 32)
    expected = tiny_model(small)(**masked(next(iter(PackedLoader(dataset, 8))))).loss.item()
    assert one_step(tiny_model(small), dataset, tmp_path, Early)[0] == pytest.approx(expected, rel=1e-5)
    assert "prepare_batch" not in caplog.text
    assert one_step(tiny_model(small), dataset, tmp_path, Late)[0] < expected / 2 and "prepare_batch" in caplog.text
