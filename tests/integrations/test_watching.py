"""The loss of each source, bits per byte, logs and skipped steps, in a plain loop, Trainer and Lightning."""

import csv
import math
from itertools import islice

import lightning
import pytest
import torch
from support import BERT, XLMR, digest, expected_documents, joined, needs, pretrained, source_code, tiny_model
from transformers import BertConfig, BertForMaskedLM, TrainingArguments

from streampack import CausalLM, PackedDataset, PackedLoader, Source, StateError, evaluate
from streampack.cli import main
from streampack.integrations.lightning import LogData
from streampack.integrations.trainer import PackedTrainer
from streampack.tokenization.adapter import TokenizerAdapter


def arguments(folder, **options):
    return TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **options)


@pytest.fixture
def parts(texts):
    return {"prose": [text[:300] for text in texts[:30]], "code": [text[:200] for text in source_code()[:9]]}


def mixture(parts, tokenizer, block_size=320, **options):
    sources = [Source(own.copy, name=name, weight=1) for name, own in parts.items()]
    return PackedDataset(sources, tokenizer, block_size, **options)


def plain_figures(model, tokenizer, parts):
    """Document by document. The first token is no target, and the EOS stands for no text."""
    found = {}
    for prefix, texts in [("", [*parts["prose"], *parts["code"]]), *((f"{name}_", own) for name, own in parts.items())]:
        loss = targets = loss_of_text = size = 0
        for text, ids in zip(texts, map(torch.tensor, expected_documents(tokenizer, texts)), strict=True):
            losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            loss, targets = loss + losses.sum().item(), targets + len(losses)
            loss_of_text += losses[:-1].sum().item()
            size += len(text.encode()) - len(tokenizer.decode(ids[:1]).encode())
        found |= {f"{prefix}loss": loss / targets, f"{prefix}bits_per_byte": loss_of_text / math.log(2) / size}
    return found


@pytest.mark.parametrize("options", [{"packing": "none"}, {"packing": "best-fit", "isolate": "mask"}])
def test_the_loss_of_each_source_and_bits_per_byte_equal_a_plain_computation(tmp_path, small, parts, options):
    model = tiny_model(small)
    wanted = plain_figures(model, small, parts)
    assert evaluate(model, mixture(parts, small, **options), 5) == pytest.approx(wanted, rel=1e-5) and model.training
    shifted = mixture(parts, small, objective=CausalLM(shift=True), **options)
    assert evaluate(lambda **inputs: model(**inputs).logits, shifted) == pytest.approx(wanted, rel=1e-5)
    trainer = PackedTrainer(model, arguments(tmp_path), eval_dataset=mixture(parts, small, **options))
    logged = trainer.evaluate()
    assert {name: logged[f"eval_{name}"] for name in wanted} == pytest.approx(wanted, rel=1e-5)
    apart = trainer.evaluate(trainer.eval_dataset.by_source())
    assert {name: apart[f"eval_{name}"] for name in list(wanted)[2:]} == pytest.approx(dict(list(wanted.items())[2:]))


def test_a_masked_model_gets_a_loss_for_each_source_and_no_bits_per_byte(parts, bert):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForMaskedLM(BertConfig(**sizes)).eval()
    dataset = mixture(parts, bert, 64, objective="mlm", extras=["source_ids"])
    batch = joined(PackedLoader(dataset, 8))
    owners, labels = batch.pop("source_ids"), batch.pop("labels")
    wanted = {"loss": model(**batch, labels=labels).loss.item()}
    for index, name in enumerate(parts):
        wanted[f"{name}_loss"] = model(**batch, labels=labels.masked_fill(owners != index, -100)).loss.item()
    found = evaluate(model, dataset)
    assert {name: own for name, own in found.items() if "accuracy" not in name} == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(ValueError, match="would never end"):
        evaluate(model, mixture(parts, bert, objective="mlm", epochs=None))


