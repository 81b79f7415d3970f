// Making an operand's copies on the host, where they have no shifts.
#pragma once

#include "launcher.h"

static inline void copy_along(const struct copy *copy, int dimension, char *to, const char *from) {
  int64_t extent = copy->innermost_first[dimension].extent;
  int64_t to_stride = copy->innermost_first[dimension].target_stride;
  int64_t from_stride = copy->innermost_first[dimension].source_stride;
#define FOR_EACH_STEP for (; extent--; to += to_stride, from += from_stride)
#define COPY_UNITS(bytes) \
  case bytes: FOR_EACH_STEP __builtin_memcpy(to, from, bytes); break
  if (dimension) {
    FOR_EACH_STEP copy_along(copy, dimension - 1, to, from);
  } else if (to_stride == copy->unit && from_stride == copy->unit) {
    memcpy(to, from, extent * copy->unit);
  } else {
    switch (copy->unit) {
      COPY_UNITS(16);
      COPY_UNITS(8);
      COPY_UNITS(4);
      COPY_UNITS(2);
      COPY_UNITS(1);
    }
  }
#undef COPY_UNITS
#undef FOR_EACH_STEP
}

static inline void make_copy(const struct copy *copy) {
  copy_along(copy, copy->dimensions - 1, copy->target, copy->source);
}

// With the GIL held, which other threads get during a long copy.
static inline void make_copies(const struct operand *operands, int count) {
  enum { LONG_COPY_UNITS = 4096 };
  for (int k = 0; k < count; k++) {
    if (!operands[k].copy_count) continue;
    const struct copy *copy = operands[k].copies;
    PyThreadState *thread = copy->count > LONG_COPY_UNITS ? PyEval_SaveThread() : NULL;
    make_copy(copy);
    if (thread) PyEval_RestoreThread(thread);
  }
}
