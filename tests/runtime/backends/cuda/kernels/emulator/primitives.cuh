// Takes the place of the kernels' primitives.cuh, so that the real source runs on CPUs.
// Each block is an OS thread. Its CUDA threads are coroutines that take turns at every poll and
// barrier, and at random accesses, so that a missing barrier shows as a wrong result.
#pragma once
// Only C's headers: those of C++ would take most of the time of each of a hundred builds.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include "types.cuh"

#define KERNEL static void
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static thread_local

struct Index {
  u32 x;
};
inline thread_local Index threadIdx, blockIdx, blockDim, gridDim;

// Threads that meet. As on a GPU, those that have left the kernel are not waited for.
struct Meeting {
  u32 running = 0, arrived = 0, generation = 0;
  u64 brought[2][32] = {};
};

struct Grid {
  void (*kernel)(void** arguments);
  void** arguments;
  u32 blocks, threads;
};

struct Block {
  Grid grid;
  u32 index, random;
  pthread_t thread;
  ucontext_t scheduler, *threads;
  Meeting all, warps[32];
};
inline thread_local Block* block;

inline void relax() { swapcontext(&block->threads[threadIdx.x], &block->scheduler); }
inline void back_off(u32) {}
inline void stumble() {
  block->random = block->random * 48271ull % 2147483647;
  if (block->random % 16 == 0) relax();
}

// Ors `value` into one slot, and returns another as it is once all have come.
inline u64 meet(Meeting& meeting, u32 own_slot, u64 value, u32 other_slot) {
  const u32 generation = meeting.generation;
  meeting.brought[generation % 2][own_slot] |= value;
  for (++meeting.arrived; meeting.generation == generation; relax()) {
    if (meeting.arrived < meeting.running) continue;
    meeting.arrived = 0;
    memset(meeting.brought[++meeting.generation % 2], 0, sizeof meeting.brought[0]);
    break;
  }
  return meeting.brought[generation % 2][other_slot];
}

