// The push protocols' channel: a packet is its own signal, so there is no flag and no fence.
//
// Visibility: a slot holds EMPTY until a peer stores a packet there, in one atomic 128-bit write.
// Any bit pattern gets through: the two that are taken, EMPTY and ESCAPE, both travel as ESCAPE,
// behind a byte that tells them apart and a fence on each side.
// Reuse: the reader empties the slot. Calls alternate between two halves, and a peer refills this
// one in call k + 2, after it has had our header for k + 1, so after our kernel k has finished.
// No other protocol touches the mailbox.
#pragma once
#include "turn.cuh"

constexpr Packet ESCAPE = {EMPTY.low, EMPTY.high | 1};
static_assert(EMPTY.high % 2 == 0);

class Mailbox {
 public:
  explicit Mailbox(const Turn& turn) : turn_(turn), args_(turn.args) {}

  // Sends the packet at `at` in a piece, in the call's first or second phase.
  void send(u32 peer, u32 at, Packet packet, u32 phase = 0) const {
    Workspace* theirs = args_.peers[peer].workspace;
    const u32 index = slot(args_.position, at, phase);
    if (is_taken(packet)) {
      theirs->stood_for_empty[index] = packet.high == EMPTY.high;
      fence();
      packet.high = ESCAPE.high;
    }
    store_relaxed(&theirs->mailbox[index], packet);
  }

  // Takes the packet at `at` from every peer r for which expected(r) holds, with all loads in
  // flight at once. The other entries of `packets` stay as they are.
  template <class Expected>
  bool take(u32 at, Packet (&packets)[RANKS], u32 phase, Expected expected) const {
    const auto from = [&](u32 r) { return r != args_.position && expected(r); };
    Packet* const mailbox = args_.own->mailbox;
    bool escaped;
    const bool came = turn_.wait([&] {
      bool complete = true;
      escaped = false;
      FOR_EACH_RANK(r) load_relaxed_if(from(r), mailbox + slot(r, at, phase), packets[r]);
      FOR_EACH_RANK(r) {
        const bool taken = from(r) & is_taken(packets[r]);
        escaped |= taken;
        complete &= !taken | (packets[r].high & 1);
      }
      return complete;
    });
    if (!came) return false;
    if (escaped) {
      fence();
      FOR_EACH_RANK(r) {
        const bool taken = from(r) && is_taken(packets[r]);
        packets[r].high ^= taken && args_.own->stood_for_empty[slot(r, at, phase)];
      }
    }
    FOR_EACH_RANK(r) {
      if (from(r)) store_relaxed(mailbox + slot(r, at, phase), {EMPTY.low, EMPTY.high});
    }
    return true;
  }

  // Every peer's packet at `at`, with `own` in this rank's place.
  bool take_all(u32 at, Packet own, Packet (&packets)[RANKS], u32 phase = 0) const {
    FOR_EACH_RANK(r) packets[r] = own;
    return take(at, packets, phase, [](u32) { return true; });
  }

  // The first phase of a call: for each of this thread's offsets, `fetch` fills an array by peer
  // and `deliver` sends it. Then the ranks compare their calls.
  template <class Fetch, class Deliver>
  bool scatter(Fetch fetch, Deliver deliver) const {
    Packet packets[RANKS];
    u32 at = thread_index() * PACKET;
    fetch(at, packets);  // before the counter is first used, so that the two loads overlap
    turn_.send_header();
    while (at < args_.span && !turn_.failed_before()) {
      deliver(at, packets);
      at += thread_count() * PACKET;
      fetch(at, packets);
    }
    return turn_.compare_headers();
  }

 private:
  const Turn& turn_;
  const Arguments& args_;

  // EMPTY or ESCAPE, which differ in one bit.
  static bool is_taken(Packet packet) {
    return (packet.low == ESCAPE.low) & ((packet.high | 1) == ESCAPE.high);
  }

  u32 slot(u32 sender, u32 at, u32 phase) const {
    const u32 row = (phase * RANKS + sender) * args_.span;
    return (turn_.parity() * MAILBOX_BYTES + row + at) / PACKET;
  }
};
