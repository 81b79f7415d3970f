// A pushed reduction's first exchange, in which the ranks also compare their calls.
#pragma once
#include "flagged.cuh"

// Gives each peer the input, or if SLICED that peer's slice of it. `visit(at, stamp, own)` then
// takes the parts at each of this thread's offsets. What was loaded for the first offset stays in
// registers: a short call has no other, and its time follows the number of instructions.
template <bool WHOLE, bool SLICED, bool ONCE, class Array, class Visit>
__forceinline__ bool push_parts(const Sync& sync, Array input, Visit visit) {
  const Arguments& args = sync.args;
  struct Outgoing {
    Stamp stamp;
    Packet parts[SLICED ? RANKS : 1];
  };
  struct Own {
    Stamp stamp;
    Packet part;
  };
  const auto part = [&](u32 r, u32 at) {
    return args.sent<WHOLE, ONCE>(input, SLICED ? r : 0).get(at);
  };
  const auto own_at = [&](u32 at) { return Own{Stamp::first(args, at), part(args.me(), at)}; };
  const auto outgoing_at = [&](u32 at) {
    Outgoing found = {Stamp::first(args, at)};
    FOR_EACH_RANK(r) if (SLICED ? r != args.me() : r == 0) found.parts[r] = part(r, at);
    return found;
  };

  const Outgoing first = outgoing_at(first_offset());
  const auto deliver = [&](u32 at, const Outgoing& outgoing) {
    Exchange<>(sync, at, outgoing.stamp).send(outgoing.parts);
  };
  if (!sync.scatter(first, outgoing_at, deliver)) return false;
  const Own own = {first.stamp, SLICED ? part(args.me(), first_offset()) : first.parts[0]};
  return for_each_fetched(args.span, own, own_at,
                          [&](u32 at, Own own) { return visit(at, own.stamp, own.part); });
}
