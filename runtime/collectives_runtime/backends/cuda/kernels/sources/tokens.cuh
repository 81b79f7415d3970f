// The arguments of expert dispatch and combine, and what both protocols do with them. The arrays
// have the names that ops/experts.py gives them, and abi.py mirrors the structs.
//
// A few tokens take as long as their instructions take to fetch. So a kernel is compiled for one
// shape of token, and holds no code for any other.
#pragma once
#include "sync.cuh"
#include "token_rows.cuh"

// A token travels as the packets of its row, then those of its scales, and one for each choice.
constexpr u32 ROW_BYTES = TOKEN_ROW_BYTES, SCALE_BYTES = TOKEN_SCALE_BYTES, TOP_K = TOKEN_TOP_K;
constexpr u32 SCALES_START = in_whole_packets(ROW_BYTES);
constexpr u32 CHOICES_START = SCALES_START + in_whole_packets(SCALE_BYTES);
constexpr u32 TOKEN_BYTES = CHOICES_START + TOP_K * PACKET;

template <bool ONCE = false>
inline auto token_row(char* array, u32 row) {
  return row_of<TOKEN_IS_WHOLE, ONCE>(array, row, ROW_BYTES);
}

inline auto token_scales(char* array, u32 row) {
  return row_of<TOKEN_IS_WHOLE && SCALE_BYTES % PACKET == 0>(array, row, SCALE_BYTES);
}

inline bool owns(u32 position, i32 id) {
  return u32(id) - position * TOKEN_EXPERTS_PER_RANK < TOKEN_EXPERTS_PER_RANK;
}

struct TokenSizes {
  u32 tokens, max_tokens;
  u32 id_words, unused;

  u32 slot(u32 position, u32 token) const { return position * max_tokens + token; }

  // Where a `went` has the number of its dispatch.
  u32 origin_index() const { return max_tokens * RANKS; }
};

struct Dispatch : TokenSizes {
  char* x;
  const i32* ids;
  const float* weights;
  union {
    char* scales;
    const i32* earlier_went;  // of a backward, and otherwise null
  };
  i32* inbox_ids;
  float* inbox_weights;
  i32 *went, *came;
  char *inbox, *inbox_scales;

  const i32* origin() const {
    return !SCALE_BYTES && earlier_went ? earlier_went + origin_index() : nullptr;
  }

  // Its lower word, or -1 past the end. A wrong id may so send its row, but arrives as none.
  i32 id(u32 token, u32 k = lane_id()) const {
    return token < tokens && k < TOP_K ? ids[(token * TOP_K + k) * id_words] : -1;
  }

  // A bit for each position that a token goes to. A whole warp calls this, each lane with its `id`.
  u32 destinations(u32 token, i32 own) const {
    u32 mask = 0;
#pragma unroll 1
    for (u32 next = WARP;; own = id(token, next + lane_id()), next += WARP) {
      FOR_EACH_RANK(r) mask |= u32{owns(r, own)} << r;
      if (next >= TOP_K) return __reduce_or_sync(~0u, mask);
    }
  }

  // A whole warp calls this.
  void set_went(const Sync& sync, u32 token, u32 destinations) const {
    const u32 r = lane_id(), me = sync.args.me();
    if (token == 0 && r == 0) went[origin_index()] = sync.sequence();
    if (r < RANKS) went[token * RANKS + r] = destinations >> r & 1 ? slot(me, token) : -1;
  }
};

// The packet at one offset of one token, whatever it holds.
class TokenPacket {
 public:
  TokenPacket(const Dispatch& call, u32 token, u32 at) : call_(call), token_(token), at_(at) {}

  // A posted row is not read again, so leaves the cache to the posts.
  Packet load() const {
    if (token_ >= call_.tokens) return {};
    if (is_scale()) return token_scales(call_.scales, token_).get(at_ - SCALES_START);
    if (!is_choice()) return token_row<TOKEN_POSTS>(call_.x, token_).get(at_);
    const u32 entry = token_ * TOP_K + k();
    const i32* words = call_.ids + entry * call_.id_words;
    const i32 low = words[0], last = words[call_.id_words - 1];
    const i64 given = call_.id_words == 2 ? i64{last} << 32 | u32(low) : low;
    return bit_cast<Packet>(Choice{given == low ? low : -1, call_.weights[entry], given});
  }

  // An id that is out of range fails the call, and belongs to no rank.
  bool check(const Sync& sync, Packet packet) const {
    constexpr i64 EXPERTS = RANKS * TOKEN_EXPERTS_PER_RANK;
    const i64 id = bit_cast<Choice>(packet).given;
    if (__builtin_expect(!is_choice() || (-1 <= id && id < EXPERTS), true)) return true;
    return sync.refuse(NO_SUCH_EXPERT, {sync.args.me(), token_, id, EXPERTS});
  }

  // Into the arrays of `receiver`, which lie `shift` bytes from this rank's. The choices of a token
  // that does not come are written too, as none.
  void store(u32 sender, u32 receiver, i64 shift, Packet packet, bool comes) const {
    const auto theirs = [&](auto* array) { return decltype(array)((char*)array + shift); };
    const u32 slot = call_.slot(sender, token_), entry = slot * TOP_K + k();
    if (comes) token_row(theirs(call_.inbox), slot).set(at_, packet);
    if (comes && is_scale()) {
      token_scales(theirs(call_.inbox_scales), slot).set(at_ - SCALES_START, packet);
    }
    if (!is_choice()) return;
    const Choice choice = bit_cast<Choice>(packet);
    theirs(call_.inbox_ids)[entry] = comes & owns(receiver, choice.id) ? choice.id : -1;
    theirs(call_.inbox_weights)[entry] = comes ? choice.weight : 0;
    if (k() == 0) theirs(call_.came)[slot] = comes ? slot : -1;
  }

 private:
  struct Choice {
    i32 id;
    float weight;
    i64 given;
  };

  const Dispatch& call_;
  u32 token_, at_;

  u32 k() const { return (at_ - CHOICES_START) / PACKET; }
  bool is_choice() const { return k() < TOP_K; }
  bool is_scale() const { return at_ - SCALES_START < SCALE_BYTES; }
};

struct Combine : TokenSizes {
  const i32 *went, *came;
  char *outbox, *out;

  const i32* origin() const { return went + origin_index(); }

  // Lane r loads a token's entry for position r, and `positions` makes a bit of each.
  i32 went_to(u32 token) const {
    return lane_id() < RANKS && token < tokens ? went[token * RANKS + lane_id()] : -1;
  }
  i32 came_from(u32 token) const { return lane_id() < RANKS ? came[slot(lane_id(), token)] : -1; }
  static u32 positions(i32 entry) { return __ballot_sync(~0u, entry >= 0); }

  // Of the `parts` whose positions have a bit.
  void set_total(u32 token, u32 at, const Packet (&parts)[RANKS], u32 positions) const {
    Sums sums;
    FOR_EACH_RANK(r) if (positions >> r & 1) sums.add(parts[r]);
    sums.store<TOKEN_IS_WHOLE>(out, token, ROW_BYTES, at);
  }
};
