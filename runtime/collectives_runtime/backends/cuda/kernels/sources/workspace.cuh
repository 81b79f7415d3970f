// The memory that a group's kernels share, and their arguments. abi.py mirrors the arguments and
// defines the sizes.
#pragma once
#include "lists.cuh"
#include "lock.cuh"
#include "shifts.cuh"
#include "stamps.cuh"

// One per rank and group, mapped by every peer.
struct Workspace {
  // This rank's alone: a failure bit, the number of calls so far, and the blocks' progress.
  alignas(128) u64 counter;
  // This rank's alone, and 0 between calls: see two_shot.cu and sync.cuh.
  alignas(128) u32 tickets;
  Lock lock;
  // What each sender says about its call: [parity of the call][input or output][sender].
  alignas(128) Packet headers[2][2][MAX_RANKS];
  // What each sender says about its slices, in ragged.cu: [parity of the call][slice].
  Packet offers[2][MAX_SLICES];
  // The latest step that each block of each sender has reached: the handshake, or a barrier.
  u64 flags[MAX_BLOCKS][MAX_RANKS];
  // For the pushes of reductions: see flagged.cuh. They come early, because an instruction holds
  // offsets of up to 8 MiB.
  u32 stamps[MAILBOX_BYTES / CHUNK_BYTES];
  alignas(128) u64 displaced[MAILBOX_BYTES / CHUNK_BYTES][4];
  Packet flagged[MAILBOX_BYTES / PACKET];
  // For the pushes of other calls: see mailbox.cuh.
  u8 escaped_bits[2 * MAILBOX_BYTES / PACKET];
  Packet mailbox[2 * MAILBOX_BYTES / PACKET];
  // For the barrier protocols, on arrays that peers have not mapped.
  Packet staging[STAGING_BYTES / PACKET];
  // This rank's alone, for rows that span blocks: [parity of the step][row of a batch][warp].
  Packet partials[2][MAX_RANKS][MAX_FUSED_THREADS / WARP];
};
static_assert(sizeof(Workspace) <= WORKSPACE_BYTES);

// A slice of a ragged call that was refused. Its index is the sender's. Of a token that was refused,
// the last two are its id and the number of experts.
struct Refused {
  i64 sender, index;
  i64 start;  // or the size that was expected
  i64 size;
};

// In pinned host memory, so that the host reads and writes it while kernels run.
struct Status {
  u64 fault;  // 0, or one of those below
  u64 abort;  // set by the host to end all waits
  u64 timeout_ns;  // here, so that a new one reaches plans and graphs that exist
  i64 number;  // of the call that failed
  u64 absent;  // a bit for each position that had not arrived
  u64 verified;  // a bit for each peer whose mapping has been seen to work
  Refused refused;

  // Whether a wait that has lasted this long must end. The two slow loads go side by side.
  bool ends_wait(u64 waited_ns) const {
    const u64 is_aborted = load_relaxed(&abort), allowed_ns = load_relaxed(&timeout_ns);
    return is_aborted | (static_cast<i64>(waited_ns) > static_cast<i64>(allowed_ns));
  }

  void report(u64 cause, i64 call, u64 missing) {
    number = call, absent = missing;
    store_release(&fault, cause);
  }
};
constexpr u64 DEADLINE = 1, MISMATCH = 2, OTHER_COUNT = 3, OUTSIDE_INPUT = 4, OUTSIDE_OUTPUT = 5,
              OVERLAPPING = 6, SIDE_BY_SIDE = 7, NO_SUCH_EXPERT = 8, NOT_MAPPED = 9;

// What this rank has to do with one position of the group, which may be its own. In a reduction,
// the piece that is sent is the slice which that position reduces, and its total is what returns.
struct Peer {
  Workspace* workspace;
  i64 send_start;  // in this rank's input
  i64 receive_start;  // in this rank's output
  u32 send_bytes, receive_bytes;
  i64 source_start;  // of the received piece, in the peer's input
};

struct EpilogueArrays {
  char* inputs[MAX_EPILOGUE_ARRAYS];
  char* outputs[MAX_EPILOGUE_ARRAYS];
};

constexpr u16 LOCKS = 1, UNLOCKS = 2;

// What small calls read comes first, to touch few lines of the constant cache.
struct Arguments {
  Arrays unshifted;
  i64 number;
  Workspace* own;
  u32 shift_count;
  u32 rows;  // of the staging area, in each round
  u32 fingerprint;
  u16 position;
  u16 locking;  // LOCKS and UNLOCKS, from native/graphs.c
  u32 span;  // bytes of the longest piece between any two ranks, rounded up to packets
  u32 alignment;  // every start and length of a piece, or-ed together
  u32 zero_bytes;  // of an output that nothing fills
  u32 round;  // bytes of each piece that are staged at a time
  union {  // a kernel with an epilogue follows no offsets
    Shift shifts[MAX_SHIFTS][2];
    EpilogueArrays epilogue;
  };
  Timed timed;
  Peer peers[MAX_RANKS];
  // For a mapped array: what to add to its address to get each peer's address of it. Else null.
  const i64* input_translation;
  const i64* output_translation;
  i64 zero_start;
  i32 only_source;  // the one position that fills the output, or -1
  u32 staged_peer;  // with one row, all readers get the piece that is meant for this position
  Status* status;

  // A kernel that is compiled for its position needs fewer registers and instructions.
  u32 me() const { return POSITION < 0 ? position : POSITION; }

  Arrays arrays() const { return FUSED ? unshifted : shifted(unshifted, shifts, shift_count); }

  // An Array is an address, the Members of a list, or an Input in rows.
  template <bool WHOLE, bool ONCE = false, class Array>
  auto sent(Array array, u32 r) const {
    return piece_of<WHOLE, ONCE>(array, peers[r].send_start, peers[r].send_bytes);
  }

  template <bool WHOLE, bool ONCE = false, class Array>
  auto received(Array array, u32 r) const {
    return piece_of<WHOLE, ONCE>(array, peers[r].receive_start, peers[r].receive_bytes);
  }

  template <bool WHOLE>
  Piece<WHOLE> zeroed(char* array) const {
    return {array + zero_start, zero_bytes};
  }

  // Row `row` of position r's staging area, at `at` bytes into the round. Rounds alternate.
  Packet* staged(u32 r, u32 round_number, u32 row, u32 at) const {
    return peers[r].workspace->staging + ((round_number % 2 * rows + row) * round + at) / PACKET;
  }
};

// The first word of a mailbox slot that holds no packet. As a float it is an unusual NaN.
constexpr u32 EMPTY = 0xffe7c018;
