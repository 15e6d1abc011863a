"""Batches for a compiled model: shapes that never change, and the masks for flash attention and FlexAttention."""

import pickle
import re
import tracemalloc
from contextlib import nullcontext
from itertools import islice, pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import T5, digests, documents, needs, pretrained
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import DataLoader

from streampack import CausalLM, PackedDataset, PackedLoader, PackedTrainer, StreamPackError
from streampack.runtime.device import Copier
from streampack.runtime.flex import DocumentMask

TEXTS = documents(40, lines=2)
TINY = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def reverse(ids, seed):
    return {"input_ids": ids, "labels": ids.flip(0)}


def cases():
    objectives = ["clm", CausalLM(shift=True), "mlm", "mlm-nsp", "t5", "tokens", reverse]
    for objective, isolate in product(objectives, [None, "positions", "flash", "flex", "mask"]):
        if not (isolate and objective in ("mlm-nsp", "t5")) and not (
            objective is reverse and isolate in ("flex", "mask")
        ):
            yield objective, isolate


@pytest.mark.parametrize(("objective", "isolate"), list(cases()))
def test_one_compilation_serves_a_whole_epoch(small, bert, objective, isolate):
    def step(batch):
        mask, zero = batch.get("attention_mask"), batch["input_ids"][0, :1] * 0
        if isolate == "flex":
            return mask.mask_mod(zero, zero, zero, zero) + sum(each.sum() for each in mask.as_tuple()[2:10])
        return sum(own.sum() if torch.is_tensor(own) else own for own in batch.values())

    tokenizer = {"mlm": bert, "mlm-nsp": bert, "t5": pretrained(T5)}.get(objective, small)
    graphs, texts = [], [text.replace("\n", ". ") for text in TEXTS]
    torch.compiler.reset()
    compiled = torch.compile(
        step, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False, fullgraph=True
    )
    for packing in ["concat"] if objective == "mlm-nsp" else ["concat", "best-fit", "none"]:
        options = {"objective": objective, "isolate": isolate, "packing": packing, "engine": "tokenizers"}
        loader = PackedLoader(PackedDataset(texts.copy, tokenizer, 64, buffer_bytes=3000, **options), 7)
        assert len([compiled(batch) for batch in loader]) > 3 and loader.stats.padding
    assert len(graphs) == 1


