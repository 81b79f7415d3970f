// Two-shot by pushes: each rank is sent its slice of every input, reduces it, and pushes the
// result to every peer. Two trips over the link, with 2 / RANKS of one-shot's traffic.
//
// Ordering and reuse are those of flagged.cuh. In place is safe, because one thread handles an
// offset in every slice, and reads them all before it writes any.
#include "outputs.cuh"
#include "parts.cuh"

constexpr Way TOTALS_WAY = STREAMS ? POST_TOTALS : PUSH;

// A plain result is small enough to stay in the cache, beside the slots.
template <bool WHOLE>
inline bool run(const Sync& sync, Input input, Output<WHOLE, STREAMS && FUSED> output) {
  const Arguments& args = sync.args;

  const auto reduce_own_slice = [&](u32 at, Stamp stamp, Packet own) {
    auto set = output.open(args.me(), at);
    Packet parts[RANKS];
    if (!Exchange<>(sync, at, stamp).take(own, parts)) return false;
    const Packet total[] = {reduce(parts)};
    Exchange<TOTALS_WAY>(sync, at, stamp.next()).send(total);
    return set(total[0]);
  };
  if (!push_parts<WHOLE, true, STREAMS_INPUT>(sync, input, reduce_own_slice)) return false;

  FOR_EACH_PACKET(at, 0, args.span) {
    const Exchange<TOTALS_WAY> second(sync, at, Stamp::first(args, at).next());
    auto set = output.open_peers(at);
    Packet totals[RANKS];
    if (!second.take({}, totals)) return false;
    admit_next_kernel();
    second.record();
    if (!set(totals)) return false;
  }
  return true;
}

KERNEL two_shot_push(const __grid_constant__ Arguments args) {
  const Sync sync(args);
  const auto [input, output] = args.arrays();
  const bool done = __builtin_expect(is_whole(args, input, output), true)
                        ? run<true>(sync, Input{input}, {sync, output})
                        : run<false>(sync, Input{input}, {sync, output});
  sync.end(done);
}
