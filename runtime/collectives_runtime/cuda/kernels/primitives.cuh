// All that is particular to the GPU. The tests put another file in its place to run on CPUs.
// Whatever a peer can see is ordered at system scope, so nothing relies on ranks sharing a GPU.
#pragma once
#include "types.cuh"

// Two blocks of 512 threads fit on a multiprocessor: resident_blocks() counts on that.
#define KERNEL extern "C" __global__ void __launch_bounds__(512, 2)

// A 128-bit scalar access is atomic in the PTX memory model. A vector access is not.
inline void store_relaxed(Packet* to, Packet value) {
  asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2}; st.relaxed.sys.global.b128 [%0], v; }"
               ::"l"(to), "l"(value.low), "l"(value.high) : "memory");
}

inline Packet load_relaxed(const Packet* from) {
  Packet value;
  asm volatile("{ .reg .b128 v; ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  return value;
}

// Predicated by hand: a branch would let the compiler index the caller's array by position, which
// moves it from registers to memory.
inline void load_relaxed_if(bool condition, const Packet* from, Packet& value) {
  asm volatile(
      "{ .reg .pred p; .reg .b128 v; setp.ne.u32 p, %3, 0; mov.b128 v, {%0, %1};"
      "  @p ld.relaxed.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
      : "+l"(value.low), "+l"(value.high) : "l"(from), "r"(u32{condition}) : "memory");
}

inline Packet load_acquire(const Packet* from) {
  Packet value;
  asm volatile("{ .reg .b128 v; ld.acquire.sys.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(value.low), "=l"(value.high) : "l"(from) : "memory");
  return value;
}

inline u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

inline u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

inline void store_release(u64* to, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

inline void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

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

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Called between the polls of a wait.
inline void relax() {}

// From Hopper on, our kernels are launched while the one before them drains. This waits until
// that one has finished and its writes are visible, as the boundary between kernels would.
inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#if TRIGGER == 2
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
}

// Lets the next kernel take its place on the GPU, where it does the same wait.
inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900 && TRIGGER == 1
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

inline u16 to_bfloat16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
