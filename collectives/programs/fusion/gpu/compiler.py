"""Compiling generated kernels with Triton. It takes neither PyTorch nor a GPU."""

import functools
import json
import linecache
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from collectives.programs.fusion.gpu.source import KernelSource, kernel_source
from collectives.programs.fusion.operands import ALIGNMENT, least_depth, multiplied_dtype
from collectives.programs.fusion.plan import FusionPlan
from collectives_runtime.errors import CollectiveError
from collectives_runtime.jit.cache import cached

# A fused op must round as it does alone: no multiply-add contraction, no flushing of subnormals.
_EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


class CompiledKernel(NamedTuple):
    cubin: bytes
    shared_bytes: int
    #: How each descriptor must lay its tiles out in shared memory.
    descriptor_layouts: list[dict[str, Any]]


def compile_kernel(source: KernelSource, capability: int) -> CompiledKernel:
    """Compile for a compute capability such as 90, or find the result in the cache."""
    options = {"num_warps": source.warps, "num_stages": source.stages, **_EXACT}
    key = [source.text, repr((source.signature, options, capability)), *_toolchain()]

    def build() -> bytes:
        compiled = _run_triton(source, options, capability)
        facts = json.dumps([compiled.metadata.shared, compiled.metadata.tensordesc_meta or []])
        return b"\n".join([facts.encode(), compiled.asm["cubin"]])

    facts, _, cubin = cached(f"{source.name}.kernel", key, build).partition(b"\n")
    return CompiledKernel(cubin, *json.loads(facts))


def compile_to_fit(
    plan: FusionPlan, capability: int, shared_bytes: int
) -> tuple[KernelSource, CompiledKernel]:
    """Plans assume an H100's shared memory. With less, keep fewer or shorter steps in flight."""
    multiplied = multiplied_dtype(plan.tiled.dot) if plan.tiled.dot else None
    while True:
        source = kernel_source(plan, capability)
        compiled = compile_kernel(source, capability)
        if compiled.shared_bytes <= shared_bytes:
            return source, compiled
        if multiplied is not None and plan.stages <= 3 and plan.depth > least_depth(multiplied):
            plan = replace(plan, depth=plan.depth // 2)
        elif plan.stages > 1:
            plan = replace(plan, stages=plan.stages - 1)
        else:
            raise CollectiveError(
                f"a fusion with tiles of {plan.tiled.tile_sizes} needs {compiled.shared_bytes} "
                f"bytes of shared memory, and this GPU has {shared_bytes}; run its ops one by one "
                "with compile(program, optimize=False)"
            )


def define(source: KernelSource) -> Any:
    """The kernel as a Triton function. Triton reads its text back through `linecache`."""
    filename = f"<{source.name}-{hash(source.text):x}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
    namespace: dict[str, Any] = {"__name__": source.name}
    exec(compile(source.text, filename, "exec"), namespace)
    return namespace[source.name]


def _run_triton(source: KernelSource, options: dict[str, Any], capability: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    pointers = [i for i, kind in enumerate(source.signature.values()) if kind.startswith("*")]
    aligned = {(i,): [["tt.divisibility", ALIGNMENT]] for i in pointers}
    kernel = ASTSource(define(source), source.signature, attrs=aligned)
    return triton.compile(kernel, target=GPUTarget("cuda", capability, 32), options=options)


@functools.cache
def _toolchain() -> tuple[str, str]:
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise CollectiveError(
            "compiling a program for cuda needs Triton: pip install 'triton>=3.6', "
            "or run its ops one by one with compile(program, optimize=False)"
        ) from None
    return version, Path(__file__).with_name("device_functions.py").read_text(encoding="utf-8")
