/* The protocols that shake hands, in any two calls. Either may also be a push, which touches only
 * the headers here. A third call reuses the first one's headers, and after a push its staging too.
 * A staged call has three rounds, so that a buffer is reused, of one packet for each peer.
 * Of the handshake's two headers, the model has the input's, in two words as without peer atomics.
 * With them the words arrive together and need no release, as in tokens.pml. */
#define CALLS 3
#define ROUNDS 3
mtype = { TWO_SHOT, SCATTER, PULL, DIRECT, FUSED, PUSH }
#include "sync.pml"

Cell addresses[RANKS * 2 * RANKS];
Cell staging[RANKS * 2 * RANKS];
Cell inputs[RANKS], outputs[RANKS * RANKS];

#define STAGED(owner, round, row) staging[(owner * 2 + (round) % 2) * RANKS + row]
#define DATA(round) (call * ROUNDS + round)
#define HAS_ROUND(round) (round >= 0 && round < ROUNDS)

inline say_running() { EACH_PEER { store_relaxed(TALKER, FLAG(PEER, me), REACHED) } skip }

inline shake_hands() {  /* sync.cuh */
  d_step {
    EACH_PEER {
      store(TALKER, addresses[AT(PEER, me)], call);
      store_release(TALKER, headers[AT(PEER, me)], call)
    }
    skip /* before */
  }
  d_step {
    FROM_ALL(HEADER_CAME) ->
    EACH_PEER {
      load_acquire(TALKER, headers[AT(me, PEER)]);
      load(TALKER, addresses[AT(me, PEER)], call)
    }
    syncthreads() /* handshake's */;
    say_running()
  }
}

inline direct() {  /* run_direct, which in move_pull.cu only reads */
  d_step {
    EACH_PEER { load(MOVER, inputs[PEER], call); store(MOVER, outputs[PEER * RANKS + me], call) }
    step = 1
  }
  meet() /* direct */
}

inline two_shot() {  /* two_shot.cu */
  do
  :: d_step {
       EACH_PEER {
         if :: HAS_ROUND(step) -> store(MOVER, STAGED(PEER, step, me), DATA(step)) :: else fi;
         if
         :: HAS_ROUND(step - 1) -> load(MOVER, STAGED(me, step - 1, PEER), DATA(step - 1))
         :: else
         fi;
         if
         :: KIND != SCATTER && HAS_ROUND(step - 2) ->
            load(MOVER, STAGED(PEER, step, PEER), DATA(step - 2))
         :: else
         fi
       }
       if
       :: KIND != SCATTER && HAS_ROUND(step - 1) ->
          store(MOVER, STAGED(me, step - 1, me), DATA(step - 1))
       :: else
       fi;
       step++
     }
     if
     :: step > ROUNDS + (KIND != SCATTER) -> break
     :: else -> barrier() /* two-shot */
     fi
  od;
  skip
}

inline fused() {  /* two_shot.cu where it PULLS, in place, in one round */
  d_step {
    EACH_PEER { load(MOVER, inputs[PEER], call) }
    store(MOVER, STAGED(me, 0, 0), DATA(0));
    step = 2
  }
  barrier() /* fused */;
  d_step { EACH_PEER { load(MOVER, STAGED(PEER, 0, 0), DATA(0)) } store(MOVER, inputs[me], call) }
}

inline pull() {  /* move_pull.cu */
  do
  :: step == ROUNDS -> break
  :: else ->
     d_step { EACH_PEER { store(MOVER, STAGED(me, step, PEER), DATA(step)) } step++ }
     barrier() /* pull */;
     d_step { EACH_PEER { load(MOVER, STAGED(PEER, step - 1, me), DATA(step - 1)) } skip }
  od;
  skip
}

active [RANKS] proctype rank() {
  byte me = _pid, call, step;
  for (call : 1 .. CALLS) {
    atomic {
      if
      :: !KIND && call == CALLS -> KIND = (script[2] == PUSH -> PULL : DIRECT)
      :: !KIND && call < CALLS ->
         if
         :: KIND = TWO_SHOT :: KIND = SCATTER :: KIND = PULL
         :: KIND = DIRECT :: KIND = FUSED :: KIND = PUSH
         fi
      :: else
      fi;
      step = 0
    }
    d_step { store(MOVER, inputs[me], call); end_kernel() };  /* the user's kernel before it */
    if
    :: KIND == PUSH -> d_step { send_header() }; d_step { hear_header() }
    :: else ->
       shake_hands();
       if
       :: KIND == DIRECT -> direct()
       :: KIND == FUSED -> fused()
       :: KIND == PULL -> pull()
       :: else -> two_shot()
       fi
    fi;
    d_step {
      end_kernel();  /* and then the user's kernel after it */
      if
      :: KIND == DIRECT -> EACH_PEER { load(MOVER, outputs[me * RANKS + PEER], call) }
      :: else
      fi;
      skip
    }
  }
}
