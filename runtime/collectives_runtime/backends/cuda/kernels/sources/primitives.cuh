// All that is particular to the GPU. The tests put another file in its place to run on CPUs.
// Whatever a peer can see is ordered at system scope, so nothing relies on ranks sharing a GPU.
#pragma once
#include "types.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)

// A 128-bit scalar access is atomic in the PTX memory model. A vector access is not. On a peer's
// memory that holds only with native peer atomics, which planning asks for.
// These two are predicated by hand. Branches cost small calls time, and would let the compiler
// index the caller's array by position, which moves it from registers to memory.
inline void store_relaxed_if(bool condition, Packet* to, Packet value) {
  asm volatile(
      "{ .reg .pred p; .reg .b128 v; setp.ne.u32 p, %3, 0; mov.b128 v, {%1, %2};"
      "  @p st.relaxed.sys.global.b128 [%0], v; }"
      ::"l"(to), "l"(value.low), "l"(value.high), "r"(u32{condition}) : "memory");
}

inline void load_relaxed_if(bool condition, const Packet* from, Packet& value) {
  asm volatile(
      "{ .reg .pred p; .reg .b128 v; setp.ne.u32 p, %3, 0; mov.b128 v, {%0, %1};"
      "  @p ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
      : "+l"(value.low), "+l"(value.high) : "l"(from), "r"(u32{condition}) : "memory");
}

inline void store_relaxed(Packet* to, Packet value) { store_relaxed_if(true, to, value); }

inline Packet load_relaxed(const Packet* from) {
  Packet value;
  asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  return value;
}

inline void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

inline u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// For a converged warp, which loads one address in one access, and so gets one value.
inline u64 load_for_warp(const u64* from) { return *from; }

inline u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

inline Packet load_acquire(const Packet* from) {
  Packet value;
  asm volatile("{ .reg .b128 v; ld.acquire.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  return value;
}

inline void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// These two order only this GPU's threads. The second stores if it finds `expected`.
inline void fence_on_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

inline u64 swap_acquire_on_gpu(u64* to, u64 expected, u64 value) {
  u64 found;
  asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(found) : "l"(to), "l"(expected), "l"(value) : "memory");
  return found;
}

// Ordinary accesses. ONCE marks data that is not needed again, so that it leaves the cache first.
template <bool ONCE>
inline Packet load(const Packet* from) {
  Packet value;
  if (ONCE) {
    asm volatile("ld.global.cs.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  } else {
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  }
  return value;
}

template <bool ONCE>
inline void store(Packet* to, Packet value) {
  if (ONCE) {
    asm volatile("st.global.cs.v2.u64 [%0], {%1, %2};"
                 ::"l"(to), "l"(value.low), "l"(value.high) : "memory");
  } else {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};"
                 ::"l"(to), "l"(value.low), "l"(value.high) : "memory");
  }
}

// Brings a line into the L2 cache. It is a hint, and orders nothing.
inline void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

inline void store_if(bool condition, Packet* to, Packet value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u64 [%0], {%1, %2}; }"
               ::"l"(to), "l"(value.low), "l"(value.high), "r"(u32{condition}) : "memory");
}

// An unsigned integer of 1, 2, 4 or 8 bytes, without a branch. Any other width gives 0.
inline u64 load_unsigned(const void* from, u32 width) {
  u64 a = 0, b = 0, c = 0, d = 0;  // apart, because loads into one register wait for each other
  asm volatile(
      "{ .reg .pred p;"
      "  setp.eq.u32 p, %5, 1; @p ld.global.u8 %0, [%4];"
      "  setp.eq.u32 p, %5, 2; @p ld.global.u16 %1, [%4];"
      "  setp.eq.u32 p, %5, 4; @p ld.global.u32 %2, [%4];"
      "  setp.eq.u32 p, %5, 8; @p ld.global.u64 %3, [%4]; }"
      : "+l"(a), "+l"(b), "+l"(c), "+l"(d) : "l"(from), "r"(width) : "memory");
  return a | b | c | d;
}

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Called between the polls of a wait.
inline void relax() {}

// For about so long, between polls that would take much of the cache's bandwidth.
inline void back_off(u32 nanoseconds) { __nanosleep(nanoseconds); }

// From Hopper on, our kernels are launched while the one before them drains. This waits until
// that one has finished and its writes are visible, as the boundary between kernels would.
inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take its place on the GPU, where it does the same wait. Only for a block
// whose peers are all running, or that kernel could take the room that they need.
inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

inline u16 to_float16(double value) {
  u16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

// Two 16-bit floats in one word, the first in its low half. Each function is one instruction.
template <bool BFLOAT>
inline u32 to_halves(float first, float second) {
  u32 bits;
  if (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

template <bool BFLOAT>
inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
  u32 bits;
  if (BFLOAT) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
  return bits;
}

inline u16 to_bfloat16(float value) { return to_halves<true>(value, 0); }
