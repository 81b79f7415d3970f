#include "fold.h"

#include <stdint.h>
#include <string.h>

#include "floats.h"
#include "streaming.h"

// X takes a kernel's attributes, its vectors, and then the other arguments.
#if defined(__x86_64__)
#define FOR_ALL_VECTORS(X, ...)                          \
  X(, BASELINE, __VA_ARGS__)                             \
  X(__attribute__((target("avx2"))), AVX2, __VA_ARGS__)  \
  X(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), AVX512, __VA_ARGS__)

enum vectors widest_vectors(void) {
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return AVX512;
  return __builtin_cpu_supports("avx2") ? AVX2 : BASELINE;
}
#else
#define FOR_ALL_VECTORS(X, ...) X(, BASELINE, __VA_ARGS__)

enum vectors widest_vectors(void) { return BASELINE; }
#endif

#define SAME(a) (a)
// Any byte but 0 is true.
#define TRUTH(a) ((a) != 0)
#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
// Without 1u, small integers would be multiplied as ints, whose overflow is undefined.
#define WRAPPING_PRODUCT(a, b) (1u * (a) * (b))
#define MINIMUM(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))
#define MAXIMUM(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

#define TOTAL(total, count) (total)
#define MEAN(total, count) ((total) / (count))

// Inlined by force, since GCC takes a function that only prefetches for one that does nothing.
__attribute__((always_inline)) static inline void prefetch_tile(struct operands operands,
                                                                size_t at) {
  for (int target = 0; target < operands.target_count; target++)
    for (int line = 0; line < TILE_BYTES; line += CACHE_LINE_BYTES)
      prefetch_to_write(operands.targets[target] + at + line);
  for (int source = 0; source < operands.source_count; source++)
    for (int line = 0; line < TILE_BYTES; line += CACHE_LINE_BYTES)
      prefetch_to_read(operands.sources[source] + at + line);
}

// A tile is read from all sources before any target is written, so the two may coincide.
// Its loops have a fixed length and touch only local memory, which lets compilers vectorise them.
#define KERNEL(attributes, vectors, name, Stored, Wide, widen, narrow, combine, finish)       \
  attributes static void name##_##vectors(struct operands operands, size_t bytes) {           \
    typedef Stored Element __attribute__((aligned(1), may_alias));                            \
    enum { LENGTH = TILE_BYTES / sizeof(Stored) };                                            \
    for (size_t at = 0; at < bytes; at += TILE_BYTES) {                                       \
      if (can_look_ahead(at, bytes)) prefetch_tile(operands, at);                             \
      Wide total[LENGTH];                                                                     \
      const Element *first = (const Element *)(operands.sources[0] + at);                     \
      const Element *second = (const Element *)(operands.sources[1] + at);                    \
      for (int i = 0; i < LENGTH; i++) total[i] = combine(widen(first[i]), widen(second[i])); \
      for (int source = 2; source < operands.source_count; source++) {                        \
        const Element *next = (const Element *)(operands.sources[source] + at);               \
        for (int i = 0; i < LENGTH; i++) total[i] = combine(total[i], widen(next[i]));        \
      }                                                                                       \
      Stored result[LENGTH];                                                                  \
      for (int i = 0; i < LENGTH; i++)                                                        \
        result[i] = narrow(finish(total[i], operands.source_count));                          \
      for (int target = 0; target < operands.target_count; target++) {                        \
        Element *out = (Element *)(operands.targets[target] + at);                            \
        for (int i = 0; i < LENGTH; i++) out[i] = result[i];                                  \
      }                                                                                       \
    }                                                                                         \
  }

#define PLAIN(X, name, Type, combine) X(name, Type, Type, SAME, SAME, combine, TOTAL)

