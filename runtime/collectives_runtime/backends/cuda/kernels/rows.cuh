// An epilogue on the packets of rows. epilogue_source.py defines it, as macros.
//
// A row is padded to ROW_PACKETS packets of its total, and a thread takes one at a time.
// A reduction is a binary tree of neighbours over each 1024 packets, and those trees follow in
// order. Padding is neutral, so no bit depends on the grid or on the number of rows.
// ops/epilogues.py is the same in NumPy.
#pragma once
#include "pointwise.cuh"
#include "workspace.cuh"

constexpr u32 LANES = PACKET / sizeof(Element);
constexpr u32 WARP = 32, TREE_PACKETS = WARP * WARP;
constexpr bool ROWS_ARE_WHOLE = WIDTH % LANES == 0, IS_PADDED = ROW_PACKETS * LANES != WIDTH;
// Whether a thread may be given a packet that the row does not fill.
constexpr bool HAS_GAPS = IS_PADDED || (TEAM > TREE_PACKETS && TEAM % TREE_PACKETS);

// Where a thread's packet lies.
struct Place {
  u64 index;  // among the packets of all rows
  u64 row, packet;
  bool has_row;

  u32 lanes() const {
    if (!HAS_GAPS || (packet + 1) * LANES <= WIDTH) return LANES;
    return !ROWS_ARE_WHOLE && packet * LANES < WIDTH ? WIDTH % LANES : 0;
  }
};

// What one array holds for one place. It stays packed until it is used, which saves registers.
template <class T, bool BY_ROW, bool BY_COLUMN>
struct Operand {
  static constexpr u32 COUNT = BY_COLUMN ? LANES : 1, BYTES = COUNT * sizeof(T);
  static constexpr u32 PACKETS = (BYTES + PACKET - 1) / PACKET;
  Packet packets[PACKETS];

  Pair<T> get(u32 pair) const {
    const char* bytes = reinterpret_cast<const char*>(packets);
    Pair<T> both;
    if (BY_COLUMN) memcpy(&both, bytes + pair * sizeof both, sizeof both);
    else both = twice(bit_cast<T>(typename Unsigned<sizeof(T)>::Type(packets[0].low)));
    return both;
  }

  void set(u32 pair, Pair<T> both) {
    if (BY_COLUMN) memcpy(reinterpret_cast<char*>(packets) + pair * sizeof both, &both, sizeof both);
    else packets[0].low = bits_of(both[0]);
  }

  static bool is_whole(const char* array) { return !BY_COLUMN || aligned(array); }

  template <bool WHOLE, bool ONCE>
  void read(char* array, Place place) {
    const auto from = piece<WHOLE, ONCE && BY_ROW>(array, place);
    if constexpr (BYTES < PACKET && (WHOLE || !BY_COLUMN)) {
      packets[0] = {from.bytes ? *reinterpret_cast<typename Unsigned<BYTES>::Type*>(from.base) : 0u};
    } else {
      FOR_EACH(k, PACKETS) packets[k] = from.get(k * PACKET);
    }
  }

  template <bool WHOLE, bool ONCE>
  void write(char* array, Place place) const {
    const auto to = piece<WHOLE, ONCE>(array, place);
    if constexpr (BYTES < PACKET && (WHOLE || !BY_COLUMN)) {
      if (!to.bytes || !(BY_COLUMN || place.packet == 0)) return;
      *reinterpret_cast<typename Unsigned<BYTES>::Type*>(to.base) = packets[0].low;
    } else {
      FOR_EACH(k, PACKETS) to.set(k * PACKET, packets[k]);
    }
  }

  template <bool WHOLE, bool ONCE>
  static Piece<WHOLE, ONCE> piece(char* array, Place place) {
    const u64 row = BY_ROW ? place.row : 0;
    const u64 start = !BY_COLUMN              ? row
                      : BY_ROW && !IS_PADDED ? place.index * LANES
                                             : row * WIDTH + place.packet * LANES;
    const u32 count = BY_ROW && !place.has_row ? 0 : BY_COLUMN ? place.lanes() : 1;
    return {array + start * sizeof(T), count * u32{sizeof(T)}};
  }
};

inline bool is_whole(const EpilogueArrays& arrays) {
  bool whole = ROWS_ARE_WHOLE;
#define CHECK_INPUT(k, ...) whole &= Operand<__VA_ARGS__>::is_whole(arrays.inputs[k]);
#define CHECK_RESULT(k, ...) whole &= Operand<__VA_ARGS__>::is_whole(arrays.outputs[k]);
  FOR_EACH_INPUT(CHECK_INPUT) FOR_EACH_RESULT(CHECK_RESULT)
  return whole;
}

template <class T, u32 COUNT, class Combine>
inline T reduce_tree(T (&leaves)[COUNT], Combine combine) {
#pragma unroll
  for (u32 count = COUNT / 2; count; count /= 2) {
    FOR_EACH(k, COUNT / 2) if (k < count) leaves[k] = combine(leaves[2 * k], leaves[2 * k + 1]);
  }
  return leaves[0];
}

