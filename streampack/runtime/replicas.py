"""Which processes hold one model between them. They form a *replica*, and must all get the same batches."""

import gc
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import StreamPackError
from .cluster import has_group
from .context_parallel import ContextPart

# What torch's tutorials, torchtitan, transformers, Accelerate and Lightning call a mesh's dimensions.
_OF_DATA = (
    *("dp", "dp_replicate", "dp_shard", "ddp", "fsdp", "hsdp", "replicate", "shard", "data", "data_parallel", "batch"),
    *("dp_shard_mod_ep", "dp_shard_in_ep"),
)
_OF_CONTEXT = ("cp", "context", "context_parallel")
_OF_MODEL = (
    "tp",
    "pp",
    "sp",
    "mp",
    "tensor",
    "pipeline",
    "model",
    "tensor_parallel",
    "pipeline_parallel",
    "model_parallel",
)


class Replicas(NamedTuple):
    """How the job's processes are grouped."""

    of_process: tuple[int, ...]  # the replica of each, by its rank in the job
    context: ContextPart | None = None

    @property
    def own(self) -> tuple[int, int]:
        """This process's replica, and how many there are."""
        return self.of_process[dist.get_rank()], max(self.of_process) + 1


def replicas_in(mesh: DeviceMesh) -> Replicas:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a torch DeviceMesh, not {type(mesh).__name__}")
    names = [name.lower() for name in mesh.mesh_dim_names or ["no name"] * mesh.ndim]
    sizes = list(zip(names, mesh.shape, strict=True))
    if unknown := [name for name, size in sizes if size > 1 and name not in (*_OF_DATA, *_OF_CONTEXT, *_OF_MODEL)]:
        raise ValueError(
            f"The mesh has a dimension with {'no name' if not mesh.mesh_dim_names else f'the name {unknown[0]!r}'}, so "
            "it is not known whether its ranks need different batches. In mesh_dim_names, call it 'dp' if they do, "
            "'tp' or 'pp' if they need the same, and 'cp' if they share each block. Or leave mesh= out, and give the "
            "PackedDataset the data-parallel rank= and world_size=."
        )
    if mesh.size() != dist.get_world_size():
        raise ValueError(
            f"This mesh has {mesh.size()} of the job's {dist.get_world_size()} ranks, so it does not say which batches "
            "the others need. Pass the whole mesh, and not a slice such as mesh['dp']."
        )
    of_data = [size if name in _OF_DATA else 1 for name, size in sizes]
    numbers = np.broadcast_to(np.arange(prod(of_data)).reshape(of_data), mesh.shape)
    of_process = tuple(numbers.ravel()[np.argsort(mesh.mesh.numpy().ravel())].tolist())
    shared = [at for at, (name, size) in enumerate(sizes) if name in _OF_CONTEXT and size > 1]
    if len(shared) > 1:
        raise ValueError("The mesh has two dimensions for context parallelism. Join them into one, called 'cp'.")
    if not (shared and mesh.mesh_dim_names):
        return Replicas(of_process)
    context = mesh[mesh.mesh_dim_names[shared[0]]]
    return Replicas(of_process, ContextPart(context.get_local_rank(), context.size(), True, context))


def replicas_under(accelerator: Any) -> Replicas | None:
    """None if each process has the whole model. Accelerate and DeepSpeed put a replica on neighbouring ranks."""
    config, plugin = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    tensor, ring, ulysses = (getattr(config, f"{kind}_size", 1) for kind in ("tp", "cp", "sp"))
    if plugin:
        tensor = max(tensor, plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1))
    if (size := tensor * ring * ulysses) == 1:
        return None
    context = ContextPart(dist.get_rank() % size // tensor, ring * ulysses, ring > 1) if size > tensor else None
    return Replicas(tuple(rank // size for rank in range(dist.get_world_size())), context)


def is_whole_in_evaluation(accelerator: Any) -> bool:
    """By default, DeepSpeed's sequence parallelism is switched off for an evaluation."""
    return bool(getattr(getattr(accelerator.parallelism_config, "sp_handler", None), "sp_disable_in_eval", False))


def split_dimension() -> str | None:
    """That of any mesh in this process along which ranks need the same batches. torch keeps no list of its meshes."""
    if not has_group() or dist.get_world_size() == 1:
        return None
    meshes = (each for each in gc.get_referrers(DeviceMesh) if type(each) is DeviceMesh)
    sizes = (pair for mesh in meshes for pair in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))
    return min((name for name, size in sizes if size > 1 and name.lower() in (*_OF_MODEL, *_OF_CONTEXT)), default=None)


def unknown_replicas(dimension: str) -> StreamPackError:
    return StreamPackError(
        f"This job has a device mesh with the dimension {dimension!r}, whose ranks need the same batches, and each "
        "would get different ones. Pass that mesh as mesh= to the PackedLoader, or to evaluate. Or give the "
        "PackedDataset the data-parallel rank= and world_size=."
    )