#define INTEGER_KERNELS(X, bits)                                \
  PLAIN(X, uint##bits##_sum, uint##bits##_t, SUM)               \
  PLAIN(X, uint##bits##_prod, uint##bits##_t, WRAPPING_PRODUCT) \
  PLAIN(X, uint##bits##_and, uint##bits##_t, AND)               \
  PLAIN(X, uint##bits##_or, uint##bits##_t, OR)                 \
  PLAIN(X, uint##bits##_xor, uint##bits##_t, XOR)               \
  PLAIN(X, uint##bits##_min, uint##bits##_t, MINIMUM)           \
  PLAIN(X, uint##bits##_max, uint##bits##_t, MAXIMUM)           \
  PLAIN(X, int##bits##_min, int##bits##_t, MINIMUM)             \
  PLAIN(X, int##bits##_max, int##bits##_t, MAXIMUM)

#define FLOAT_KERNELS(X, type, Stored, Wide, widen, narrow)   \
  X(type##_sum, Stored, Wide, widen, narrow, SUM, TOTAL)      \
  X(type##_avg, Stored, Wide, widen, narrow, SUM, MEAN)       \
  X(type##_prod, Stored, Wide, widen, narrow, PRODUCT, TOTAL) \
  X(type##_min, Stored, Wide, widen, narrow, MINIMUM, TOTAL)  \
  X(type##_max, Stored, Wide, widen, narrow, MAXIMUM, TOTAL)

#define REAL_KERNELS(X)                                                   \
  X(bool_and, uint8_t, uint8_t, TRUTH, SAME, AND, TOTAL)                  \
  X(bool_or, uint8_t, uint8_t, TRUTH, SAME, OR, TOTAL)                    \
  X(bool_xor, uint8_t, uint8_t, TRUTH, SAME, XOR, TOTAL)                  \
  INTEGER_KERNELS(X, 8)                                                   \
  INTEGER_KERNELS(X, 16)                                                  \
  INTEGER_KERNELS(X, 32)                                                  \
  INTEGER_KERNELS(X, 64)                                                  \
  FLOAT_KERNELS(X, float8_e4m3fn, uint8_t, float, from_e4m3fn, to_e4m3fn) \
  FLOAT_KERNELS(X, float8_e5m2, uint8_t, float, from_e5m2, to_e5m2)       \
  FLOAT_KERNELS(X, float16, uint16_t, float, from_float16, to_float16)    \
  FLOAT_KERNELS(X, bfloat16, uint16_t, float, from_bfloat16, to_bfloat16) \
  FLOAT_KERNELS(X, float32, float, float, SAME, SAME)                     \
  FLOAT_KERNELS(X, float64, double, double, SAME, SAME)

#define DEFINE_KERNELS(...) FOR_ALL_VECTORS(KERNEL, __VA_ARGS__)
REAL_KERNELS(DEFINE_KERNELS)

// The parts are held apart: where they alternate, GCC 12 fuses the multiplications and additions
// in spite of -ffp-contract=off.
#define COMPLEX_PRODUCT(attributes, vectors, name, Part)                                   \
  attributes static void name##_##vectors(struct operands operands, size_t bytes) {        \
    typedef Part Element __attribute__((aligned(1), may_alias));                           \
    enum { LENGTH = TILE_BYTES / sizeof(Part) / 2 };                                       \
    for (size_t at = 0; at < bytes; at += TILE_BYTES) {                                    \
      if (can_look_ahead(at, bytes)) prefetch_tile(operands, at);                          \
      Part real[LENGTH], imag[LENGTH];                                                     \
      const Element *first = (const Element *)(operands.sources[0] + at);                  \
      for (int i = 0; i < LENGTH; i++) real[i] = first[2 * i], imag[i] = first[2 * i + 1]; \
      for (int source = 1; source < operands.source_count; source++) {                     \
        const Element *next = (const Element *)(operands.sources[source] + at);            \
        for (int i = 0; i < LENGTH; i++) {                                                 \
          Part a = real[i], b = imag[i], c = next[2 * i], d = next[2 * i + 1];             \
          real[i] = a * c - b * d, imag[i] = a * d + b * c;                                \
        }                                                                                  \
      }                                                                                    \
      for (int target = 0; target < operands.target_count; target++) {                     \
        Element *out = (Element *)(operands.targets[target] + at);                         \
        for (int i = 0; i < LENGTH; i++) out[2 * i] = real[i], out[2 * i + 1] = imag[i];   \
      }                                                                                    \
    }                                                                                      \
  }

FOR_ALL_VECTORS(COMPLEX_PRODUCT, complex64_prod, float)
FOR_ALL_VECTORS(COMPLEX_PRODUCT, complex128_prod, double)

kernel *find_kernel(const char *name, enum vectors vectors) {
#define ENTRY(attributes, vectors, candidate) [vectors] = candidate##_##vectors,
#define MATCH(candidate, ...) \
  if (!strcmp(name, #candidate)) return (kernel *[]){FOR_ALL_VECTORS(ENTRY, candidate)}[vectors];
  REAL_KERNELS(MATCH)
  MATCH(complex64_prod)
  MATCH(complex128_prod)
  return NULL;
}

void fold(kernel *kernel, struct operands operands, size_t bytes) {
  size_t rest = bytes % TILE_BYTES, whole = bytes - rest;
  kernel(operands, whole);
  if (!rest) return;

  int count = operands.source_count;
  char padded[count][TILE_BYTES], *tiles[count];
  memset(padded, 0, sizeof padded);
  for (int source = 0; source < count; source++)
    tiles[source] = memcpy(padded[source], operands.sources[source] + whole, rest);
  kernel((struct operands){tiles, count, tiles, 1}, TILE_BYTES);
  for (int target = 0; target < operands.target_count; target++)
    memcpy(operands.targets[target] + whole, tiles[0], rest);
}
