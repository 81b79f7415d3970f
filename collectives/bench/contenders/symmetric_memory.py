"""The "torch" contender: PyTorch's symmetric-memory all-reduce kernels, on its own buffers."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from collectives.bench.contenders.setup import NEW_RESULT, RankSetup
from collectives.bench.driver import Prepared
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.harness.process_groups import default_process_group
from collectives.bench.workloads.operands import Layout, Operands
from collectives_runtime.errors import ArgumentError

VARIANTS = ("one-shot", "two-shot")
IN_PLACE_VARIANT = "two-shot"
_WHOLE_JOB = "PyTorch's kernels are compared on a whole job of 2 to 8, on one host"
_MOST_RANKS_ON_ONE_GPU = 4
_LEAST_BUFFER = 256 << 20


def torch_layout(layout: Layout, variant: str) -> Layout:
    """Each kernel runs in the form that is fastest for it: only two-shot works in place."""
    return replace(layout, in_place=variant == IN_PLACE_VARIANT, margins=False)


def prepare_torch(setup: RankSetup, method: str, variant: str) -> Prepared:
    job, problem = setup.job, setup.problem
    _check_gpus(job)
    if (problem.collective, problem.op) != ("all_reduce", "sum"):
        raise ArgumentError("PyTorch's kernels are compared on all_reduce with sum only")
    if setup.workload.groups:
        raise ArgumentError(_WHOLE_JOB)
    symmetric, tensors = symmetric_memory(job, problem.dtype, problem.nbytes), torch_tensors(job)
    layout = torch_layout(setup.operands.layout, variant)
    operands = Operands(job.device, layout, symmetric.reserve(layout.nbytes), setup.group, tensors)
    slots, is_new = operands.slots, method == NEW_RESULT
    calls = [symmetric.all_reduce(variant, s.input, None if is_new else s.output) for s in slots]
    result = None if is_new else slots[-1].output
    return replace(setup, operands=operands).prepared(calls, result, partial(describe, variant))


def describe(variant: str) -> dict[str, Any]:
    return {"ran": f"torch {variant}{' in place' * (variant == IN_PLACE_VARIANT)}"}


def symmetric_memory(job: Job, dtype: np.dtype, nbytes: int) -> "SymmetricMemory":
    """Return the job's, or raise ArgumentError on every rank if it cannot sum such an array."""
    world = job.world
    _check_gpus(job)
    if dtype.name not in ("float32", "bfloat16") or nbytes % 4:
        raise ArgumentError("PyTorch's kernels take whole words of float32 or bfloat16")
    if len(set(world.hosts)) > 1 or not 2 <= world.size <= 8:
        raise ArgumentError(_WHOLE_JOB)
    if world.topology.ranks_per_gpu > _MOST_RANKS_ON_ONE_GPU:
        raise ArgumentError(
            "PyTorch's kernels hang when 8 ranks share a GPU, "
            f"so they run with at most {_MOST_RANKS_ON_ONE_GPU} on one"
        )
    return job.once("torch", partial(SymmetricMemory, job))


def _check_gpus(job: Job) -> None:
    if job.world.backend != "cuda":
        raise ArgumentError("PyTorch's symmetric memory needs GPUs")


class SymmetricMemory:
    """A process group, and the buffers that its ranks map."""

    def __init__(self, job: Job) -> None:
        tensors = torch_tensors(job)
        if job.shares_gpu:
            os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
            os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
        torch = tensors.torch
        if not all(job.gather(hasattr(torch.ops.symm_mem, "one_shot_all_reduce_out"))):
            raise ArgumentError(
                f"PyTorch {torch.__version__} lacks these kernels; `pip install -U torch`"
            )
        self._tensors, self.group_name = tensors, default_process_group(job).group_name
        self._buffers: list[Any] = []

    def reserve(self, nbytes: int) -> Any:
        """Return a tensor of at least so many bytes. Earlier ones stay, as calls may hold them."""
        if not self._buffers or self._buffers[-1].numel() < nbytes:
            from torch.distributed import _symmetric_memory as symmetric

            size, tensors = max(nbytes, _LEAST_BUFFER), self._tensors
            buffer = symmetric.empty(size, dtype=tensors.torch.uint8, device=tensors.device)
            symmetric.rendezvous(buffer, self.group_name)
            self._buffers.append(buffer)
        return self._buffers[-1]

    def all_reduce(self, variant: str, x: Any, out: Any) -> Action:
        """Two-shot leaves the sum in `x`. One-shot writes `out`, or a new tensor without one."""
        kernels, how = self._tensors.torch.ops.symm_mem, ("sum", self.group_name)
        if variant == IN_PLACE_VARIANT:
            return partial(kernels.two_shot_all_reduce_, x, *how)
        if out is None:
            return partial(kernels.one_shot_all_reduce, x, *how)
        return partial(kernels.one_shot_all_reduce_out, x, *how, out)
