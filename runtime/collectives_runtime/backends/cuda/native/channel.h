// One direction between two GPUs, over a ring in peer memory or a communicator of NCCL's.
//
// A kernel that waits for its peer also holds up whatever loads code or frees memory. So a
// non-blocking message is *pending* until it is launched, at the earliest of these:
//   - its channel is connected, on NCCL, where we cannot see how far the peer has come;
//   - it is a send for which the ring has room;
//   - both its own stream and the peer's have reached their sides of it;
//   - somebody waits for it, or for a later message of the channel.
// It is *lost* if its group fails or is left before then. A channel's messages run in order.
#pragma once

#include "nccl.h"
#include "ring.h"

typedef struct Channel {
  PyObject_HEAD
  Queue *queue;
  int peer, is_send;
  // Both ends give the same. Launching in this order, no two ranks wait for each other.
  long long rank_pair;
  // `connect(waits)` has one of the two routes set, in the background.
  PyObject *connect;
  bool is_connecting;
  _Atomic bool is_connected;

  Communicator *communicator;

  void *ring, *own_on_device, *lock;
  struct side *own, *theirs;
  struct Arrivals *arrivals;
  // Where the launched messages end, unless graphs have added to them.
  uint64_t launched_end;
  bool was_captured;

  struct order order;
  struct message *first_pending, *last_pending;
  struct Channel *next_pending;
  bool is_listed, is_left;
  // Of the first pending message, once only its peer keeps it back.
  _Atomic int64_t stalled_number;
  _Atomic uint64_t stalled_start, stalled_bytes;
} Channel;

extern PyTypeObject ChannelType;

// These need the device's lock.

// Launches messages that are not pending, and that no pending one precedes, on streams of their
// channels. Where one stream can take them all and the `caller`'s is not NULL, they go there.
int launch_messages(struct message **messages, int count, void *const *caller);
// Whether a send ends without its recv, after the launched messages, which end at `start`.
bool has_room(const Channel *channel, uint64_t start, uint64_t bytes);
void add_pending(struct message *message);
// Launches the first pending message, or loses it if it cannot run.
void launch_first_pending(Channel *channel);

// Takes the lock. All channels are connected, or will never be.
void launch_rest(Request *request);

// With the GIL: waits until all its channels are connected. False means that an exception is set.
bool connect_all(Request *request);
bool start_connecting(Channel *channel);
