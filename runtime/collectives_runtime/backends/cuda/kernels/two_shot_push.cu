// Two-shot by pushes: each rank is sent its slice of every input, reduces it, and pushes the
// result to every peer. Two trips over the link, with 2 / RANKS of one-shot's traffic.
//
// Ordering and reuse are those of flagged.cuh. In place is safe, because one thread handles an
// offset in every slice, and reads them all before it writes any.
#include "flagged.cuh"
#include "outputs.cuh"

// A plain result is small enough to stay in the cache, beside the slots.
template <bool WHOLE>
inline bool run(const Turn& turn, Input input, Output<WHOLE, STREAMS && FUSED> output) {
  const Arguments& args = turn.args;
  const u32 me = args.me();

  u32 flags;
  const bool agreed = turn.scatter(
      [&](u32 at, Packet(&packets)[RANKS]) {
        flags = FlaggedSlots::next_flags(args, at);
        FOR_EACH_RANK(r) if (r != me) packets[r] = args.sent<WHOLE, STREAMS>(input, r).get(at);
      },
      [&](u32 at, Packet(&packets)[RANKS]) {
        FlaggedSlots(turn, at, flags).send(PARTS, [&](u32 r) { return packets[r]; });
      });
  if (!agreed) return false;

  FOR_EACH_PACKET(at, 0, args.span) {
    const FlaggedSlots slots(turn, at, FlaggedSlots::next_flags(args, at));
    auto set = output.open(me, at);
    Packet parts[RANKS];
    if (!slots.take(PARTS, args.sent<WHOLE, STREAMS>(input, me).get(at), parts)) return false;
    const Packet total = reduce(parts);
    slots.send(TOTALS, [&](u32) { return total; });
    if (!set(total)) return false;
  }

  FOR_EACH_PACKET(at, 0, args.span) {
    const FlaggedSlots slots(turn, at, FlaggedSlots::next_flags(args, at));
    auto set = output.open_peers(at);
    Packet totals[RANKS];
    if (!slots.take(TOTALS, {}, totals)) return false;
    admit_next_kernel();
    slots.flip();
    if (!set(totals)) return false;
  }
  return true;
}

KERNEL two_shot_push(const __grid_constant__ Arguments args) {
  const Turn turn(args);
  const auto [input, output] = args.arrays();
  const bool done = __builtin_expect(is_whole(args, input, output), true)
                        ? run<true>(turn, Input{input}, {turn, output})
                        : run<false>(turn, Input{input}, {turn, output});
  if (!done) turn.fail();
}
