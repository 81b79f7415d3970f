/* Two-shot's pushes, in any three calls: kernels/flagged.cuh.
 * A piece is one packet and its word. No fence orders the two, so either may arrive first.
 * A store that is computed from a load follows it, so a take and the next send are in order. */
#define CALLS 3
mtype = { PUSHED, POSTED, OTHER }
#include "turn.pml"

#define PARTS 0
#define TOTALS 1
#define IS_POSTED (KIND == POSTED && step == TOTALS)
#define SLOT(owner, sender) ((owner * 2 + step) * RANKS + sender)
#define PLACE(reader, sender) SLOT((IS_POSTED -> sender : reader), sender)
Word packets[RANKS * 2 * RANKS], words[RANKS * 2 * RANKS];
hidden byte slot;

#define NUMBER_OF_TOTALS (KIND == POSTED -> 2 : 1)
#define FLAG_OF(number) (bits >> (number) & 1)
#define PACKET_FLAG FLAG_OF((step == PARTS -> 0 : NUMBER_OF_TOTALS))
#define DATA(sender) ((call * 2 + step) * RANKS + sender)

inline send_packets() {
  EACH_PEER {
    slot = PLACE(PEER, me);
    store_relaxed(MOVER, packets[slot], 2 * DATA(me) + PACKET_FLAG)
  }
  skip
}

inline send_words() {
  EACH_PEER { store_relaxed(MOVER, words[SLOT(PEER, me)], 2 * DATA(me) + FLAG_OF(0)) } skip
}

#define PACKET_CAME(peer) (packets[PLACE(me, peer)].value % 2 == PACKET_FLAG)
#define WORD_CAME(peer) (words[SLOT(me, peer)].value % 2 == FLAG_OF(0))
inline take() {
  FROM_ALL(PACKET_CAME) && FROM_ALL(WORD_CAME) ->
  EACH_PEER {
    assert(packets[PLACE(me, PEER)].value / 2 == DATA(PEER));
    assert(words[SLOT(me, PEER)].value / 2 == DATA(PEER))
  }
  skip
}

inline phase() {
  if
  :: d_step { send_packets() }; d_step { send_words() }
  :: d_step { send_words() }; d_step { send_packets() }
  fi;
  d_step { take(); step++ }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, step, bits, last_bits;
  for (call : 1 .. CALLS) {
    atomic {
      if :: !KIND -> if :: KIND = PUSHED :: KIND = POSTED :: KIND = OTHER fi :: else fi;
      step = PARTS;
      bits = last_bits ^ (1 | 1 << NUMBER_OF_TOTALS)
    }
    d_step { send_header() };
    if
    :: KIND != OTHER -> phase(); phase(); last_bits = bits /* flip */
    :: else
    fi;
    d_step { hear_header() };
    d_step { end_kernel() }
  }
}
