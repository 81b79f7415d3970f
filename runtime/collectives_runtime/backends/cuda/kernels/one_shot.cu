// One-shot: each rank pushes its input to every peer, and reduces all of it. With SCATTER, it
// pushes each peer only that peer's slice, which is a reduce-scatter. One trip over the link.
//
// Ordering and reuse are the mailbox's. In place is safe, because the thread that writes a packet
// of the output is the only one that reads that packet of the input.
#include "mailbox.cuh"
#include "outputs.cuh"

template <bool WHOLE, class Array, class Results>
inline bool run(const Turn& turn, Array input, Results output) {
  const Arguments& args = turn.args;
  const Mailbox mailbox(turn);

  const bool agreed = turn.scatter(
      [&](u32 at, Packet(&packets)[RANKS]) {
        FOR_EACH_RANK(r) if (SCATTER || r == 0) packets[r] = args.sent<WHOLE>(input, r).get(at);
      },
      [&](u32 at, Packet(&packets)[RANKS]) {
        mailbox.send_all(at, [&](u32 r) { return packets[SCATTER ? r : 0]; });
      });
  if (!agreed) return false;

  const u32 mine = SCATTER ? args.me() : 0;
  FOR_EACH_PACKET(at, 0, args.span) {
    auto set = output.open(mine, at);
    Packet parts[RANKS];
    if (!mailbox.take_all(at, args.sent<WHOLE>(input, mine).get(at), parts)) return false;
    admit_next_kernel();
    if (!set(reduce(parts))) return false;
  }
  return true;
}

#if LISTED
KERNEL one_shot(const __grid_constant__ Arguments args, const __grid_constant__ List list) {
  const Turn turn(args);
  const Output<false, false, Members> output(turn, {list, list.outputs});
  if (!run<false>(turn, Members{list, list.inputs}, output)) turn.fail();
}
#else
KERNEL one_shot(const __grid_constant__ Arguments args) {
  const Turn turn(args);
  const auto [input, output] = args.arrays();
  const bool done = __builtin_expect(is_whole(args, input, output), true)
                        ? run<true>(turn, Input{input}, Output<true, STREAMS>(turn, output))
                        : run<false>(turn, Input{input}, Output<false>(turn, output));
  if (!done) turn.fail();
}
#endif
