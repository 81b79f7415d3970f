"""The ways to all-reduce, add a residual and normalise, by the name that `algorithm` gives them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.devices import Call
from collectives.bench.harness.job import Job
from collectives.bench.implementations import torch_peer
from collectives.bench.implementations.library import describe_last_call, in_turn
from collectives.bench.norms import flashinfer_peer
from collectives.bench.norms.local_kernels import local_kernels
from collectives.bench.norms.operands import EPS, NormOperands, NormProblem


class NormSetup(NamedTuple):
    job: Job
    problem: NormProblem
    operands: NormOperands
    #: The bytes of the case's largest input.
    capacity: int


class Contender(NamedTuple):
    call: Call
    operands: NormOperands
    #: Says what the latest call ran, as fields of a row.
    describe: Callable[[], dict[str, Any]]
    overwrites_x: bool = False


def _fused(setup: NormSetup, algorithm: str) -> Contender:
    world, (x, residual, weight, *results) = setup.job.world, setup.operands
    out = tuple(results)
    return Contender(
        lambda: world.all_reduce_rms_norm(
            x, residual, weight, eps=EPS, out=out, algorithm=algorithm
        ),
        setup.operands,
        lambda: describe_last_call(world),
    )


def _unfused(setup: NormSetup, _: str | None) -> Contender:
    world, operands = setup.job.world, setup.operands
    # The sum passes through `normed`, so that no further array takes room in the cache.
    norm = local_kernels(setup.job, setup.problem.dtype).add_rms_norm(operands.normed, operands)
    call = in_turn(lambda: world.all_reduce(operands.x, out=operands.normed), norm)
    return Contender(call, operands, lambda: describe_last_call(world))


def _torch(setup: NormSetup, variant: str) -> Contender:
    job, problem = setup.job, setup.problem
    symmetric = torch_peer.symmetric_memory(job, problem.dtype, problem.nbytes)
    tensors, size = torch_tensors(job), problem.nbytes
    buffer = symmetric.reserve(2 * size)
    x, normed = (tensors.view(buffer[start : start + size], problem.dtype) for start in (0, size))
    operands = setup.operands._replace(
        x=problem.view(tensors.device_bytes(x)), normed=problem.view(tensors.device_bytes(normed))
    )
    in_place = variant == torch_peer.IN_PLACE_VARIANT
    reduced = operands.x if in_place else operands.normed
    norm = local_kernels(job, problem.dtype).add_rms_norm(reduced, operands)
    call = in_turn(symmetric.all_reduce(variant, x, normed), norm)
    return Contender(call, operands, lambda: torch_peer.describe(variant), in_place)


def _flashinfer(setup: NormSetup, variant: str) -> Contender:
    call = flashinfer_peer.flashinfer_call(setup.job, setup.operands, variant, setup.capacity)
    return Contender(call, setup.operands, lambda: {"ran": f"flashinfer {variant}"})


#: How to build each, and the variants that get a row. Any other name is the fused call's.
RIVALS: dict[str, tuple[Callable[[NormSetup, Any], Contender], tuple[str | None, ...]]] = {
    "unfused": (_unfused, (None,)),
    "torch": (_torch, torch_peer.VARIANTS),
    "flashinfer": (_flashinfer, tuple(flashinfer_peer.VARIANTS)),
}


def variants_of(algorithm: str) -> tuple[str | None, ...]:
    return RIVALS[algorithm][1] if algorithm in RIVALS else (None,)


def build_contender(setup: NormSetup, algorithm: str, variant: str | None) -> Contender:
    """Collective. Raises ArgumentError, here or in the call, if it cannot run."""
    if algorithm in RIVALS:
        return RIVALS[algorithm][0](setup, variant)
    return _fused(setup, algorithm)
