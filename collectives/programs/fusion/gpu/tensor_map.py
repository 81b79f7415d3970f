"""The host's half of a TMA descriptor: the parameters that tell a kernel where a matrix lies."""

import ctypes
from typing import Any

from cuda.bindings import driver as cuda

from collectives.programs.fusion.operands import Matrix
from collectives_runtime.backends.cuda.device import driver

_BYTES, _ALIGNMENT = 128, 64
#: A load only moves bytes, so the unsigned type of each width serves for all.
_DATA_TYPES = {
    1: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
}


class TensorMap:
    """Encoded on the host and passed by value, so a captured launch keeps its own copy."""

    def __init__(self, matrix: Matrix, layout: dict[str, Any]) -> None:
        self.matrix, self._layout = matrix, layout
        self._address: int | None = None
        storage = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        padding = -ctypes.addressof(storage) % _ALIGNMENT
        self._map = (ctypes.c_char * _BYTES).from_buffer(storage, padding)
        #: Triton expands one descriptor parameter into the map, the shape and the strides.
        self.arguments = (
            self._map,
            ctypes.c_int32(matrix.lines.extent),
            ctypes.c_int32(matrix.within_line.extent),
            ctypes.c_int64(matrix.line_stride),
            ctypes.c_int64(1),
        )

    def point_at(self, address: int) -> None:
        """Describe the matrix within the array that starts at `address`."""
        if address == self._address:
            return
        matrix, itemsize = self.matrix, self.matrix.dtype.itemsize
        # The driver lists dimensions innermost first, and leaves out the innermost stride.
        encoded = driver.call(
            cuda.cuTensorMapEncodeTiled,
            _DATA_TYPES[itemsize],
            2,
            address + matrix.start * itemsize,
            [cuda.cuuint64_t(matrix.within_line.extent), cuda.cuuint64_t(matrix.lines.extent)],
            [cuda.cuuint64_t(matrix.line_stride * itemsize)],
            [cuda.cuuint32_t(length) for length in reversed(self._layout["block_size"])],
            [cuda.cuuint32_t(1)] * 2,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle(self._layout["swizzle"]),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self._map, encoded.getPtr(), _BYTES)
        self._address = address
