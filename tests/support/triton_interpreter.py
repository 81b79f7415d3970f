"""Checks generated kernels on NumPy arrays. Run it as a program, under TRITON_INTERPRET=1."""

import functools
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from collectives.programs.fusion.gpu.compiler import define
from collectives.programs.fusion.gpu.source import kernel_source
from collectives_runtime.ops.pointwise import POINTWISE
from tests.support import fusion_cases as cases

#: The ops that need libdevice, which the interpreter lacks.
_LIBRARY_OPS = (
    "remainder",
    "round-nearest-even",
    "round-nearest-afz",
    "popcnt",
    "count-leading-zeros",
)
# Before Hopper, so that the kernels hold no assembly.
_CAPABILITY = 80

# Its copies to the host and back assume PyTorch's tensors; ours are on the host already.
interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda self, *args: None
libdevice.exp = lambda x: tl.exp(x)
# The GPU's maximum and minimum order the two zeros, and NumPy's do not.
for name in ("maximum", "minimum"):
    ordered = functools.partial(POINTWISE[name].compute, np)
    method = functools.partialmethod(interpreter.InterpreterBuilder.binary_op, op=ordered)
    setattr(interpreter.InterpreterBuilder, f"create_{name}f", method)


def run_interpreted(fusion, inputs, out):
    plan = fusion.attributes["plan"]
    source = kernel_source(plan, _CAPABILITY)
    kernel = define(source._replace(text=source.text.replace("device.float32_dot", "tl.dot")))
    with np.errstate(all="ignore"):
        kernel[(plan.tiled.num_blocks,)](*map(_as_tensor, (*inputs, out)))


def _as_tensor(array):
    dtype = "uint8" if array.dtype == bool else array.dtype.name
    return SimpleNamespace(dtype=dtype, data_ptr=lambda: array.ctypes.data)


def main():
    """The interpreter gets bfloat16 and `~` on unsigned types wrong, so only a GPU tests those."""
    types = [name for name in cases.REAL_TYPES if name != "bf16"]
    products, reductions = cases.products("f16"), cases.reductions()
    chosen = {
        "uneven pieces": cases.uneven_pieces("f16"),
        **{name: products[name] for name in ("70x33x50 f32 f32", "1x96x257 f16 s8", "integers")},
        **{name: products[name] for name in ("prologues on both sides", "scattered dimensions")},
        **{name: reductions[name] for name in ("sum of (4, 5000) over (1,)", "any and all")},
        **{f"ops on {t}": cases.every_op(t, without=_LIBRARY_OPS) for t in ("pred", "s8", "f16")},
        **{f"conversions to {t}": cases.every_conversion(t, types) for t in ("u8", "s64", "f16")},
        **{f"seed {seed}": cases.random_graph(seed, ("f32", "f16", "s32")) for seed in range(15)},
    }
    for name, case in chosen.items():
        print(name, flush=True)
        case.check(run_interpreted)


if __name__ == "__main__":
    main()
