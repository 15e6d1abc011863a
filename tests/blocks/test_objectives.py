"""Span corruption, blocks with no labels, an objective of one's own, and no separator."""

import copy
import math
from collections import Counter
from itertools import groupby, islice

import pytest
import torch
from block_support import without_filler
from support import T5, assert_resumes, digests, expected_stream, ids_of, joined, pretrained, stream_of
from transformers import T5Config, T5ForConditionalGeneration

from streampack import PackedDataset, PackedLoader, SpanCorruption, StreamPackError, guard_loss


@pytest.fixture(scope="module")
def t5():
    return pretrained(T5)


def restored(tokenizer, block):
    """The text, and whether each of its tokens was noise."""
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{n}>" for n in range(100)])
    *inputs, end = block["input_ids"][block["attention_mask"] == 1].tolist()
    *targets, other_end = block["labels"][block["labels"] != -100].tolist()
    assert end == other_end == tokenizer.eos_token_id
    spans = {}
    for id in targets:
        if id in sentinels:
            spans[id] = []
        else:
            spans[list(spans)[-1]].append(id)
    assert list(spans) == [id for id in inputs if id in sentinels] == sentinels[: len(spans)] and all(spans.values())
    return [(each, id in spans) for id in inputs for each in spans.get(id, [id])]


@pytest.mark.parametrize(("size", "text", "targets"), [(128, 141, 29), (512, 568, 114), (1024, 1137, 229)])
def test_the_counts_are_the_originals_and_undoing_gives_the_text(t5, corpus, texts, size, text, targets):
    loader = PackedLoader(PackedDataset(corpus, t5, size, objective="t5", shuffle=False, buffer_bytes=20_000), 4)
    batch = without_filler(loader)
    assert (batch["input_ids"].shape[1], batch["labels"].shape[1]) == (size, targets)
    blocks = [
        restored(t5, {name: values[row] for name, values in batch.items()}) for row in range(len(batch["labels"]))
    ]
    assert [id for block in blocks for id, _ in block] == expected_stream(t5, texts)
    assert {len(block) for block in blocks[:-1]} == {text} and batch["attention_mask"][:-1].all()
    for block in blocks:
        noise = round(0.15 * len(block))
        runs = [is_noise for is_noise, _ in groupby(is_noise for _, is_noise in block)]
        assert sum(is_noise for _, is_noise in block) == noise and runs == [False, True] * max(1, round(noise / 3))
    assert (loader.stats.targets, loader.stats.tokens) == (
        (batch["labels"] != -100).sum(),
        batch["attention_mask"].sum(),
    )
    assert loader.dataset.estimate(full=True).blocks == len(blocks)


def test_every_placing_of_the_spans_is_equally_likely(t5):
    dataset = PackedDataset(lambda: ["a " * 9000], t5, 9, objective=SpanCorruption(0.4, 2), epochs=None)
    counts = Counter(tuple(is_noise for _, is_noise in restored(t5, block)) for block in islice(dataset, 6000))
    # Of 10 tokens, 4 are noise in 2 spans: 3 ways to cut the noise, and 5 to cut the rest.
    assert len(counts) == 15 and sum((count - 400) ** 2 / 400 for count in counts.values()) < 36


@pytest.mark.parametrize("packing", ["best-fit", "none"])
def test_short_blocks_and_no_separator(t5, texts, packing):
    rows = ["a", "word", "two words", *texts[:40]]
    dataset = PackedDataset(lambda: rows, t5, 64, objective=SpanCorruption(0.5, 4), packing=packing, separator=False)
    found = Counter(id for block in dataset for id, _ in restored(t5, block))
    assert found == Counter(id for ids in ids_of(t5, rows) for id in ids)


def test_spans_resume_differ_by_epoch_and_go_straight_into_the_model(t5, corpus):
    def loader(**options):
        return PackedLoader(PackedDataset(corpus, t5, 64, objective="t5", buffer_bytes=20_000, **options), 8)

    assert_resumes(loader, every=19, following=2)
    passes = loader(shuffle=False)
    assert not set(digests(passes)) & set(digests(passes))
    model = T5ForConditionalGeneration(
        T5Config(d_model=16, d_ff=16, num_layers=1, num_heads=1, decoder_start_token_id=0)
    )
    assert math.isfinite(model(**next(iter(loader()))).loss.item())
    (batch,) = PackedLoader(PackedDataset(lambda: ["word"], t5, 64, objective="t5", rank=0, world_size=2, lanes=1), 2)
    filler = {name: values[1:] for name, values in batch.items()}
    guard_loss(model(**filler).loss, filler).backward()
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.grad is not None)


