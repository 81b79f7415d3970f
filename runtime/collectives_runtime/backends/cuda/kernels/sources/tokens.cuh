// The arguments of expert dispatch and combine, and what both protocols do with them. The arrays
// have the names that ops/experts.py gives them, and abi.py mirrors the structs.
#pragma once
#include "sync.cuh"
#include "token_rows.cuh"

struct TokenSizes {
  u32 tokens, max_tokens, top_k, experts_per_rank;
  u32 row_bytes, scale_bytes, id_bytes, unused;

  u32 slot(u32 position, u32 token) const { return position * max_tokens + token; }
};

struct Choice {
  i32 id;
  float weight;
};

// Besides its row, a token has extras: the packets of its scales, and then one for each Choice.
struct Dispatch : TokenSizes {
  char* x;
  const void* ids;
  const float* weights;
  char* scales;
  i32* inbox_ids;
  float* inbox_weights;
  i32 *went, *came;
  char *inbox, *inbox_scales;

  // As the user gave it, or -1 past the end.
  i64 id(u32 token, u32 k) const {
    if (token >= tokens || k >= top_k) return -1;
    const u32 entry = token * top_k + k;
    return id_bytes == 8 ? static_cast<const i64*>(ids)[entry] : static_cast<const i32*>(ids)[entry];
  }

  bool owns(u32 position, i64 id) const {
    return u64(id) - position * experts_per_rank < experts_per_rank;
  }

  // A bit for each position that a token goes to. A whole warp calls this.
  u32 destinations(u32 token) const {
    u32 mask = 0;
#pragma unroll 1
    for (u32 first = 0; first < top_k; first += WARP) {
      const i64 own = id(token, first + lane_id());
      FOR_EACH_RANK(r) mask |= u32{__ballot_sync(~0u, owns(r, own)) != 0} << r;
    }
    return mask;
  }

  u32 choices_start() const { return in_whole_packets(scale_bytes); }
  u32 extra_bytes() const { return choices_start() + top_k * PACKET; }

  // An id that is out of range fails the call, and takes its token nowhere.
  Packet extra(const Sync& sync, u32 token, u32 at, bool& is_sound) const {
    if (token >= tokens || at >= extra_bytes()) return {};
    if (at < choices_start()) return row_of<false>(scales, token, scale_bytes).get(at);
    const u32 k = (at - choices_start()) / PACKET;
    const i64 given = id(token, k), experts = i64{RANKS} * experts_per_rank;
    const float weight = weights[token * top_k + k];
    const bool exists = -1 <= given && given < experts;
    if (!exists) is_sound = sync.refuse(NO_SUCH_EXPERT, {sync.args.me(), token, given, experts});
    return {bit_cast<u64>(Choice{exists ? i32(given) : -1, weight}), 0};
  }

  // Into the arrays of `receiver`, which lie `shift` bytes from this rank's. The choices of a token
  // that does not come are written too, as none.
  void set_extra(u32 receiver, i64 shift, u32 slot, u32 at, Packet packet, bool comes) const {
    const auto theirs = [&](auto* array) { return (decltype(array))((char*)array + shift); };
    if (at < choices_start()) {
      if (comes) row_of<false>(theirs(inbox_scales), slot, scale_bytes).set(at, packet);
    } else if (const u32 k = (at - choices_start()) / PACKET; k < top_k) {
      const Choice choice = bit_cast<Choice>(packet.low);
      theirs(inbox_ids)[slot * top_k + k] = comes && owns(receiver, choice.id) ? choice.id : -1;
      theirs(inbox_weights)[slot * top_k + k] = comes ? choice.weight : 0;
      if (k == 0) theirs(came)[slot] = comes ? slot : -1;
    }
  }

  void set_went(u32 me, u32 token, u32 destinations) const {
    FOR_EACH_RANK(r) went[token * RANKS + r] = destinations >> r & 1 ? slot(me, token) : -1;
  }
};

struct Combine : TokenSizes {
  const i32 *went, *came;
  char *outbox, *out;

  bool went_to(u32 position, u32 token) const { return went[token * RANKS + position] >= 0; }
  bool came_from(u32 position, u32 token) const { return came[slot(position, token)] >= 0; }

  // `parts` are zeros where the token did not go.
  template <bool WHOLE>
  void set_total(u32 token, u32 at, const Packet (&parts)[RANKS]) const {
    Sums sums;
    FOR_EACH_RANK(r) sums.add(parts[r]);
    sums.store<WHOLE>(out, token, row_bytes, at);
  }
};
