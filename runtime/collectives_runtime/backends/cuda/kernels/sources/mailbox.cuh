// The push channel of calls that only move data. A packet is its own signal, so needs no fence.
//
// Visibility: a slot's first word is EMPTY until a peer stores a packet there, in one atomic
// 128-bit write. Any bit pattern gets through: a first word of EMPTY or ESCAPE travels as ESCAPE,
// behind a byte that tells which it was, and a fence on each side.
// Reuse: the reader empties the slot. Calls alternate between two halves, and a peer refills this
// one in call k + 2, after it has had our header for k + 1, so after our kernel k has finished.
// No other protocol touches the mailbox.
#pragma once
#include "sync.cuh"

constexpr u32 ESCAPE = EMPTY + 1;
static_assert(EMPTY % 2 == 0, "the two differ in their lowest bit alone");

class Mailbox {
 public:
  explicit Mailbox(const Sync& sync) : sync_(sync), args_(sync.args) {}

  // Sends packets[r] to every peer r for which wanted(r) holds, as the packet at `at` in a piece.
  template <class Wanted>
  void send(u32 at, const Packet (&packets)[RANKS], Wanted wanted) const {
    const auto to = [&](u32 r) { return (r != args_.me()) & wanted(r); };
    const auto needs_escape = [&](u32 r) { return (first_word(packets[r]) | 1) == ESCAPE; };
    const u32 index = first_slot(at) + args_.me() * ROW;
    bool escapes = false;
    FOR_EACH_RANK(r) escapes |= needs_escape(r);
    if (__builtin_expect(escapes, false)) {
      FOR_EACH_RANK(r) {
        u8& note = args_.peers[r].workspace->stood_for_empty[index];
        if (to(r)) note = first_word(packets[r]) == EMPTY;
      }
      fence();
    }
    FOR_EACH_RANK(r) {
      const Packet packet = {packets[r].low | needs_escape(r), packets[r].high};
      store_relaxed_if(to(r), args_.peers[r].workspace->mailbox + index, packet);
    }
  }

  // Takes the packet at `at` from every peer r for which expected(r) holds, with all loads in
  // flight at once. The other entries of `packets` stay as they are.
  template <class Expected>
  bool take(u32 at, Packet (&packets)[RANKS], Expected expected) const {
    const auto from = [&](u32 r) { return (r != args_.me()) & expected(r); };
    const auto any_is = [&](u32 word) {
      bool found = false;
      FOR_EACH_RANK(r) found |= from(r) & (first_word(packets[r]) == word);
      return found;
    };
    Packet* const slots = args_.own->mailbox + first_slot(at);
    const u8* const notes = args_.own->stood_for_empty + first_slot(at);
    u32 missing = 0;
    FOR_EACH_RANK(r) missing |= from(r) << r;
    const bool came = sync_.wait([&] {
      FOR_EACH_RANK(r) load_relaxed_if(missing >> r & 1, slots + r * ROW, packets[r]);
      FOR_EACH_RANK(r) missing &= ~((first_word(packets[r]) != EMPTY) << r);
      return !missing;
    });
    if (!came) return false;
    if (__builtin_expect(any_is(ESCAPE), false)) {
      fence();
      FOR_EACH_RANK(r) {
        const bool escaped = from(r) && first_word(packets[r]) == ESCAPE;
        packets[r].low ^= escaped && notes[r * ROW];
      }
    }
    FOR_EACH_RANK(r) store_if(from(r), slots + r * ROW, {EMPTY, 0});
    return true;
  }

 private:
  const Sync& sync_;
  const Arguments& args_;

  static u32 first_word(Packet packet) { return packet.low; }

  // Rows have a fixed length, so that a thread needs one address for all its loads.
  static constexpr u32 ROW = MAILBOX_BYTES / (RANKS * CACHE_LINE) * CACHE_LINE / PACKET;

  u32 first_slot(u32 at) const { return (sync_.parity() * MAILBOX_BYTES + at) / PACKET; }
};
