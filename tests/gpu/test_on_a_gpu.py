"""What only a GPU can show. `make test-gpu` runs these, and then the benchmark of a step's time."""

import os
import signal
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import transformers
from forked import run_ranks
from support import digests, documents
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from streampack import PackedDataset, PackedLoader, Preemption

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA GPU")]


def loader(tokenizer, device="cuda", **options):
    return PackedLoader(PackedDataset(documents(200).copy, tokenizer, 512, **options), 3, device=device)


def by_flex(batch, inputs, is_causal):
    return torch.compile(flex_attention, dynamic=False)(*inputs, block_mask=batch["attention_mask"])


def by_mask(batch, inputs, is_causal):
    return scaled_dot_product_attention(*inputs, attn_mask=batch["attention_mask"])


def flattened(attend):
    def by_edges(batch, inputs, is_causal):
        flat = [each.transpose(1, 2).flatten(0, 1).contiguous() for each in inputs]
        bounds = [batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        return attend([*flat, *bounds], is_causal).unflatten(0, (len(inputs[0]), -1)).transpose(1, 2)

    return by_edges


def varlen(arguments, is_causal):
    attend = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    return attend(*arguments, window_size=(-1, 0 if is_causal else -1))


def flash(arguments, is_causal):
    return pytest.importorskip("flash_attn").flash_attn_varlen_func(*arguments, causal=is_causal)


@pytest.mark.parametrize("objective", ["clm", "mlm"])
@pytest.mark.parametrize(
    ("isolate", "attend"),
    [("flex", by_flex), ("mask", by_mask), ("flash", flattened(varlen)), ("flash", flattened(flash))],
    ids=["FlexAttention", "a bf16 mask", "varlen_attn", "flash-attn"],
)
def test_real_kernels_give_each_document_what_it_gets_alone(small, bert, objective, isolate, attend):
    options = {"objective": objective, "isolate": isolate, "mask_dtype": torch.bfloat16}
    first, *_, last = loader(bert if objective == "mlm" else small, **options)
    for batch in (first, last):
        torch.manual_seed(0)
        inputs = [torch.randn(3, 2, 512, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
        found, rows = attend(batch, inputs, objective == "clm"), []
        for row, positions in enumerate(batch["position_ids"]):
            edges = pairwise([*(positions == 0).nonzero().flatten().tolist(), 512])
            parts = ([each[row, :, start:end].float() for each in inputs] for start, end in edges)
            rows.append(
                torch.cat([scaled_dot_product_attention(*own, is_causal=objective == "clm") for own in parts], 1)
            )
        results = [(each.float(), *torch.autograd.grad(each.sum(), inputs)) for each in (found, torch.stack(rows))]
        torch.testing.assert_close(*results, atol=0.06, rtol=0.03)


def test_a_transformers_model_learns_the_same_with_flex_as_with_a_full_mask(small):
    results = []
    for attention, isolate in (("flex_attention", "flex"), ("sdpa", "mask")):
        torch.manual_seed(0)
        sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=len(small), **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).cuda()
        (loss := model(**next(loader(small, isolate=isolate))).loss).backward()
        results.append([loss, *(own.grad for own in model.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-2)


def test_batches_arrive_whole_while_the_gpu_is_busy_and_the_cpu_never_waits(small):
    weight, batches = torch.eye(4096, device="cuda"), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Preemption() as preemption:
            for batch in loader(small, isolate="positions"):
                weight = weight @ weight  # so that the copies below run long after the batch has been dropped
                batches.append({name: own.clone() for name, own in batch.items()})
                assert not preemption.should_stop()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batches[0]["labels"].is_cuda and digests(batches) == digests(loader(small, None, isolate="positions"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two CUDA GPUs")
def test_ranks_on_nccl_stop_together_and_never_wait_for_their_gpus():
    run_ranks(2, __file__)


def stop_on_nccl():
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    total = torch.zeros(1, device="cuda")
    with Preemption() as preemption:
        preemption.should_stop()
        torch.cuda.set_sync_debug_mode("error")
        for step in range(10_000):
            dist.all_reduce(total)
            if step == 9 and rank == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            if preemption.should_stop():
                break
        torch.cuda.set_sync_debug_mode("default")
    dist.all_gather_object(steps := [None, None], step)
    assert steps[0] == steps[1] and preemption.stopped
    dist.destroy_process_group()


if __name__ == "__main__":
    stop_on_nccl()
