from dataclasses import replace

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels.compiler import (
    SOURCES,
    KernelVariant,
    TokenShape,
    compile_module,
)
from collectives_runtime.errors import CollectiveError
from collectives_runtime.ops.epilogues import EpilogueBuilder, rms_norm
from collectives_runtime.ops.numerics import BFLOAT16, OPERATORS, REDUCIBLE, check_reducible

pytest.importorskip("cuda.bindings.nvrtc")

NAMES = sorted(path.stem for path in SOURCES.glob("*.cu"))
#: These are compiled with an epilogue.
FUSED = {("one_shot", 80), ("two_shot", 90), ("two_shot_push", 100)}
#: A kernel of each file that has none of its own name.
OTHER_NAMES = {"setup": "greet_peers", "wire": "from_wire", "row_steps": "sum_rows"}
OTHER_NAMES |= {"tokens_push": "combine_tokens", "tokens_direct": "combine_tokens"}


def is_cubin_of(cubin, name):
    return cubin.startswith(b"\x7fELF") and name.encode() in cubin


@pytest.mark.parametrize(("architecture", "ranks"), [(80, 2), (90, 4), (100, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_compiles(name, architecture, ranks):
    module = KernelVariant.reducing(name, BFLOAT16, "sum", ranks=ranks, scatter=ranks == 3)
    module = replace(module, peer_atomics=architecture > 80)
    module = replace(module, streams=ranks > 2, streams_input=ranks > 2)
    token = TokenShape(8, 32, 7168, 224 * (ranks % 2), ranks > 2, ranks > 3, posts=ranks == 3)
    module = replace(module, token=token)
    if name == "epilogue" or (name, architecture) in FUSED:
        epilogue = rms_norm(1000, BFLOAT16, BFLOAT16, 1e-6)
        module = replace(module, scatter=False, epilogue=epilogue, spans_blocks=ranks == 2)
    assert is_cubin_of(compile_module(module, architecture), OTHER_NAMES.get(name, name))


@pytest.mark.parametrize(("index", "dtype"), list(enumerate(REDUCIBLE)), ids=str)
def test_every_type_and_operator_compiles(index, dtype):
    op = OPERATORS[(index + 5) % len(OPERATORS)]
    try:
        check_reducible(dtype, op)
    except CollectiveError:
        op = "avg" if dtype.kind in "fV" else "prod"
    assert is_cubin_of(compile_module(KernelVariant.reducing("fold", dtype, op), 90), "fold")


def test_a_failed_compile_shows_the_log():
    with pytest.raises(CollectiveError, match=r"(?s)cannot compile.*reduction\.cuh.*error"):
        compile_module(KernelVariant.reducing("fold", np.dtype("float32"), "xor"), 90)


def test_the_most_reductions_fit_in_shared_memory():
    make = EpilogueBuilder(128, dtype := np.dtype("float64"))
    x = make.total
    for _ in range(8):
        x = make.apply("subtract", x, make.reduce("add", x))
    module = KernelVariant.reducing("two_shot_push", dtype, "sum", ranks=8, epilogue=make.build(x))
    assert is_cubin_of(compile_module(replace(module, position=0), 90), "two_shot_push")


def test_one_shot_compiles_for_lists():
    module = KernelVariant.reducing("one_shot", BFLOAT16, "sum", ranks=8, listed=True)
    assert is_cubin_of(compile_module(module, 90), "one_shot")