template <class T>
inline T __shfl_sync(u32, T value, u32 source) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = meet(block->warps[threadIdx.x / 32], threadIdx.x % 32, bits, source);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
inline T __shfl_xor_sync(u32 mask, T value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline u32 __ballot_sync(u32, bool vote) {
  return meet(block->warps[threadIdx.x / 32], 0, u32{vote} << threadIdx.x % 32, 0);
}
inline u32 __reduce_or_sync(u32, u32 bits) { return meet(block->warps[threadIdx.x / 32], 0, bits, 0); }
inline bool __all_sync(u32 mask, bool vote) { return !__ballot_sync(mask, !vote); }

inline bool __syncthreads_or(bool vote) { return meet(block->all, 0, vote, 0); }
inline void __syncthreads() { __syncthreads_or(false); }

inline void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void fence_on_gpu() { fence(); }

// Aligned 16-byte moves are atomic on x86 processors with AVX, and fault when misaligned.
using Vector [[gnu::vector_size(16)]] = u64;
inline Packet load_relaxed(const Packet* from) {
  stumble();
  return bit_cast<Packet>(Vector(*reinterpret_cast<const volatile Vector*>(from)));
}
inline void store_relaxed(Packet* to, Packet value) {
  stumble();
  *reinterpret_cast<volatile Vector*>(to) = bit_cast<Vector>(value);
}
inline Packet load_acquire(const Packet* from) { return load_relaxed(from); }
inline void load_relaxed_if(bool condition, const Packet* from, Packet& value) {
  if (condition) value = load_relaxed(from);
}
inline void store_relaxed_if(bool condition, Packet* to, Packet value) {
  if (condition) store_relaxed(to, value);
}
inline void store_if(bool condition, Packet* to, Packet value) {
  if (condition) store_relaxed(to, value);
}
template <bool>
inline Packet load(const Packet* from) { return load_relaxed(from); }
template <bool>
inline void store(Packet* to, Packet value) { store_relaxed(to, value); }

inline u64 load_unsigned(const void* from, u32 width) {
  u64 value = 0;
  if (width) memcpy(&value, from, width);
  return value;
}
inline u64 load_relaxed(const u64* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
inline void store_relaxed(u64* to, u64 value) { __atomic_store_n(to, value, __ATOMIC_RELAXED); }
inline u64 load_for_warp(const u64* from) { return __shfl_sync(~0u, load_relaxed(from), 0); }
inline u64 load_acquire(const u64* from) { return __atomic_load_n(from, __ATOMIC_ACQUIRE); }
inline void store_release(u64* to, u64 value) { __atomic_store_n(to, value, __ATOMIC_RELEASE); }
inline u64 atomicOr(u64* to, u64 value) { return __atomic_fetch_or(to, value, __ATOMIC_RELAXED); }
inline u64 atomicAdd(u64* to, u64 value) { return __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }
inline u64 swap_acquire_on_gpu(u64* to, u64 expected, u64 value) {
  return __sync_val_compare_and_swap(to, expected, value);
}
inline u32 atomicInc(u32* to, u32 last) {
  u32 old = __atomic_load_n(to, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(to, &old, old < last ? old + 1 : 0, true, 0, 0)) continue;
  return old;
}

inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}
inline void prefetch(const void*) {}

inline float from_float16(u16 bits) { return bit_cast<_Float16>(bits); }
inline u16 to_float16(float value) { return bit_cast<u16>(static_cast<_Float16>(value)); }
inline u16 to_float16(double value) { return bit_cast<u16>(static_cast<_Float16>(value)); }
inline u16 to_bfloat16(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool BFLOAT>
inline u32 to_halves(float first, float second) {
  if (BFLOAT) return to_bfloat16(first) | u32{to_bfloat16(second)} << 16;
  return to_float16(first) | u32{to_float16(second)} << 16;
}

// It is used only where the product or the sum is exact.
template <bool BFLOAT>
inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  const auto wide = [](u16 x) { return BFLOAT ? bit_cast<float>(u32{x} << 16) : from_float16(x); };
  const auto half = [&](u32 at) { return wide(a >> at) * wide(b >> at) + wide(c >> at); };
  return to_halves<BFLOAT>(half(0), half(16));
}

inline void* run_block(void* given) {
  constexpr size_t STACK = 32 << 10;
  Block& state = *(block = static_cast<Block*>(given));
  const u32 threads = state.grid.threads;
  blockIdx = {state.index}, blockDim = {threads}, gridDim = {state.grid.blocks};
  state.threads = new ucontext_t[threads]();
  char* const stacks = new char[threads * STACK];
  for (u32 t = 0; t < threads; ++t) {
    ++state.all.running, ++state.warps[t / 32].running;
    getcontext(&state.threads[t]);
    state.threads[t].uc_stack = {&stacks[t * STACK], 0, STACK};
    state.threads[t].uc_link = &state.scheduler;
    makecontext(&state.threads[t], [] {
      block->grid.kernel(block->grid.arguments);
      block->threads[threadIdx.x].uc_link = nullptr;
      --block->all.running, --block->warps[threadIdx.x / 32].running;
    }, 0);
  }
  while (state.all.running) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      ucontext_t& thread = state.threads[threadIdx.x];
      if (thread.uc_link) swapcontext(&state.scheduler, &thread);
    }
    sched_yield();
  }
  delete[] stacks;
  delete[] state.threads;
  return nullptr;
}

// Calls `kernel` with the values that `arguments` points to, after those already `taken`.
template <class... Parameters, class... Taken>
void unpack(void (*kernel)(Parameters...), void** arguments, Taken... taken) {
  if constexpr (sizeof...(Taken) == sizeof...(Parameters)) {
    kernel(*static_cast<Parameters*>(taken)...);
  } else {
    unpack(kernel, arguments + 1, taken..., *arguments);
  }
}

// Like cuLaunchKernel, but returns when the kernel has ended.
template <class Kernel>
void run_grid(Kernel* kernel, u32 blocks, u32 threads, void** arguments) {
  static Kernel* const only = kernel;  // a build has one
  static u32 seed;
  const Grid grid = {[](void** given) { unpack(only, given); }, arguments, blocks, threads};
  Block* const all = new Block[blocks];
  for (u32 b = 0; b < blocks; ++b) {
    all[b] = {grid, b, __atomic_add_fetch(&seed, 1, __ATOMIC_RELAXED)};
    if (pthread_create(&all[b].thread, nullptr, run_block, &all[b])) abort();
  }
  for (u32 b = 0; b < blocks; ++b) pthread_join(all[b].thread, nullptr);
  delete[] all;
}
