/* The pushes that only move data, in any three calls: sources/mailbox.cuh and its users.
 * A piece is one packet, whose 16 bytes arrive whole. A ragged call has two rounds. */
#define CALLS 3
mtype = { ALL_TO_ALL, ESCAPED, BROADCAST, RAGGED }
#include "sync.pml"

#define EMPTY 0
#define ESCAPE 255
#define SLOT(owner, sender) ((owner * 2 + PARITY) * RANKS + sender)
Word mailbox[RANKS * 2 * RANKS];
hidden byte slot;
Cell notes[RANKS * 2 * RANKS];
Word offers[RANKS * 2 * RANKS];

#define DATA(sender) ((call * 2 + step) * RANKS + sender)
#define SENDS(sender) (KIND != BROADCAST || sender == 0)
/* Only rank 0's data needs the escape, so that its fence can stand in for no other. */
#define ESCAPES(sender) (KIND == ESCAPED && sender == 0)

inline send() {
  if
  :: ESCAPES(me) ->
     EACH_PEER { store(MOVER, notes[AT(PEER, me)], DATA(me)) }
     fence(MOVER) /* sender's */
  :: else
  fi;
  for (p : 1 .. (SENDS(me) -> RANKS - 1 : 0)) {
    slot = SLOT(PEER, me);
    store_relaxed(MOVER, mailbox[slot], (ESCAPES(me) -> ESCAPE : DATA(me)))
  }
  skip
}

#define PACKET_CAME(peer) (!SENDS(peer) || mailbox[SLOT(me, peer)].value != EMPTY)
inline take() {
  FROM_ALL(PACKET_CAME) ->
  EACH_PEER {
    slot = SLOT(me, PEER);
    if
    :: SENDS(PEER) ->
       load_relaxed(MOVER, mailbox[slot]);
       if
       :: mailbox[slot].value == ESCAPE ->
          fence(MOVER) /* reader's */;
          load(MOVER, notes[AT(me, PEER)], DATA(PEER))
       :: else -> assert(mailbox[slot].value == DATA(PEER))
       fi;
       mailbox[slot].writer = MOVER;  /* a thread's store follows the one that it has loaded */
       store_relaxed(MOVER, mailbox[slot], EMPTY)
    :: else
    fi
  }
  skip
}

#define OFFER_CAME(peer) (offers[AT(me, peer)].value == call)
inline ragged() {  /* ragged.cu */
  d_step { send_header(); send() };
  /* Block 0's offers may arrive after the header, which another block sends. */
  d_step { EACH_PEER { store_relaxed(TALKER, offers[AT(PEER, me)], call) } skip };
  d_step { hear_header() };
  d_step {
    FROM_ALL(OFFER_CAME) ->
    EACH_PEER { assert(OFFER_CAME(PEER)); load_relaxed(TALKER, offers[AT(me, PEER)]) }
    syncthreads()
  }
  d_step { take(); step = 1 };
  barrier() /* between rounds */;
  d_step { send() };
  d_step { take() }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, step;
  for (call : 1 .. CALLS) {
    atomic {
      if
      :: !KIND -> if :: KIND = ALL_TO_ALL :: KIND = ESCAPED :: KIND = BROADCAST :: KIND = RAGGED fi
      :: else
      fi;
      step = 0
    }
    if
    :: KIND == RAGGED -> ragged()
    :: else ->
       /* move_push.cu */
       d_step { send_header(); send() };
       d_step { take() };
       d_step { hear_header() /* last */ }  /* no mover waits for it, only the end of the kernel */
    fi;
    d_step { end_kernel() }
  }
}
