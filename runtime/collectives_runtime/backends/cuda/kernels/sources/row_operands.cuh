// An epilogue's arrays, a packet of the total at a time. A row is padded to ROW_PACKETS of those.
#pragma once
#include "pointwise.cuh"

constexpr u32 TREE_PACKETS = WARP * WARP;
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

  // Less than a packet, which moves in one access.
  template <bool WHOLE>
  static constexpr bool IS_ONE_WORD = BYTES < PACKET && (WHOLE || !BY_COLUMN);
  using Word = Unsigned<BYTES < PACKET ? BYTES : 1>;

  Pair<T> get(u32 pair) const {
    const char* bytes = reinterpret_cast<const char*>(packets);
    Pair<T> both;
    if (BY_COLUMN) memcpy(&both, bytes + pair * sizeof both, sizeof both);
    else both = twice(from_bits<T>(packets[0].low));
    return both;
  }

  void set(u32 pair, Pair<T> both) {
    char* bytes = reinterpret_cast<char*>(packets);
    if (BY_COLUMN) memcpy(bytes + pair * sizeof both, &both, sizeof both);
    else packets[0].low = bits_of(both[0]);
  }

  static bool is_whole(const char* array) { return !BY_COLUMN || aligned(array); }

  template <bool WHOLE, bool ONCE>
  void read(char* array, Place place) {
    const auto from = piece<WHOLE, ONCE && BY_ROW>(array, place);
    if constexpr (IS_ONE_WORD<WHOLE>) {
      packets[0] = {from.bytes ? *reinterpret_cast<Word*>(from.base) : 0u};
    } else {
      FOR_EACH(k, PACKETS) packets[k] = from.get(k * PACKET);
    }
  }

  template <bool WHOLE, bool ONCE>
  void write(char* array, Place place) const {
    const auto to = piece<WHOLE, ONCE>(array, place);
    if constexpr (IS_ONE_WORD<WHOLE>) {
      const bool is_ours = to.bytes && (BY_COLUMN || place.packet == 0);
      if (is_ours) *reinterpret_cast<Word*>(to.base) = packets[0].low;
    } else {
      FOR_EACH(k, PACKETS) to.set(k * PACKET, packets[k]);
    }
  }

  template <bool WHOLE, bool ONCE>
  static Piece<WHOLE, ONCE> piece(char* array, Place place) {
    const u64 row = BY_ROW ? place.row : 0;
    const u64 start = !BY_COLUMN             ? row
                      : BY_ROW && !IS_PADDED ? place.index * LANES
                                             : row * WIDTH + place.packet * LANES;
    const u32 count = BY_ROW && !place.has_row ? 0 : BY_COLUMN ? place.lanes() : 1;
    return {array + start * sizeof(T), count * u32{sizeof(T)}};
  }
};
