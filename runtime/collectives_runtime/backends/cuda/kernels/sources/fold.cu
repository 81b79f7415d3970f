// Our arithmetic on bytes that NCCL has moved: reduces the rows of a matrix, first to last.
// `out` may be the first row, because a thread reads its column before it writes.
#include "reduction.cuh"

KERNEL fold(const Element* parts, Element* out, i64 rows, i64 columns, i64 divisor) {
  FOR_EACH_INDEX(i, columns) {
    narrow(wide_total(rows, divisor, [&](u32 row) { return parts[row * columns + i]; }), out[i]);
  }
}
