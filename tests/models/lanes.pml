/* One lane of a ring between two GPUs: sources/transfer.cu.
 *
 * Three messages, of which one is longer than the lane. Each side is one block of two threads:
 * LEADER is thread 0, and MOVER stands for those that copy. A header and a chunk are a cell each.
 * Assumed: the boundary between two kernels orders no less than a block's sync, so one kernel on
 * each side stands for any number.
 * Left out: further lanes, which share nothing; deadlines and failure. */
#include "memory.pml"

#define CELLS 3
#define MESSAGES 3
#define LEADER (2 * me)
#define MOVER (2 * me + 1)
#define SENDS (me == 0)

Word cursors[2];
#define WRITTEN cursors[0]
#define TAKEN cursors[1]
Cell lane[CELLS];
Cell starts[2];  /* in each block's shared memory */
byte lengths[MESSAGES + 1];  /* in chunks */

#define START starts[me]
#define CHUNK_AT (START.value + 1 + done)
#define END (CHUNK_AT + 1)

inline syncthreads() {
  known[LEADER].by[LEADER]++; known[MOVER].by[MOVER]++;
  merge(known[LEADER], known[MOVER]); merge(known[MOVER], known[LEADER])
}

inline access(t, cursor) {
  if
  :: SENDS -> store(t, lane[(cursor) % CELLS], cursor + 1)
  :: else -> load(t, lane[(cursor) % CELLS], cursor + 1)
  fi
}

active [2] proctype block() {
  byte me = _pid, message, done;
  d_step { START.writer = LEADER };
  for (message : 1 .. MESSAGES) {
    atomic {  /* the first side to come chooses for both */
      if
      :: !lengths[message] -> if :: lengths[message] = 1 :: lengths[message] = CELLS + 1 fi
      :: else
      fi
    }
    d_step { store(LEADER, START, cursors[me].value) };
    for (done : 0 .. lengths[message] - 1) {
      if
      :: d_step { SENDS && TAKEN.value + CELLS >= END -> load_acquire(LEADER, TAKEN) }
      :: d_step { !SENDS && WRITTEN.value >= (done -> END : START.value + 1) ->
                  load_acquire(LEADER, WRITTEN) }
      fi;
      d_step {
        if :: !done -> access(LEADER, START.value) :: else fi;
        syncthreads() /* first */;
        load(MOVER, START, START.value);
        access(MOVER, CHUNK_AT);
        syncthreads() /* second */
      }
      if
      :: d_step { SENDS -> store_release(LEADER, WRITTEN, END) }
      :: d_step { !SENDS -> store_release(LEADER, TAKEN, END) }
      fi
    }
  }
}