def test_masked_words_and_sentence_pairs_get_their_accuracy(parts, bert):
    def copier(input_ids, **others):
        """It guesses that no word was changed, and that a pair is a true one if its first word has an even id."""
        logits = torch.nn.functional.one_hot(input_ids, len(bert)).float()
        return {"prediction_logits": logits, "seq_relationship_logits": torch.eye(2)[input_ids[:, 1] % 2]}

    sentences = {name: [text.replace("\n", ". ") for text in own[:9]] for name, own in parts.items()}
    dataset = mixture(sentences, bert, 32, objective="mlm-nsp", extras=["source_ids"])
    blocks, found = joined(PackedLoader(dataset, 5, evaluation=True)), evaluate(copier, dataset, 5)
    for prefix, sources in {"": [0, 1], "prose_": [0], "code_": [1]}.items():
        rows = torch.isin(blocks["source_ids"][:, 1], torch.tensor(sources))
        ids, labels, pairs = (blocks[name][rows] for name in ("input_ids", "labels", "next_sentence_label"))
        assert found[f"{prefix}masked_accuracy"] == pytest.approx((ids == labels).sum() / (labels != -100).sum())
        assert found[f"{prefix}next_sentence_accuracy"] == pytest.approx((ids[:, 1] % 2 == pairs).double().mean())
    assert 0 < found["masked_accuracy"] < 0.3 < found["next_sentence_accuracy"] < 0.7


def test_max_batches_measures_the_same_first_batches_in_every_call(small, texts):
    model, dataset = tiny_model(small), PackedDataset(texts.copy, small, 32, epochs=None)
    wanted = model(**joined(islice(PackedLoader(dataset, 4), 3))).loss.item()
    assert [evaluate(model, dataset, 4, max_batches=3)["loss"] for _ in range(2)] == pytest.approx([wanted] * 2)


def test_max_batches_measures_every_source(small, texts):
    halves = {"a": texts[:100], "b": texts[100:]}
    sources = [Source(half.copy, name=name, weight=1) for name, half in halves.items()]
    model = tiny_model(small)
    found = evaluate(model, PackedDataset(sources, small, 32, shuffle=False), 4, max_batches=4)
    for name, half in halves.items():
        batches = islice(PackedLoader(PackedDataset(half.copy, small, 32, shuffle=False), 4), 2)
        assert found[f"{name}_loss"] == pytest.approx(model(**joined(batches)).loss.item())


@pytest.mark.parametrize("name", [BERT, XLMR])
def test_tokens_of_other_families_stand_for_the_bytes_of_their_text(name):
    text = "the quick fox 中 jumped overconfidently"
    sizes = TokenizerAdapter(pretrained(name)).token_bytes[pretrained(name)(text)["input_ids"]]
    assert sizes.sum() == len(f" {text}".encode())


class Noting(PackedTrainer):
    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        self.inputs = []

    def training_step(self, model, inputs, *rest):
        if (inputs["labels"] != -100).any():
            self.inputs.append(digest({"ids": inputs["input_ids"]}))
        return super().training_step(model, inputs, *rest)


