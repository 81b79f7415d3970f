/* Expert dispatch and combine: tokens_direct.cu and tokens_push.cu, in any order of three calls.
 * Before each call the user's kernels read the inbox and write the outbox, as they may until then.
 * A rank has one token, which goes to one of its two peers in turn.
 * The handshake and the barrier are those of staged.pml, and the mailbox is that of mailbox.pml.
 * Assumed: a load is over once a store has been computed from it. */
#define CALLS 3
mtype = { DISPATCH, COMBINE, PUSHED_DISPATCH, PUSHED_COMBINE }
#include "sync.pml"

Cell inbox[RANKS * RANKS], outbox[RANKS * RANKS];
Word mailbox[RANKS * 2 * RANKS];
hidden byte sent;

#define SLOT(owner, sender) (owner * RANKS + sender)
#define GOES(sender, receiver) (receiver == (sender + 1 + call / 2 % 2) % RANKS)
#define EMPTY 0
#define SKIPPED 255
#define SENT(sender, receiver) (GOES(sender, receiver) -> call : SKIPPED)
#define PACKET_CAME(peer) (mailbox[AT(me, peer)].value != EMPTY)

inline shake_hands() {
  d_step { send_header() }
  d_step {
    FROM_ALL(HEADER_CAME) -> EACH_PEER { load_acquire(TALKER, headers[AT(me, PEER)]) }
    syncthreads()
  }
}

inline dispatch() {
  shake_hands() /* dispatch's */;
  d_step { EACH_PEER { store(MOVER, inbox[SLOT(PEER, me)], call) } skip }
  meet() /* dispatch's */
}

inline combine() {
  shake_hands() /* combine's */;
  d_step {
    EACH_PEER {
      load(MOVER, outbox[SLOT(PEER, me)], call);
      outbox[SLOT(PEER, me)].reads.by[MOVER] = 0 /* its sum is stored */
    }
    syncthreads();
    EACH_PEER { store_relaxed(TALKER, FLAG(PEER, me), REACHED) }
    skip
  }
  d_step { await_flags() /* combine's */ }
}

inline push() {
  d_step {
    EACH_PEER { sent = SENT(me, PEER); store_relaxed(MOVER, mailbox[AT(PEER, me)], sent) }
    send_header()
  }
  d_step {
    FROM_ALL(PACKET_CAME) ->
    EACH_PEER {
      assert(mailbox[AT(me, PEER)].value == SENT(PEER, me));
      mailbox[AT(me, PEER)].writer = MOVER;  /* having seen the packet, it follows that store */
      store_relaxed(MOVER, mailbox[AT(me, PEER)], EMPTY);
      if :: KIND == PUSHED_DISPATCH -> store(MOVER, inbox[SLOT(me, PEER)], call) :: else fi
    }
    skip
  }
  d_step { hear_header() }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, step = 1, dispatched;
  for (call : 1 .. CALLS + 1) {
    d_step {  /* the user's kernels */
      EACH_PEER {
        load(MOVER, inbox[SLOT(me, PEER)], dispatched);
        store(MOVER, outbox[SLOT(me, PEER)], call)
      }
      end_kernel()
    }
    atomic {
      if
      :: call > CALLS -> break
      :: call <= CALLS && !KIND ->
         if :: KIND = DISPATCH :: KIND = COMBINE :: KIND = PUSHED_DISPATCH :: KIND = PUSHED_COMBINE fi
      :: else
      fi
    }
    if
    :: KIND == DISPATCH -> dispatch()
    :: KIND == COMBINE -> combine()
    :: else -> push()
    fi;
    d_step {
      dispatched = (KIND == DISPATCH || KIND == PUSHED_DISPATCH -> call : dispatched);
      end_kernel()
    }
  }
}