@needs("transformers", "5")
def test_a_compiled_transformers_model_compiles_once(small):
    graphs, loader = [], PackedLoader(PackedDataset(TEXTS.copy, small, 64, isolate="positions"), 7)
    torch.compiler.reset()
    model = torch.compile(llama(small, "sdpa"), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    counts = [model(**batch).loss.isfinite() and len(graphs) for batch in loader]
    assert len(counts) > 5 and set(counts) == {counts[0]} and counts[0] > 0


def test_the_last_batch_is_filled_up_and_a_resume_gives_it_again(small):
    def loader(size):
        return PackedLoader(PackedDataset(TEXTS.copy, small, 64, lanes=3, buffer_bytes=2000), size)

    blocks = len(list(loader(1)))
    next(first := loader(blocks - 2))
    (second := loader(blocks - 2)).load_state_dict(first.state_dict())
    (last,) = first
    assert (last["labels"] != -100).any(1).tolist() == [True] * 2 + [False] * (blocks - 4)
    assert digests(second) == digests([last])


def documents_in(batch):
    """The edges in the flattened batch, by the extra `document_ids`. Padding counts as part of the last one."""
    ids = batch["document_ids"]
    is_start = torch.nn.functional.pad((ids[:, 1:] != ids[:, :-1]) & (ids[:, 1:] >= 0), (1, 0), value=True)
    return [*is_start.flatten().nonzero().flatten().tolist(), ids.numel()]


def test_boundaries_are_padded_with_empty_documents_and_grow_rather_than_merge(small, caplog):
    def batches(texts, **options):
        dataset = PackedDataset(texts.copy, small, 128, isolate="flash", extras=["document_ids"], **options)
        found = list(PackedLoader(dataset, 4))
        for batch in found:
            edges, expected = batch["cu_seq_lens_q"], documents_in(batch)
            assert edges.dtype == torch.int32 and batch["max_length_q"] == batch["max_length_k"] == 128
            assert edges.tolist() == expected + [512] * (len(edges) - len(expected))
        return {len(batch["cu_seq_lens_k"]) for batch in found}

    assert batches(TEXTS) == {41} and not caplog.text
    mixed = [*TEXTS, *(f"w{number}" for number in range(500))]
    assert batches(mixed, shuffle=False) == {41, 161}
    room = int(re.search(r"max_documents=(\d+)", caplog.text)[1])
    assert batches(mixed, shuffle=False, max_documents=room) == {4 * room + 1}


def dense(mask):
    rows, _, queries, keys = mask.shape
    return create_mask(mask.mask_mod, rows, 1, queries, keys, "cpu")


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(("length", "ranks"), [(100, 1), (1024, 1), (1100, 1), (2048, 2), (1500, 3)])
def test_the_tiles_are_those_that_torch_finds_in_the_full_mask(is_causal, length, ranks):
    rng = np.random.default_rng(length)
    numbers = np.cumsum(rng.random((3, length)) < np.array([[0], [0.002], [0.02]]), axis=1, dtype=np.int32)
    pieces = np.arange(length).reshape(2 * ranks, -1)
    keys = np.concatenate([pieces[[rank, -1 - rank]].ravel() for rank in range(ranks)])
    queries, mask = keys[: length // ranks], DocumentMask.of(numbers, is_causal)
    mask = mask.for_part(queries, keys) if ranks > 1 else mask
    seen = (numbers[:, queries, None] == numbers[:, None, keys]) & (queries[:, None] >= keys if is_causal else True)
    seen = torch.from_numpy(seen)
    assert dense(pickle.loads(pickle.dumps(mask)))[:, 0].equal(seen)
    expected = create_block_mask(lambda row, head, q, k: seen[row, q, k], 3, 1, len(queries), length, "cpu")

    def tiles(own, kind):
        counts, indices = getattr(own, f"{kind}_num_blocks"), getattr(own, f"{kind}_indices")
        assert indices.is_contiguous() and counts.dtype == indices.dtype == torch.int32
        is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
        return torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)

    for side in ("kv", "q"):
        assert tiles(mask, f"full_{side}").equal(tiles(expected, f"full_{side}"))
        # A tile with the end of a rank's head and the start of its tail may be listed in vain.
        found, wanted = tiles(mask, side), tiles(expected, side)
        assert found.equal(wanted) or (length % (256 * ranks) and ranks > 1 and not (wanted & ~found).any())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_flex_attention_gives_what_each_document_gives_alone(small, bert, objective):
    tokenizer = bert if objective == "mlm" else small
    dataset = PackedDataset(TEXTS.copy, tokenizer, 200, isolate="flex", objective=objective, engine="tokenizers")
    *_, batch = PackedLoader(dataset, 3)
    query, key, value = torch.randn(3, 3, 2, 200, 16, generator=torch.Generator().manual_seed(0))
    found = flex_attention(query, key, value, block_mask=batch["attention_mask"])
    for row, positions in enumerate(batch["position_ids"]):
        for start, end in pairwise([*(positions == 0).nonzero().flatten().tolist(), 200]):
            parts = (each[row, :, start:end] for each in (query, key, value))
            alone = scaled_dot_product_attention(*parts, is_causal=objective == "clm")
            torch.testing.assert_close(found[row, :, start:end], alone, atol=1e-5, rtol=1e-4)


def llama(tokenizer, attention, kind=transformers.LlamaConfig, **options):
    torch.manual_seed(0)
    config = kind(vocab_size=len(tokenizer), num_key_value_heads=2, initializer_range=0.5, **TINY, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@needs("transformers", "5")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_transformers_model_takes_the_mask_as_it_is(small, tmp_path, monkeypatch):
    # Compiling the kernel for a CPU takes most of a minute. `make test-gpu` runs the compiled one.
    monkeypatch.setattr(
        "transformers.integrations.flex_attention.WrappedFlexAttention", lambda training: lambda: flex_attention
    )

    def dataset(isolate):
        return PackedDataset(TEXTS[:9].copy, small, 160, isolate=isolate)

    with torch.no_grad():
        flex = llama(small, "flex_attention")(**next(PackedLoader(dataset("flex"), 2)))
        masked = llama(small, "sdpa")(**next(PackedLoader(dataset("mask"), 2)))
    torch.testing.assert_close(flex.logits, masked.logits, atol=1e-4, rtol=1e-4)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True)
    flex, masked = (
        PackedTrainer(llama(small, attention), arguments).evaluate(dataset(isolate))["eval_loss"]
        for attention, isolate in (("flex_attention", "flex"), ("sdpa", "mask"))
    )
    assert flex == pytest.approx(masked, rel=1e-5)


@needs("transformers", "5")
def test_what_cannot_take_the_mask_is_refused(small, tmp_path):
    dataset = PackedDataset(TEXTS.copy, small, 64, isolate="flex")
    with pytest.raises(StreamPackError, match="attn_implementation='flex_attention'"):
        llama(small, "sdpa")(**next(PackedLoader(dataset, 2)))
    sliding = llama(small, "flex_attention", transformers.MistralConfig, sliding_window=16)
    with pytest.raises(StreamPackError, match="sliding window"):
        PackedTrainer(sliding, transformers.TrainingArguments(tmp_path, use_cpu=True), train_dataset=dataset).train()
    with pytest.raises(StreamPackError, match="Use PackedLoader"):
        next(iter(DataLoader(dataset, 2)))


def test_a_block_of_131072_tokens_has_a_small_mask(small):
    texts = documents(700)
    with pytest.raises(ValueError, match=r"64 GB.*isolate='flex'"):
        PackedDataset(texts.copy, small, 131_072, isolate="mask")
    loader = PackedLoader(PackedDataset(texts.copy, small, 131_072, isolate="flex"), 1)
    tracemalloc.start()
    try:
        batch, (_, peak) = next(loader), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert batch["attention_mask"].shape == (1, 1, 131_072, 131_072) and (batch["position_ids"] == 0).sum() > 300
    assert 16 << 20 < peak < 100e6


def test_the_mask_takes_its_documents_to_the_device(small):
    batch = next(PackedLoader(PackedDataset(TEXTS.copy, small, 64, isolate="flex"), 2, device="meta"))
    mask, zero = batch["attention_mask"], torch.zeros(1, dtype=torch.int64, device="meta")
    assert mask.kv_indices.is_meta and mask.mask_mod(zero, zero, zero, zero).is_meta and batch["labels"].is_meta


def test_copying_ahead_changes_neither_the_batches_nor_the_states(small, monkeypatch):
    """The order of the calls, with a stand-in for CUDA's streams. `make test-gpu` has the real ones."""

    def run(device):
        dataset = PackedDataset(TEXTS.copy, small, 64, lanes=2, buffer_bytes=3000, isolate="flash")
        loader = PackedLoader(dataset, 3, device=device)
        return [(digests([batch]), loader.state_dict(), loader.stats.tokens) for batch in islice(loader, 99)]

    expected, log = run(None), []
    stream = SimpleNamespace(device="cuda", record_event=lambda: log.append("copied") or "event")
    stream.wait_event = lambda event: log.append("used")
    monkeypatch.setattr("streampack.runtime.consumer._RENDERED_VALUES", 1)
    monkeypatch.setattr(Copier, "_stream", stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    for method in ("pin_memory", "to", "record_stream"):
        monkeypatch.setattr(torch.Tensor, method, lambda tensor, *arguments, **options: tensor)
    assert run("cuda") == expected and log[:5] == ["copied", "copied", "used", "copied", "used"]
