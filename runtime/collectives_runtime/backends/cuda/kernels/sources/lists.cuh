// The members of a bucket, addressed as the one packed array that ops/buckets.py describes.
#pragma once
#include "pieces.cuh"

struct List {
  u32 count, row_bytes;
  u32 starts[MAX_BUCKET_ARRAYS], lengths[MAX_BUCKET_ARRAYS];
  char* inputs[MAX_BUCKET_ARRAYS];
  char* outputs[MAX_BUCKET_ARRAYS];
};

// A list's inputs, or its outputs.
struct Members {
  const List& list;
  char* const* arrays;
};

// Like a Piece. Members start on packets, so no packet spans two.
struct ListedPiece {
  Members members;
  u32 start, bytes;

  Packet get(u32 at) const { return at < bytes ? from(start + at).get(0) : Packet{}; }

  void set(u32 at, Packet packet) const {
    if (at < bytes) from(start + at).set(0, packet);
  }

  // The rest of the member's piece.
  Piece<false> from(u32 packed) const {
    const List& list = members.list;
    const u32 row = packed / list.row_bytes, in_row = packed % list.row_bytes;
    u32 member = 0;
#pragma unroll
    for (u32 step = MAX_BUCKET_ARRAYS / 2; step; step /= 2) {
      if (member + step < list.count && list.starts[member + step] <= in_row) member += step;
    }
    const u32 length = list.lengths[member], inside = in_row - list.starts[member];
    return {members.arrays[member] + row * length + inside, length - inside};
  }
};

template <bool WHOLE, bool ONCE>
inline ListedPiece piece_of(Members members, i64 start, u32 bytes) {
  return {members, static_cast<u32>(start), bytes};
}
