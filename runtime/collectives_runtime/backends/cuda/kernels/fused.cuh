// The input and output of an all-reduce that has an epilogue. Its protocol sees padded rows as one
// flat array, and slices hold whole rows. The TEAM threads that take a row's packets get there
// together, since a sweep of the grid holds whole teams. In place is as safe as without it.
#pragma once
#include "rows.cuh"
#include "turn.cuh"

inline Place place_in_piece(i64 start, u32 bytes, u32 at) {
  const u32 index = u32(u64(start) / PACKET) + at / PACKET;
  const u32 packet = (REDUCES ? at / PACKET : index) % u32{ROW_PACKETS};
  return {index, index / u32{ROW_PACKETS}, packet, at < bytes};
}

struct Input {
  char* array;
};

// Like a Piece.
template <bool WHOLE, bool ONCE>
struct PieceOfRows {
  char* array;
  i64 start;
  u32 bytes;

  Packet get(u32 at) const {
    if (!IS_PADDED) return Piece<WHOLE, ONCE>{array + start, bytes}.get(at);
    Operand<Element, true, true> operand;
    operand.read<WHOLE, ONCE>(array, place_in_piece(start, bytes, at));
    return operand.packets[0];
  }
};

template <bool WHOLE, bool ONCE>
inline PieceOfRows<WHOLE, ONCE> piece_of(Input input, i64 start, u32 bytes) {
  return {input.array, start, bytes};
}

inline bool is_whole(const Arguments& args, char*, char*) { return is_whole(args.epilogue); }

// Reduces among a team that spans blocks, through this rank's workspace.
//
// Visibility: a warp's partial travels with its call and step in one atomic 128-bit write, so it
// is its own signal. Reuse: steps alternate between two buffers. A warp posts step s + 2 after it
// has had every partial of s + 1, which each warp posts after it has read those of s.
class GridReduction {
 public:
  explicit GridReduction(const Turn& turn) : turn_(turn) {}

  template <class T, u32 N, class Combine, class Wanted>
  bool join_warps(T (&values)[N], Combine combine, T neutral, Wanted wanted) {
    constexpr u32 WARPS = TEAM / WARP;
    const u64 tag = turn_.step_word(++step_);
    auto& partials = turn_.args.own->partials[step_ % 2];
    const u32 warp = thread_index() / WARP, lane = threadIdx.x % WARP;
    FOR_EACH(n, N) {
      store_relaxed_if(wanted(n) && lane == 0, &partials[n][warp], {bits_of(values[n]), tag});
      values[n] = neutral;
    }
#pragma unroll 1
    for (u32 leaf = lane; leaf - lane < WARPS; leaf += WARP) {
      Packet seen[N];
      FOR_EACH(n, N) seen[n] = {bits_of(neutral), tag};
      const bool came = turn_.wait([&] {
        FOR_EACH(n, N) {
          const Packet* slot = &partials[n][warp / WARPS * WARPS + leaf];
          load_relaxed_if(wanted(n) && leaf < WARPS, slot, seen[n]);
        }
        bool all = true;
        FOR_EACH(n, N) all &= seen[n].high == tag;
        return all;
      });
      if (!came) return false;
      FOR_EACH(n, N) if (wanted(n)) {
        const T partial = bit_cast<T>(decltype(bits_of(neutral))(seen[n].low));
        values[n] = combine(values[n], reduce_warp<WARP>(partial, combine));
      }
    }
    return true;
  }

 private:
  const Turn& turn_;
  u32 step_ = 0;
};

// As in outputs.cuh. A thread whose wait has failed leaves the kernel, which no barrier of its
// block then waits for. Its team's results are lost with the call, and none is ever sent.
template <bool WHOLE, bool ONCE = false>
class Output {
 public:
  Output(const Turn& turn, char*) : args_(turn.args), grid_(turn) {}

  auto open(u32 r, u32 at) {
    return [batch = read<1>(at, [r](u32) { return r; }, all), this](Packet total) mutable {
      return finish(batch, {total}, all);
    };
  }

  auto open_peers(u32 at) {
    const auto is_peer = [me = args_.me()](u32 r) { return r != me; };
    return [batch = read<RANKS>(at, [](u32 r) { return r; }, is_peer), is_peer,
            this](const Packet(&totals)[RANKS]) mutable { return finish(batch, totals, is_peer); };
  }

 private:
  static constexpr bool IS_WHOLE = WHOLE && ROWS_ARE_WHOLE;

  // Rows that go through the epilogue together, and so share its barriers.
  template <u32 N>
  struct Batch {
    Stretch rows[N];
  };

  const Arguments& args_;
  BlockReduction<RANKS> block_;
  GridReduction grid_;

  static bool all(u32) { return true; }

  template <u32 N, class SliceOf, class Wanted>
  __forceinline__ Batch<N> read(u32 at, SliceOf slice_of, Wanted wanted) const {
    Batch<N> batch = {};
    FOR_EACH(n, N) {
      const Peer& peer = args_.peers[slice_of(n)];
      Stretch& row = batch.rows[n];
      row.place = place_in_piece(peer.receive_start, wanted(n) ? peer.receive_bytes : 0, at);
      row.read<IS_WHOLE, ONCE, 1>(args_.epilogue, REDUCES && n ? batch.rows : nullptr);
    }
    return batch;
  }

  template <u32 N, class Wanted>
  __forceinline__ bool finish(Batch<N>& batch, const Packet (&totals)[N], Wanted wanted) {
    Stretch(&rows)[N] = batch.rows;
    FOR_EACH(n, N) if (wanted(n)) {
      rows[n].input0.packets[0] = totals[n];
      rows[n].template write<IS_WHOLE, ONCE, false>(args_.epilogue);
    }
#define REDUCE_ROWS(k, T, ...)                                                           \
  {                                                                                      \
    NAME_REDUCTION(k, T, __VA_ARGS__)                                                    \
    T values[N] = {};                                                                    \
    FOR_EACH(n, N) if (wanted(n)) {                                                      \
      values[n] = reduce_warp<TEAM>(rows[n].reduce_lanes(term, combine, neutral), combine); \
    }                                                                                    \
    if (!join_warps(values, combine, neutral, wanted)) return false;                     \
    FOR_EACH(n, N) known(rows[n].reduced) = values[n];                                   \
  }
    FOR_EACH_REDUCTION(REDUCE_ROWS)
    FOR_EACH(n, N) if (wanted(n)) rows[n].template write<IS_WHOLE, ONCE, true>(args_.epilogue);
    return true;
  }

  template <class T, u32 N, class Combine, class Wanted>
  __forceinline__ bool join_warps(T (&values)[N], Combine combine, T neutral, Wanted wanted) {
    if constexpr (SPANS_BLOCKS) return grid_.join_warps(values, combine, neutral, wanted);
    else block_.template join_warps<TEAM>(values, combine, neutral, wanted);
    return true;
  }
};
