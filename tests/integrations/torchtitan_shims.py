"""What torchtitan 0.4.0, which is made for torch 2.15 and GPUs, needs to run on a CPU with an older torch."""

import sys
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed.pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import scaled_dot_product_attention


def allow_import():
    """Its loaders import these, and do not use them for plain text."""
    for name in ("renderers", "renderers.configs"):
        sys.modules[name] = MagicMock()
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(torch.distributed.pipelining).setdefault(name, object)


def allow_training():
    """For a process of its own. The trainer, model, FSDP, loss, validator and checkpoints stay the real ones."""
    allow_import()
    sys.modules["torch.utils.tensorboard"] = MagicMock()

    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", MagicMock()
    utils.device_module.get_device_name.return_value = "CPU"
    utils.device_module.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    utils.device_module.memory_stats.return_value = {}
    utils.get_local_device = lambda: torch.device("cpu")

    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import attention

    distributed.set_pg_timeouts = lambda **_: None
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **others: MixedPrecisionPolicy(**others)
    fsdp.fully_shard = _fully_shard
    attention.varlen_attn = _varlen_attention


def _fully_shard(module, mesh, dp_mesh_dims=None, **others):
    """Before 2.15, FSDP takes plain weights only with a mesh of the data-parallel ranks alone."""
    fully_shard(module, mesh=mesh["dp_shard"] if dp_mesh_dims else mesh, **others)
    for each in module if isinstance(module, list) else [module]:
        each.set_force_sum_reduction_for_comms(True)  # gloo has no sum with a factor


def _varlen_attention(queries, keys, values, edges, *_, scale, **__):
    """The kernel exists only for GPUs."""
    heads = [each.transpose(0, 1).float() for each in (queries, keys, values)]
    parts = [
        scaled_dot_product_attention(*(each[:, start:end] for each in heads), is_causal=True, scale=scale)
        for start, end in pairwise(edges.tolist())
        if start < end
    ]
    return torch.cat(parts, 1).transpose(0, 1)
