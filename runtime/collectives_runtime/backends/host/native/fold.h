// The arithmetic of reductions: numerics.reduce_in_order, on raw bytes.
#pragma once

#include <stddef.h>

// Kernels work on whole tiles, which hold a whole number of elements of any type.
enum { TILE_BYTES = 256 };

// There are at least two sources.
struct operands {
  char *const *sources;
  int source_count;
  char *const *targets;
  int target_count;
};

typedef void kernel(struct operands operands, size_t bytes);

// Every kernel is compiled for each of these, and gives the same bits on all.
enum vectors { BASELINE, AVX2, AVX512 };

// The widest that this processor has.
enum vectors widest_vectors(void);

// The kernel for a name such as "float32_sum" (see numerics.simplest_form), or NULL.
kernel *find_kernel(const char *name, enum vectors vectors);

// Combines the sources from first to last, and writes the result to every target.
// Any alignment and length will do, and a target may be one of the sources.
void fold(kernel *kernel, struct operands operands, size_t bytes);