def test_too_few_sentinels_and_the_remedy(t5, corpus):
    tokenizer = copy.deepcopy(t5)
    with pytest.raises(ValueError, match=r"114 sentinels, and the tokenizer has 100.*range\(114\)"):
        PackedDataset(corpus, tokenizer, 2048, objective="t5")
    tokenizer.add_tokens([f"<extra_id_{n}>" for n in range(114)], special_tokens=True)
    labels = next(iter(PackedDataset(corpus, tokenizer, 2048, objective="t5")))["labels"]
    assert len(labels) == 456 and tokenizer.convert_tokens_to_ids("<extra_id_113>") in labels


def test_tokens_have_no_labels(corpus, texts, small, bert):
    batch = without_filler(PackedLoader(PackedDataset(corpus, small, 64, objective="tokens", shuffle=False), 8))
    assert set(batch) == {"input_ids", "attention_mask"}
    assert batch["input_ids"][batch["attention_mask"] == 1].tolist() == expected_stream(small, texts)
    (block,) = PackedDataset(lambda: ["one", "two"], bert, 8, objective="tokens", shuffle=False)
    assert bert.decode(block["input_ids"]) == "[CLS] one [SEP] two [SEP] [PAD] [PAD] [PAD]"


def test_a_function_makes_each_blocks_inputs(corpus, texts, small):
    def flipped(token_ids, seed):
        noise = torch.rand(len(token_ids), generator=torch.Generator().manual_seed(seed))
        return {"input_ids": token_ids, "labels": token_ids.flip(0).tolist(), "noise": noise, "seed": seed}

    def loader(**options):
        return PackedLoader(PackedDataset(corpus, small, 64, objective=flipped, buffer_bytes=9000, **options), 8)

    batch = joined(unshuffled := loader(shuffle=False, epochs=2))
    batch = {name: values[(batch["labels"] != -100).any(1)] for name, values in batch.items()}  # without filler
    is_real = batch["labels"] != -100
    assert batch["input_ids"][is_real].tolist() == expected_stream(small, texts) * 2 and not is_real.all()
    assert batch["labels"][:-1].equal(batch["input_ids"][:-1].flip(1)) and unshuffled.stats.targets == is_real.sum()
    assert batch["noise"].dtype == torch.float32 and len(batch["seed"].unique()) == len(batch["seed"])
    assert_resumes(loader, every=31, following=2)
    (with_filler,) = PackedLoader(
        PackedDataset(lambda: ["a"], small, 64, objective=flipped, rank=0, world_size=2, lanes=1), 2
    )
    assert (with_filler["labels"] != -100).sum(1).tolist() == [2, 0]


def test_boolean_labels_are_padded_with_ignored(small):
    (block,) = PackedDataset(lambda: ["a"], small, 8, objective=lambda ids, seed: {"labels": ids >= 0})
    assert block["labels"].tolist() == [1] * 2 + [-100] * 6


def test_a_function_whose_shapes_vary_is_told_so(corpus, small):
    with pytest.raises(StreamPackError, match="same keys and shapes"):
        list(PackedDataset(corpus, small, 64, objective=lambda ids, seed: {"labels": ids[: 1 + seed % 9]}))


def test_separator_false_means_none(corpus, texts, small, bert):
    assert stream_of(corpus, small, separator=False) == [id for ids in ids_of(small, texts) for id in ids]
    (block,) = PackedDataset(lambda: ["one", "two"], bert, 5, objective="tokens", separator=False, shuffle=False)
    assert bert.decode(block["input_ids"]) == "[CLS] one two [SEP] [PAD]"
    with pytest.raises(ValueError, match="separator must be a string, a whole number"):
        PackedDataset(corpus, small, separator=True)
