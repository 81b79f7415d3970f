/* The pushes of reductions and the posts of tokens, in any three calls: sources/flagged.cuh.
 * A piece is one packet and its word. No fence orders the two, so either may arrive first.
 * A store that is computed from a load follows it, so a take and the next send are in order.
 * Headers stand only for a call of ANOTHER protocol, which may lie between two posts of tokens. */
#define CALLS 3
mtype = { ONE_SHOT, PUSHED, POSTED, TOKENS, ANOTHER }
#include "sync.pml"

#define HALF 32
#define OWN_HALF (stamp / HALF % 2)
#define POSTS (KIND == TOKENS || KIND == POSTED && step == 1)
#define SLOT(owner, half, sender) ((owner * 2 + half) * RANKS + sender)
/* In the mailbox. */
#define SPARE(owner) (RANKS * 2 * RANKS + owner * 2 + call % 2)
#define PLACE(reader, sender) \
  (KIND == TOKENS -> SPARE(sender) : \
   (POSTS -> SLOT(sender, 0, sender) : SLOT(reader, OWN_HALF, sender)))
Word packets[RANKS * 2 * RANKS + RANKS * 2], words[RANKS * 2 * RANKS];
hidden byte slot, flipped;

/* The count stands for the signature, which holds it. */
#define SIGNATURE (stamp / HALF + 1)
#define FLAG_BIT (KIND == TOKENS -> 3 + call % 2 : (POSTS -> 2 : 0))
#define PACKET_FLAG (~stamp >> FLAG_BIT & 1)
#define DATA(sender) ((call * 2 + step) * RANKS + sender)

inline send_packets() {
  EACH_PEER {
    slot = PLACE(PEER, me);
    store_relaxed(MOVER, packets[slot], 2 * DATA(me) + PACKET_FLAG)
  }
  skip
}

inline send_words() {
  EACH_PEER {
    slot = SLOT(PEER, OWN_HALF, me);
    store_relaxed(MOVER, words[slot], 8 * DATA(me) + SIGNATURE)
  }
  skip
}

#define SKIPS(peer) (KIND == TOKENS && (peer + call) % 2)
#define PACKET_CAME(peer) (SKIPS(peer) || packets[PLACE(me, peer)].value % 2 == PACKET_FLAG)
#define WORD_CAME(peer) (words[SLOT(me, OWN_HALF, peer)].value % 8 == SIGNATURE)
inline take() {
  FROM_ALL(PACKET_CAME) && FROM_ALL(WORD_CAME) ->
  EACH_PEER {
    assert(SKIPS(PEER) || packets[PLACE(me, PEER)].value / 2 == DATA(PEER));
    assert(words[SLOT(me, OWN_HALF, PEER)].value / 8 == DATA(PEER))
  }
  skip
}

inline exchange() {
  if
  :: d_step { send_packets() }; d_step { send_words() }
  :: d_step { send_words() }; d_step { send_packets() }
  fi;
  d_step {
    take();
    flipped = stamp ^ 1 << FLAG_BIT;
    stamp = (flipped & ~3 | (flipped & 1) << 1 | flipped >> 1 & 1) + HALF;
    step++
  }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, step, stamp, recorded;
  for (call : 1 .. CALLS) {
    atomic {
      if
      :: !KIND ->
         if
         :: KIND = ONE_SHOT :: KIND = PUSHED :: KIND = POSTED :: KIND = TOKENS :: KIND = ANOTHER
         fi
      :: else
      fi;
      step = 0;
      stamp = recorded
    }
    if
    :: KIND == ANOTHER -> d_step { send_header() }; d_step { hear_header() /* another's */ }
    :: else -> exchange()
    fi;
    if
    :: KIND == ANOTHER
    :: KIND == ONE_SHOT -> recorded = stamp /* one-shot's */
    :: KIND == TOKENS -> recorded = stamp /* dispatch's */
    :: else -> exchange(); recorded = stamp /* two-shot's */
    fi;
    d_step { end_kernel() }
  }
}
