"""Element types and shapes, under the names that HLO gives them."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from collectives_runtime.ops.numerics import kind_of

_FLOAT8_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3", "e3m4", "e4m3b11fnuz")
DTYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": np.dtype(f"complex{bits}") for bits in (64, 128)},
    **{f"f8{name}": np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in _FLOAT8_FORMATS},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
HLO_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PRED, S32, U32, F32, BF16 = (DTYPES[name] for name in ("pred", "s32", "u32", "f32", "bf16"))


def is_float8(dtype: np.dtype) -> bool:
    return kind_of(dtype) == "f" and dtype.itemsize == 1


class ArrayType(NamedTuple):
    """The type of a value. Every array is dense and row-major."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{HLO_NAMES.get(self.dtype, self.dtype)}[{','.join(map(str, self.shape))}]"