def test_trainer_logs_the_data_and_skips_steps_once_across_requeues(tmp_path, corpus, small, small_file, capsys):
    def dataset(**options):
        return PackedDataset(Source(corpus, name="web"), small, 32, buffer_bytes=9000, **options)

    def train(checkpoint=None, skip_steps=(3, 4, 5, 8)):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 9}
        args = arguments(tmp_path / str(checkpoint), save_steps=1, logging_steps=1, **sizes)
        trainer = Noting(tiny_model(small), args, train_dataset=dataset(), skip_steps=skip_steps)
        trainer.train(checkpoint and tmp_path / "None" / f"checkpoint-{checkpoint}")
        return trainer

    batches = list(islice(PackedLoader(marked := dataset(extras=["document_ids"]), 2), 26))
    # Steps 3 to 5 of the data are left out. The 8th step of training would then be the 11th of the data.
    kept = [batch for number, batch in enumerate(batches) if number // 2 + 1 not in (3, 4, 5, 11)]
    wanted, whole = [digest({"ids": batch["input_ids"]}) for batch in kept], train()
    assert whole.inputs == wanted
    for step in (2, 3, 4, 7, 8):
        assert train(step).inputs == wanted[2 * step :]
    with pytest.raises(StateError, match="Resume from a checkpoint before it"):
        train(4, skip_steps=[2])
    logs = [entry for entry in whole.state.log_history if "loss" in entry]
    assert [entry["data/web/tokens"] for entry in logs[:2]] == pytest.approx([128, 256], abs=2)
    assert 0 < logs[0]["data/web/epochs"] < logs[-1]["data/web/epochs"] and logs[-1]["data/padding"] == 0
    assert logs[-1]["data/wait_seconds"] > 0
    capsys.readouterr()
    last = str(tmp_path / "None" / "checkpoint-9")
    assert main(["peek", corpus, "--tokenizer", small_file, "--state", last, "--step", "4"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("=== Block") == 4
    for where in map(marked.locate, torch.cat([batch["document_ids"] for batch in kept[6:8]]).unique()):
        assert f"{where.file}, line {where.row + 1} " in shown


@pytest.mark.parametrize("first", [-1, 1])
def test_skipped_steps_go_on_into_the_next_pass(tmp_path, texts, small, first):
    loader = PackedLoader(PackedDataset(texts[:4].copy, small, 32), 2)
    passes = [[digest({"ids": batch["input_ids"]}) for batch in loader] for _ in range(3)]
    steps, length = [own[at : at + 3] for own in passes for at in range(0, len(own), 3)], -(-len(passes[0]) // 3)
    args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=length + 2)
    skipped = range(length + first, length + first + 4)
    trainer = Noting(tiny_model(small), args, train_dataset=loader.dataset, skip_steps=skipped)
    trainer.train()
    kept = [step for number, step in enumerate(steps, 1) if number not in skipped][: length + 2]
    assert trainer.inputs == [batch for step in kept for batch in step] and len(passes[0]) % 3


@needs("transformers", "5")
def test_peek_follows_a_change_of_the_batch_size(tmp_path, corpus, small, small_file, capsys):
    for size, steps in ((2, 3), (5, 6)):
        args = arguments(tmp_path, per_device_train_batch_size=size, max_steps=steps)
        trainer = PackedTrainer(tiny_model(small), args, train_dataset=PackedDataset(corpus, small, 32))
        trainer.train(resume_from_checkpoint=steps > 3)
    blocks = list(islice(marked := PackedDataset(corpus, small, 32, extras=["document_ids"]), 21))
    for step, wanted in ((2, blocks[2:4]), (5, blocks[11:16])):
        capsys.readouterr()
        main(["peek", corpus, "--tokenizer", small_file, "--state", f"{tmp_path}/checkpoint-6", "--step", str(step)])
        for shown, block in zip(capsys.readouterr().out.split("=== Block")[1:], wanted, strict=True):
            where = marked.locate(block["document_ids"][0])
            assert f"{where.file}, line {where.row + 1} " in shown


def test_lightning_logs_the_data_through_its_own_logger(tmp_path, parts, small):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.weight.sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module, logger = Module(), lightning.pytorch.loggers.CSVLogger(tmp_path)
    module.weight = torch.nn.Parameter(torch.zeros(1))
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_steps": 6, "log_every_n_steps": 2, "accumulate_grad_batches": 2, "callbacks": [LogData()]}
    trainer = lightning.Trainer(accelerator="cpu", logger=logger, **options, **quiet)
    trainer.fit(module, PackedLoader(mixture(parts, small, 32, epochs=None), 2))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    ours = [row for row in rows if row["data/padding"]]
    assert [row["step"] for row in ours] == [row["step"] for row in rows if row["loss"]] == ["1", "3", "5"]
    tokens = [float(row["data/prose/tokens"]) + float(row["data/code/tokens"]) for row in ours]
    assert tokens == pytest.approx([256, 512, 768], abs=4)