// A row's reductions, as far as they are known.
struct Reduced {
#define DECLARE_REDUCED(k, T, ...) T value##k;
  FOR_EACH_REDUCTION(DECLARE_REDUCED)
};

// What two neighbours give to each reduction, and to each result.
struct Outcome {
#define DECLARE_TERM(k, T, ...) Pair<T> term##k;
#define DECLARE_RESULT(k, T, ...) Pair<T> result##k;
  FOR_EACH_REDUCTION(DECLARE_TERM) FOR_EACH_RESULT(DECLARE_RESULT)
};

// The epilogue at one place. `input0` is the total.
struct Stretch {
  Place place;
  Reduced reduced;
#define DECLARE_INPUT(k, ...) Operand<__VA_ARGS__> input##k;
  FOR_EACH_INPUT(DECLARE_INPUT)

  // The inputs from number FIRST on. What does not vary by row may come from a stretch `above`.
  template <bool WHOLE, bool ONCE, u32 FIRST>
  void read(const EpilogueArrays& arrays, const Stretch* above = nullptr) {
#define READ_INPUT(k, T, BY_ROW, BY_COLUMN)               \
  if (above && !BY_ROW) input##k = above->input##k;       \
  else if (k >= FIRST) input##k.template read<WHOLE, ONCE>(arrays.inputs[k], place);
    FOR_EACH_INPUT(READ_INPUT)
  }

  // Each caller wants a part of this, and the compiler drops the rest.
  __forceinline__ Outcome evaluate(u32 pair) const {
    Outcome outcome;
    EVALUATE
    return outcome;
  }

  template <class T, class Term, class Combine>
  T reduce_lanes(Term term, Combine combine, T neutral) const {
    T terms[LANES];
    FOR_EACH(lane, LANES) {
      terms[lane] = lane < place.lanes() ? term(evaluate(lane / 2))[lane % 2] : neutral;
    }
    return reduce_tree(terms, combine);
  }

  // The results that follow a reduction, or those that need none.
  template <bool WHOLE, bool ONCE, bool LATE>
  void write(const EpilogueArrays& arrays) const {
#define WRITE_RESULT(k, ...)                                                 \
  if (LATE == (LATE_RESULTS >> k & 1)) {                                     \
    Operand<__VA_ARGS__> result = {};                                        \
    FOR_EACH(pair, LANES / 2) result.set(pair, evaluate(pair).result##k);    \
    result.template write<WHOLE, ONCE>(arrays.outputs[k], place);            \
  }
    FOR_EACH_RESULT(WRITE_RESULT)
  }
};

// For FOR_EACH_REDUCTION: names the parts of reduction k.
#define NAME_REDUCTION(k, T, COMBINE, NEUTRAL)                            \
  const auto term = [](const Outcome& outcome) { return outcome.term##k; }; \
  const auto combine = [](T a, T b) { return COMBINE(a, b); };            \
  const auto known = [](Reduced& reduced) -> T& { return reduced.value##k; }; \
  const T neutral = bit_cast<T>(NEUTRAL);

// Among each COUNT neighbours of a warp, which all get the result.
template <u32 COUNT, class T, class Combine>
inline T reduce_warp(T value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < COUNT && distance < WARP; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

constexpr u32 power_of_two_from(u32 count) { return count > 1 ? 2 * power_of_two_from((count + 1) / 2) : 1; }

// Reduces among each THREADS neighbours of a block, for up to MOST rows at once. All its threads
// make the same calls. Buffers alternate, so one barrier is enough for each.
template <u32 MOST>
class BlockReduction {
 public:
  // Each warp has reduced its own `values`, of which `wanted(n)` says which count.
  template <u32 THREADS, class T, u32 N, class Combine, class Wanted>
  void join_warps(T (&values)[N], Combine combine, T neutral, Wanted wanted) {
    constexpr u32 WARPS = THREADS / WARP, LEAVES = power_of_two_from(WARPS);
    // One wide load is quicker than the shuffles that it saves.
    constexpr u32 EACH = LEAVES < 4 ? LEAVES : 4;
    if constexpr (WARPS > 1) {
      __shared__ Packet memory[2][MOST][WARP * sizeof(T) / PACKET];
      const auto partials = [&, turn = turn_ ^= 1](u32 n) { return (T*)memory[turn][n]; };
      const u32 warp = threadIdx.x / WARP, first = threadIdx.x % (LEAVES / EACH) * EACH;
      FOR_EACH(n, N) if (wanted(n) && threadIdx.x % WARP == 0) partials(n)[warp] = values[n];
      __syncthreads();
      FOR_EACH(n, N) if (wanted(n)) {
        const T* team = partials(n) + warp / WARPS * WARPS;
        T leaves[EACH];
        FOR_EACH(k, EACH) leaves[k] = first + k < WARPS ? team[first + k] : neutral;
        values[n] = reduce_warp<LEAVES / EACH>(reduce_tree(leaves, combine), combine);
      }
    }
  }

 private:
  u32 turn_ = 0;
};
