// One-shot: each rank pushes its input to every peer, and reduces all of it. With SCATTER, it
// pushes each peer only that peer's slice, which is a reduce-scatter. One trip over the link.
//
// Ordering and reuse are those of flagged.cuh. In place is safe, because the thread that writes a
// packet of the output is the only one that reads that packet of the input.
#include "outputs.cuh"
#include "parts.cuh"

template <bool WHOLE, class Array, class Results>
inline bool run(const Sync& sync, Array input, Results output) {
  return push_parts<WHOLE, SCATTER, false>(sync, input, [&](u32 at, Stamp stamp, Packet own) {
    const Exchange<> exchange(sync, at, stamp);
    auto set = output.open(SCATTER ? sync.args.me() : 0, at);
    Packet parts[RANKS];
    if (!exchange.take(own, parts)) return false;
    admit_next_kernel();
    exchange.record();
    return set(reduce(parts));
  });
}

#if LISTED
KERNEL one_shot(const __grid_constant__ Arguments args, const __grid_constant__ List list) {
  const Sync sync(args);
  const Output<false, false, Members> output(sync, {list, list.outputs});
  sync.end(run<false>(sync, Members{list, list.inputs}, output));
}
#else
KERNEL one_shot(const __grid_constant__ Arguments args) {
  const Sync sync(args);
  const auto [input, output] = args.arrays();
  const bool done = __builtin_expect(is_whole(args, input, output), true)
                        ? run<true>(sync, Input{input}, Output<true, STREAMS>(sync, output))
                        : run<false>(sync, Input{input}, Output<false>(sync, output));
  sync.end(done);
}
#endif
