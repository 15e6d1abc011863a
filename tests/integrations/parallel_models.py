"""The data and the models of test_parallelism.py, which its ranks and its one-process oracle both use."""

from types import SimpleNamespace

import torch
import transformers
from support import documents
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from streampack import PackedDataset, Source

TEXTS = documents(14, lines=1)
TRAINING = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
TRAINING |= {"save_strategy": "no", "logging_steps": 1}
TRAINING |= {"learning_rate": 0.3, "max_grad_norm": 0, "use_cpu": True, "disable_tqdm": True, "report_to": []}


def dataset(tokenizer, block_size=32, is_mixture=False, **options):
    sources = [Source(TEXTS[at::2].copy, weight=1) for at in range(2)] if is_mixture else TEXTS.copy
    return PackedDataset(sources, tokenizer, block_size, engine="tokenizers", **options)


def llama(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def outcome(trainer):
    """Each step's loss, and the position that a checkpoint would hold."""
    trainer.train()
    state = trainer.train_loader.state_dict()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], state["pass"], state["slot"]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, own, group):
        context.group, parts = group, [torch.empty_like(own) for _ in range(group.size())]
        torch.distributed.all_gather(parts, own.contiguous(), group)
        return torch.cat(parts, 2)

    @staticmethod
    def backward(context, gradient):
        torch.distributed.all_reduce(total := gradient.contiguous().clone(), group=context.group)
        return total.chunk(context.group.size(), 2)[context.group.rank()], None


class Attender(torch.nn.Module):
    """A hand-written model that gathers its keys and values from the other context ranks."""

    def __init__(self, words, group=None):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions, self.group = torch.nn.Embedding(words, 8), torch.nn.Embedding(32, 8), group

    def forward(self, input_ids, position_ids, attention_mask, shift_labels=None, num_items_in_batch=None, **others):
        hidden = (self.words(input_ids) + self.positions(position_ids))[:, None]
        keys = Gather.apply(hidden, self.group) if self.group else hidden
        if not torch.is_tensor(attention_mask):  # FlexAttention has no backward pass on a CPU
            attention_mask = create_mask(attention_mask.mask_mod, len(keys), 1, hidden.shape[2], keys.shape[2], "cpu")
        logits = scaled_dot_product_attention(hidden, keys, keys, attention_mask)[:, 0] @ self.words.weight.T
        if shift_labels is None:
            return SimpleNamespace(logits=logits)
        loss = cross_entropy(logits.flatten(0, 1), shift_labels.flatten(), reduction="sum")
        return SimpleNamespace(loss=loss / num_items_in_batch)


def use_ring_attention_on_cpus():
    """torch's ring attention knows only the GPU's kernels. This gives it the CPU's, and leaves all else as it is."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    def handler(template, names, **more):
        def handle(kernel, arguments, options):
            like, options = arguments[0], dict(zip(names, arguments, strict=False)) | options | more
            local = {name: own.to_local() if isinstance(own, DTensor) else own for name, own in options.items()}
            assert local.get("attn_mask") is None
            results = template(like.device_mesh.get_group(), 2, kernel, **{"dropout_p": 0.0, **local})
            return tuple(DTensor.from_local(each, like.device_mesh, like.placements) for each in results)

        return handle

    aten, inputs, rest = torch.ops.aten, ["query", "key", "value"], ["dropout_p", "is_causal"]
    ring.custom_ops[aten._scaled_dot_product_flash_attention_for_cpu.default] = handler(
        ring._templated_ring_attention, [*inputs, *rest]
    )
    ring.custom_ops[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = handler(
        ring._templated_ring_attention_backward,
        ["grad_out", *inputs, "out", "logsumexp", *rest],
        grad_out_name="grad_out",
    )
