/* What the GPU kernels share: sources/sync.cuh.
 *
 * A rank is one block of two threads, with only __syncthreads and the end of a kernel to order
 * them. MOVER stands for those that move data, and TALKER for those that signal.
 * A store to all peers is one step, as is a wait for all: a late store is like a late reader.
 * Assumed: the boundary between two kernels is a fence at system scope.
 * Left out: further blocks, which meet only the same block of each peer; fingerprints, deadlines
 * and failure; sequence numbers that wrap. */
#include "memory.pml"

#define MOVER (2 * me)
#define TALKER (2 * me + 1)
#define PARITY (call % 2)
#define NEXT(n) ((me + n) % RANKS)
#define PEER NEXT(p)
hidden byte p;
#define EACH_PEER for (p : 1 .. RANKS - 1)
#define FROM_ALL(came) (came(NEXT(1)) && came(NEXT(2)))

/* By owner, parity and sender. */
#define AT(owner, sender) ((owner * 2 + PARITY) * RANKS + sender)
Word headers[RANKS * 2 * RANKS];
Word flags[RANKS * RANKS];

/* The first rank to reach a call chooses its kind for all. */
mtype script[CALLS + 1];
#define KIND script[call]

inline syncthreads() {
  known[MOVER].by[MOVER]++; known[TALKER].by[TALKER]++;
  merge(known[MOVER], known[TALKER]); merge(known[TALKER], known[MOVER])
}

inline end_kernel() { fence(TALKER); syncthreads(); fence(MOVER); fence(TALKER) }

inline send_header() {
  EACH_PEER { store_relaxed(TALKER, headers[AT(PEER, me)], call) } skip
}

#define HEADER_CAME(peer) (headers[AT(me, peer)].value == call)
inline hear_header() {
  FROM_ALL(HEADER_CAME) -> EACH_PEER { load_relaxed(TALKER, headers[AT(me, PEER)]) } skip
}

#define REACHED (call * 8 + step)
#define FLAG(owner, sender) flags[owner * RANKS + sender]
#define FLAG_CAME(peer) (FLAG(me, peer).value == REACHED || FLAG(me, peer).value == REACHED + 1)
inline signal() {
  syncthreads() /* first */;
  EACH_PEER { store_release(TALKER, FLAG(PEER, me), REACHED) } skip
}

inline await_flags() {
  FROM_ALL(FLAG_CAME) -> EACH_PEER { load_acquire(TALKER, FLAG(me, PEER)) } skip
}

inline meet() { d_step { signal() }; d_step { await_flags() } }
inline barrier() { d_step { signal() }; d_step { await_flags(); syncthreads() /* second */ } }
