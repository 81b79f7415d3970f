/* Calls of one rank that nothing orders: lock.cuh.
 *
 * Two calls of two blocks start at any times. Each block reads and writes its part of the
 * workspace, and the second call's blocks have the other parts. A graph's first and last kernel
 * count as one, since CUDA orders them. A block that is shut out fails the group, which ends this.
 * Left out: the scope of a fence. All these threads are on one GPU. */
#include "memory.pml"

Word lock, unlocks;
Cell parts[2];
#define CALL (_pid / 2 + 1)
#define PART parts[(_pid + CALL) % 2]

/* It goes on with the releases that it finds. */
inline update(word, new) {
  load_relaxed(_pid, word);
  word.value = new;
  merge(word.released, fenced[_pid])
}

active [4] proctype block() {
  byte found, owner;
  d_step { found = lock.value; owner = (found -> found : CALL); update(lock, owner) };
  if
  :: owner != CALL
  :: else ->
    d_step { load_acquire(_pid, lock) };
    d_step { store(_pid, PART, CALL) };
    d_step { fence(_pid) /* block's */ };
    d_step { found = unlocks.value; update(unlocks, 1 - found) };
    if
    :: found == 1 /* last */ ->
      d_step { fence(_pid) /* last block's */ };
      d_step { lock.value = 0; copy(lock.released, fenced[_pid]) }
    :: else
    fi
  fi
}
