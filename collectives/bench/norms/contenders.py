"""The ways to all-reduce, add a residual and normalise, by the name that `algorithm` gives them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from collectives.bench.contenders import symmetric_memory
from collectives.bench.contenders.library import describe_last_call, in_turn
from collectives.bench.contenders.shims import load_shim
from collectives.bench.driver import CHECKED_CALLS, WARM_DRAW, Columns, Contender, Prepared
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import Subject
from collectives.bench.norms.local_kernels import local_kernels
from collectives.bench.norms.operands import EPS, NormData, NormOperands, NormProblem
from collectives_runtime.errors import ArgumentError

_AFTER_COMPUTE = "after-compute"
METHODS = ("direct", _AFTER_COMPUTE)


class NormSetup(NamedTuple):
    job: Job
    problem: NormProblem
    data: NormData
    operands: NormOperands
    #: The bytes of the case's largest input.
    capacity: int

    def prepared(
        self, method: str, call: Action, describe: Callable[[], Columns], spoils_x: bool = False
    ) -> Prepared:
        data, operands = self.data, self.operands
        write = local_kernels(self.job, self.problem.dtype).write_doubled(data.half, operands.x)

        def load(draw: int) -> None:
            data.load(operands, is_decoy=draw == WARM_DRAW)
            write()

        rewrites = method == _AFTER_COMPUTE
        return Prepared(
            Subject([in_turn(write, call) if rewrites else call], reset=write),
            describe,
            lambda draw, returned: data.count_wrong(operands),
            load,
            1 if spoils_x and not rewrites else CHECKED_CALLS,
        )


def _fused(setup: NormSetup, method: str, algorithm: str) -> Prepared:
    world, (x, residual, weight, *results) = setup.job.world, setup.operands
    out = tuple(results)
    return setup.prepared(
        method,
        lambda: world.all_reduce_rms_norm(
            x, residual, weight, eps=EPS, out=out, algorithm=algorithm
        ),
        partial(describe_last_call, world),
    )


def _unfused(setup: NormSetup, method: str, variant: None) -> Prepared:
    world, operands = setup.job.world, setup.operands
    # The sum passes through `normed`, so that no further array takes room in the cache.
    norm = local_kernels(setup.job, setup.problem.dtype).add_rms_norm(operands.normed, operands)
    call = in_turn(lambda: world.all_reduce(operands.x, out=operands.normed), norm)
    return setup.prepared(method, call, partial(describe_last_call, world))


def _torch(setup: NormSetup, method: str, variant: str) -> Prepared:
    job, problem = setup.job, setup.problem
    symmetric = symmetric_memory.symmetric_memory(job, problem.dtype, problem.nbytes)
    tensors, size = torch_tensors(job), problem.nbytes
    buffer = symmetric.reserve(2 * size)
    x, normed = (tensors.view(buffer[start : start + size], problem.dtype) for start in (0, size))
    operands = setup.operands._replace(
        x=problem.view(tensors.device_bytes(x)), normed=problem.view(tensors.device_bytes(normed))
    )
    in_place = variant == symmetric_memory.IN_PLACE_VARIANT
    reduced = operands.x if in_place else operands.normed
    norm = local_kernels(job, problem.dtype).add_rms_norm(reduced, operands)
    call = in_turn(symmetric.all_reduce(variant, x, normed), norm)
    describe = partial(symmetric_memory.describe, variant)
    return setup._replace(operands=operands).prepared(method, call, describe, spoils_x=in_place)


def _flashinfer(setup: NormSetup, method: str, variant: str) -> Prepared:
    job = setup.job
    if job.world.backend != "cuda":
        raise ArgumentError("FlashInfer needs GPUs")
    call = load_shim("flashinfer").bind_norm(job, setup.operands, variant, setup.capacity)
    return setup.prepared(method, call, lambda: {"ran": f"flashinfer {variant}"})


#: How to prepare each, and the variants that get a row. Any other name is the fused call's.
NAMED: dict[str, tuple[Callable[..., Prepared], tuple[str | None, ...]]] = {
    "unfused": (_unfused, (None,)),
    "torch": (_torch, symmetric_memory.VARIANTS),
    "flashinfer": (_flashinfer, ("one-shot", "one-shot early", "two-shot")),
}


def contenders_named(setup: NormSetup, algorithm: str, method: str) -> list[Contender]:
    if algorithm not in NAMED:
        return [Contender(algorithm, partial(_fused, setup, method, algorithm), method)]
    prepare, variants = NAMED[algorithm]
    return [Contender(algorithm, partial(prepare, setup, method, v), method, v) for v in variants]
