// Kernels for the tests: a delay, and data that is made and checked without the host.
using i64 = long long;

extern "C" __global__ void occupy(i64 nanoseconds) {
  i64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}

// 0 to 15, so that sums over 8 ranks are exact in every type.
__device__ int value(i64 seed, int rank, i64 index) {
  const unsigned long long mixed =
      (seed * 8 + rank + 1) * 0x9e3779b97f4a7c15ull + index * 0xd6e8feb86659fd93ull;
  return (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9ull >> 60;
}

// The sum of those values over the ranks in a bit mask, as the bits of a type.
__device__ i64 expected(i64 type, i64 seed, i64 ranks, i64 index) {
  int total = 0;
  for (int rank = 0; rank < 8; ++rank) total += ranks >> rank & 1 ? value(seed, rank, index) : 0;
  if (type == 2) return __float_as_uint(total) >> 16;
  return type == 4 ? __float_as_uint(total) : total;
}

#define EACH(i, count) \
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

// `type` is also the width: int8, bfloat16, float32 or int64.
extern "C" __global__ void fill(char* array, i64 count, i64 type, i64 seed, i64 ranks) {
  EACH(i, count) {
    const i64 bits = expected(type, seed, ranks, i);
    for (int byte = 0; byte < type; ++byte) array[i * type + byte] = bits >> 8 * byte;
  }
}

// Adds to tally[0] the elements that are right, and to tally[1] those that are wrong.
extern "C" __global__ void verify(const char* array, i64 count, i64 type, i64 seed, i64 ranks,
                                  unsigned long long* tally) {
  unsigned long long counts[2] = {};
  EACH(i, count) {
    const i64 bits = expected(type, seed, ranks, i);
    bool wrong = false;
    for (int byte = 0; byte < type; ++byte) {
      wrong |= array[i * type + byte] != char(bits >> 8 * byte);
    }
    ++counts[wrong];
  }
  for (int k = 0; k < 2; ++k) if (counts[k]) atomicAdd(tally + k, counts[k]);
}
