// Two-shot by pushes: each rank is sent its slice of every input, reduces it, and pushes the
// result to every peer. Two trips over the link, with 2 / RANKS of one-shot's traffic.
//
// Ordering and reuse are the mailbox's; the two phases use different slots. In place is safe,
// because one thread handles an offset in every slice, and reads them all before it writes any.
#include "mailbox.cuh"
#include "outputs.cuh"

template <bool WHOLE>
inline bool run(const Turn& turn, Input input, Output<WHOLE> output) {
  const Arguments& args = turn.args;
  const Mailbox<2> mailbox(turn);
  const u32 me = args.position;

  const bool agreed = mailbox.scatter(
      [&](u32 at, Packet(&packets)[RANKS]) {
        FOR_EACH_RANK(r) packets[r] = args.sent<WHOLE>(input, r).get(at);
      },
      [&](u32 at, Packet(&packets)[RANKS]) {
        mailbox.send_all(at, [&](u32 r) { return packets[r]; });
      });
  if (!agreed) return false;

  FOR_EACH_PACKET(at, 0, args.span) {
    auto set = output.open(me, at);
    Packet parts[RANKS];
    if (!mailbox.take_all(at, args.sent<WHOLE>(input, me).get(at), parts)) return false;
    const Packet total = reduce(parts);
    mailbox.send_all(at, [&](u32) { return total; }, 1);
    if (!set(total)) return false;
  }

  FOR_EACH_PACKET(at, 0, args.span) {
    auto set = output.open_peers(at);
    Packet totals[RANKS];
    if (!mailbox.take_all(at, {}, totals, 1)) return false;
    admit_next_kernel();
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
