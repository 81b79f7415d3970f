// The host's side of transfer.cu.
#pragma once

#include "request.h"

// As in abi.py.
enum { RING_LANES = 32, LANE_BYTES = 512 << 10, MESSAGES_PER_LAUNCH = 4, MAX_RANKS = 8 };

// One end of a direction, in host memory that both ranks and their GPUs map. It tells how far that
// end has come, in bytes of the ring's first lane, which has the most of every message.
struct side {
  // The end of the latest message that a kernel has begun, and that call's number.
  _Alignas(128) _Atomic uint64_t started;
  int64_t number;
  // Past the start of a pending message that its host will launch as soon as the peer's is.
  _Atomic uint64_t offered;
  // The word of arrivals.h. For a sender its kernel writes it, as `started`.
  uint64_t arrived;
};

// What a message takes of the first lane.
uint64_t lane_bytes(uint64_t bytes);

// One kernel, or as few as can hold them. Those of one direction are in their order.
int launch_on_rings(struct message **messages, int count, void *stream);
