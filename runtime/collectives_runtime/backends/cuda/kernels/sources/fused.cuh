// The input and output of an all-reduce that has an epilogue. Its protocol sees padded rows as one
// flat array, and slices hold whole rows. The TEAM threads that take a row's packets get there
// together, since a sweep of the grid holds whole teams. In place is as safe as without it.
#pragma once
#include "rows.cuh"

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

// As in outputs.cuh. A thread whose wait has failed leaves the kernel, which no barrier of its
// block then waits for. Its team's results are lost with the call, and none is ever sent.
template <bool WHOLE, bool ONCE = false>
class Output {
 public:
  Output(const Sync& sync, char*) : args_(sync.args), grid_(sync) {}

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
  BlockReduction<TEAM, RANKS> block_;
  GridReduction grid_;

  static bool all(u32) { return true; }

  auto& team() {
    if constexpr (SPANS_BLOCKS) return grid_;
    else return block_;
  }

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
    const bool came = for_each_reduction([&](auto reduction) {
      using R = decltype(reduction);
      typename R::Type values[N] = {};
      FOR_EACH(n, N) if (wanted(n)) values[n] = rows[n].template reduce<R, TEAM>();
      if (!team().template join_warps<R>(values, wanted)) return false;
      FOR_EACH(n, N) R::within(rows[n].reduced) = values[n];
      return true;
    });
    if (!came) return false;
    FOR_EACH(n, N) if (wanted(n)) rows[n].template write<IS_WHOLE, ONCE, true>(args_.epilogue);
    return true;
  }
};
