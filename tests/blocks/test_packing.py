"""Best-fit, one document a block, and isolation in real models."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from block_support import without_filler
from hypothesis import given
from hypothesis import strategies as st
from support import (
    documents,
    expected_documents,
    expected_stream,
    joined,
    needs,
    prose,
    real_tokens,
    source_code,
)
from torch.utils.data import DataLoader

from streampack import CausalLM, PackedDataset, PackedLoader, Source, StreamPackError
from streampack._util import arrays
from streampack.integrations.isolation import check_isolation

SHORT = [" ".join(line.split()[: 1 + number % 7]) for number, line in enumerate(prose()[:60])]


def segments(blocks, first_position=0):
    """Row, start and end of every stretch that the positions mark."""
    for row, positions in enumerate(blocks["position_ids"]):
        starts = (positions == first_position).nonzero().flatten().tolist()
        yield from ((row, start, end) for start, end in zip(starts, [*starts[1:], len(positions)], strict=True))


def plain_best_fit(lengths, size):
    bins = []
    for length in sorted(lengths, reverse=True):
        fitting = [index for index, used in enumerate(bins) if used + length <= size]
        if fitting:
            bins[max(fitting, key=bins.__getitem__)] += length
        else:
            bins.append(length)
    return sorted(bins)


@given(size=st.integers(4, 900), seed=st.integers(0, 50))
def test_best_fit_is_best_fit_decreasing_and_cuts_only_what_cannot_fit(small, size, seed):
    texts = documents(40, seed)
    dataset = PackedDataset(
        lambda: texts, small, size, packing="best-fit", isolate="positions", extras=["document_ids"]
    )
    blocks = joined(PackedLoader(dataset, 64))
    blocks = {name: values[blocks["document_ids"][:, 0] >= 0] for name, values in blocks.items()}  # without filler
    is_real = blocks["document_ids"] >= 0
    found = [blocks["input_ids"][row, a:b][is_real[row, a:b]].tolist() for row, a, b in segments(blocks)]
    whole = expected_documents(small, texts)
    expected = [list(ids[start : start + size]) for ids in whole for start in range(0, len(ids), size)]
    assert sorted(found) == sorted(expected)
    assert sorted(is_real.sum(1).tolist()) == plain_best_fit(map(len, expected), size)


@pytest.mark.parametrize("size", [512, 8192])
def test_best_fit_pads_little(gpt2, size):
    texts = source_code() + documents(4000, lines=12)
    loader = PackedLoader(PackedDataset(lambda: texts, gpt2, size, packing="best-fit"), 16_384 // size)
    assert sum(batch["labels"].numel() for batch in loader) == loader.stats.tokens + loader.stats.padding
    assert loader.stats.padding < 0.005 * loader.stats.tokens


def test_none_gives_each_document_its_own_blocks(corpus, texts, small):
    blocks = joined(PackedLoader(PackedDataset(corpus, small, 50, packing="none", shuffle=False, buffer_bytes=9000), 8))
    found = [[label for label in row if label != -100] for row in blocks["labels"].tolist() if row[0] != -100]
    assert found == [
        list(ids[at : at + 50]) for ids in expected_documents(small, texts) for at in range(0, len(ids), 50)
    ]


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_document_of_a_hundred_blocks_is_kept(small, packing):
    texts = ["short", " ".join(prose()[:200]), "last"]
    found = real_tokens(PackedLoader(PackedDataset(lambda: texts, small, 32, packing=packing), 8))
    assert len(found) > 3200 and sorted(found) == sorted(expected_stream(small, texts))


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
@pytest.mark.parametrize("shift", [False, True])
def test_isolation_follows_lengths_and_no_target_crosses(small, texts, packing, shift):
    rows = [*texts[:80], f"a literal {small.eos_token} inside"]
    options = {"packing": packing, "objective": CausalLM(shift), "extras": ["document_ids"], "buffer_bytes": 3000}
    loader = PackedLoader(
        PackedDataset(Source(lambda: rows, special_tokens="parse"), small, 48, isolate="positions", **options), 8
    )
    blocks = joined(loader)
    owners, positions = blocks["document_ids"], blocks["position_ids"]
    is_new = torch.ones_like(owners, dtype=torch.bool)
    is_new[:, 1:] = (owners[:, 1:] != owners[:, :-1]) & (owners[:, 1:] >= 0)
    assert torch.equal(positions == 0, is_new)
    assert (positions.diff()[~is_new[:, 1:]] == 1).all()
    assert "attention_mask" not in blocks
    if shift:
        has_target = blocks["shift_labels"] != -100
        pairs = zip(blocks["input_ids"][has_target].tolist(), blocks["shift_labels"][has_target].tolist(), strict=True)
        expected = [pair for ids in expected_documents(small, rows) for pair in pairwise(ids)]
        assert sorted(pairs) == sorted(expected)
    else:
        has_target = blocks["labels"] != -100
        assert torch.equal(has_target, ~is_new & (owners >= 0))
    assert loader.stats.targets == has_target.sum()


def test_pieces_of_a_file_are_a_boundary_only_where_shuffling_parts_them(tmp_path, small):
    (tmp_path / "a.txt").write_bytes("\n".join(prose() * 3).encode())

    def inner_boundaries(**options):
        dataset = PackedDataset(tmp_path, small, 1000, isolate="positions", **options)
        return (joined(PackedLoader(dataset, 64))["position_ids"][:, 1:] == 0).sum()

    assert inner_boundaries(shuffle=False, buffer_bytes=100_000) == 0
    assert inner_boundaries(shuffle=True) > 5


def test_flash_describes_the_flattened_batch(corpus, small):
    batch = next(iter(PackedLoader(PackedDataset(corpus, small, 300, isolate="flash", first_position=2), 3)))
    spans = [(row * 300 + start, row * 300 + end) for row, start, end in segments(batch, 2)]
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    empty = [900] * (len(batch["cu_seq_lens_q"]) - 1 - len(spans))  # sequences that keep the shape fixed
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, *(end for _, end in spans), *empty]
    assert batch["max_length_q"] == batch["max_length_k"] == 300 >= max(end - start for start, end in spans)


def model_of(kind, tokenizer, attention="sdpa", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    auto = transformers.AutoModelForCausalLM if kind in ("gpt2", "llama") else transformers.AutoModelForMaskedLM
    return auto.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize(
    "kind", ["gpt2", "llama", *(pytest.param(kind, marks=needs("transformers", "5")) for kind in ("bert", "roberta"))]
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("isolate", ["positions", "mask"])
def test_packed_logits_are_each_documents_own(small, kind, attention, isolate):
    model, first = model_of(kind, small, attention, initializer_range=0.3), 2 * (kind == "roberta")
    objective = "clm" if kind in ("gpt2", "llama") else "mlm"
    dataset = PackedDataset(lambda: SHORT[:12], small, 40, objective=objective, isolate=isolate, first_position=first)
    check_isolation(model, dataset)
    batch = next(iter(DataLoader(dataset, 64)))
    with torch.no_grad():
        packed = model(**batch)
        spans = list(segments(batch, first))
        assert len(spans) > 2 * len(batch["input_ids"]) and packed.loss.isfinite()
        for row, start, end in spans:
            ids = batch["input_ids"][row : row + 1, start:end]
            own = model(input_ids=ids, position_ids=torch.arange(first, first + end - start)[None]).logits[0]
            torch.testing.assert_close(packed.logits[row, start:end], own, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "config", "options", "message"),
    [
        ("roberta", {}, {"isolate": "mask", "objective": "mlm"}, "first_position=2"),
        ("modernbert", {}, {"isolate": "positions", "objective": "mlm"}, "see each other"),
        ("modernbert", {}, {"isolate": "mask", "objective": "mlm"}, "sliding window"),
    ],
)
def test_forms_that_would_leak_are_refused(small, kind, config, options, message):
    with pytest.raises(StreamPackError, match=message):
        check_isolation(model_of(kind, small, **config), PackedDataset(lambda: SHORT, small, 256, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@needs("transformers", "5")
def test_the_mask_takes_the_models_type(small, dtype):
    def make(**options):
        return PackedDataset(lambda: SHORT[:12], small, 40, objective="mlm", isolate="mask", **options)

    model = model_of("bert", small, "eager").to(dtype)
    usual, batch = (next(iter(DataLoader(dataset, 64))) for dataset in (make(), make(mask_dtype=dtype)))
    mask = batch["attention_mask"]
    assert mask.dtype == dtype and mask.unique().tolist() == [torch.finfo(dtype).min, 0]
    assert torch.equal(mask == 0, usual["attention_mask"] == 0) and model(**usual).loss.isfinite()
    assert model(**usual).loss == model(**batch).loss


def test_line_by_line_masked_blocks_are_what_the_tokenizer_makes(bert):
    dataset = PackedDataset(lambda: SHORT, bert, 32, objective="mlm", packing="none", shuffle=False)
    blocks, expected = without_filler(PackedLoader(dataset, 8)), bert(SHORT, padding="max_length", max_length=32)
    assert (
        torch.where(blocks["labels"] == -100, blocks["input_ids"], blocks["labels"]).tolist() == expected["input_ids"]
    )
    assert blocks["attention_mask"].tolist() == expected["attention_mask"]


def test_masked_best_fit_keeps_what_just_fits(bert):
    texts = ["a b c d e f", "g h", "i j k", "l m n o p q r s"]
    blocks = without_filler(PackedLoader(PackedDataset(lambda: texts, bert, 8, objective="mlm", packing="best-fit"), 8))
    rows = torch.where(blocks["labels"] == -100, blocks["input_ids"], blocks["labels"]).tolist()
    found = sorted(tuple(sorted(bert.decode(row[1:]).replace("[PAD]", "").split("[SEP]"))) for row in rows)
    assert all(row[0] == bert.cls_token_id for row in rows) and len(rows) == 4
    assert sorted(part.strip() for row in found for part in row if part.strip()) == [
        *sorted(texts[:3]),
        "l m n o p q",
        "r s",
    ]


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    def filled(value):
        values = arrays.empty((1 << 20, 2), np.int32)
        values[:] = value
        return values

    views = [torch.from_numpy(filled(0)[5:].ravel()), filled(1).data, filled(2).T[1]]
    addresses = {filled(3).ctypes.data for _ in range(5)}
    assert [np.unique(np.asarray(view)).tolist() for view in views] == [[0], [1], [2]]
    assert len(addresses) == 1 and (arrays.empty((1 << 20, 2), np.int32) == 3).all()
