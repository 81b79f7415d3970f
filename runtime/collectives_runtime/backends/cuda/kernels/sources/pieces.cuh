// A user's array as packets. Packets count from the start of a piece, never from an aligned
// address, so ranks whose arrays differ in alignment still pair the same elements.
#pragma once
#include "primitives.cuh"

template <class... Values>
inline bool aligned(Values... values) {
  return ((u64)values | ...) % PACKET == 0;
}

template <class Unit>
inline Packet load_units(const char* from, u32 bytes) {
  Packet packet = {};
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += sizeof(Unit)) {
    const u64 unit = *reinterpret_cast<const Unit*>(from + at);
    if (at < 8) packet.low |= unit << 8 * at;
    else packet.high |= unit << 8 * (at - 8);
  }
  return packet;
}

template <class Unit>
inline void store_units(char* to, u32 bytes, Packet packet) {
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += sizeof(Unit)) {
    *reinterpret_cast<Unit*>(to + at) = at < 8 ? packet.low >> 8 * at : packet.high >> 8 * (at - 8);
  }
}

// An offset past the end of every piece.
constexpr u32 NOWHERE = ~0u;

// `bytes` bytes from `base`, accessed a packet at a time by byte offset. Past the end, loads give
// zeros and stores do nothing. WHOLE promises that base and bytes are multiples of a packet.
template <bool WHOLE, bool ONCE = false>
struct Piece {
  char* base;
  u32 bytes;

  Packet get(u32 at) const {
    if (at >= bytes) return {};
    const char* from = base + at;
    const u32 left = least(bytes - at, PACKET);
    if (WHOLE || aligned(from, left)) return load<ONCE>(reinterpret_cast<const Packet*>(from));
    return ((u64)from | left) % 4 ? load_units<u8>(from, left) : load_units<u32>(from, left);
  }

  void set(u32 at, Packet packet) const {
    if (at >= bytes) return;
    char* to = base + at;
    const u32 left = least(bytes - at, PACKET);
    if (WHOLE || aligned(to, left)) store<ONCE>(reinterpret_cast<Packet*>(to), packet);
    else if (((u64)to | left) % 4) store_units<u8>(to, left, packet);
    else store_units<u32>(to, left, packet);
  }
};

template <bool WHOLE, bool ONCE>
inline Piece<WHOLE, ONCE> piece_of(char* array, i64 start, u32 bytes) {
  return {array + start, bytes};
}

inline u32 lane_id() { return threadIdx.x % WARP; }
inline u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
inline u32 thread_count() { return gridDim.x * blockDim.x; }

#define FOR_EACH_INDEX(i, count) \
  _Pragma("unroll 1") for (i64 i = thread_index(); i < (count); i += thread_count())

// The bytes that the grid takes at a time. With an epilogue, that is whole teams of threads.
inline u32 sweep_bytes() {
  return (SPANS_BLOCKS ? thread_count() / TEAM * TEAM : thread_count()) * PACKET;
}

inline u32 first_offset() {
  const u32 at = thread_index() * PACKET;
  return !SPANS_BLOCKS || at < sweep_bytes() ? at : NOWHERE;
}

// All ranks use one grid, so the packet at an offset belongs to the same block and thread on each.
#define FOR_EACH_PACKET(at, begin, end) \
  _Pragma("unroll 1") for (u32 at = (begin) + first_offset(); at < (end); at += sweep_bytes())

// The same from 0, until a visit fails, with what `fetch` gives for each offset. The caller has
// `fetched` that for the first one.
template <class Fetched, class Fetch, class Visit>
__forceinline__ bool for_each_fetched(u32 end, Fetched fetched, Fetch fetch, Visit visit) {
  u32 at = first_offset();
  if (at >= end) return true;
#pragma unroll 1
  for (; visit(at, fetched); fetched = fetch(at)) {
    at += sweep_bytes();
    if (__builtin_expect(at >= end, true)) return true;
  }
  return false;
}

#define FOR_EACH(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); ++i)
#define FOR_EACH_RANK(r) FOR_EACH(r, RANKS)
