// Messages from one rank to another, as numbered parcels in a ring of the receiver's.
//
// Visibility: the sender fills a slot and then stores the parcel's number in it, and the receiver
// loads that number before it copies. Reuse: the receiver then stores the number as `taken`, which
// the sender loads before it refills the slot. All four accesses are sequentially consistent.
//
// A send ends only when its last parcel has been taken. So it never outruns its recv, whatever its
// size, and it hears of a mismatch. A rank writes to no array but its own.
//
// Each direction has a queue of messages. Any thread may move all of a group's, under one lock, so
// a ring's end passes from thread to thread in order. Whoever sees a batch's `left` at 0 acquires
// all that was written for it, and no other thread touches the batch after that.
#pragma once

#include "launcher.h"
#include "meeting.h"
#include "record.h"

enum { RING_SLOTS = 4 };

// What is the same each time that a message is repeated.
struct envelope {
  int64_t peer, is_send, fingerprint, bytes;
};

// The messages of one call.
struct batch {
  _Atomic int left;
  // The peer whose message differs from ours, or -1. That direction then stands still.
  _Atomic int differing_peer;
  // If it `is_timed`: when its last message ended.
  bool is_timed;
  _Atomic int64_t ended_at;
};

struct message {
  struct envelope envelope;
  char *data;
  // Of a recv into a stand-in; else NULL.
  const struct copy *spread;
  struct batch *batch;
  int64_t parcels;
  struct message *next;
};

// This rank's side of one direction.
struct end {
  struct ring *ring;
  struct doorbell *peers_bell;
  // The number of the latest parcel that it has sent, or taken. It may wrap.
  uint32_t number;
  struct message *first, *last;
  struct end *next_busy;
};

// One group's. All zeros at first, but for `slot_bytes`, `ends` and `generation`.
struct links {
  size_t slot_bytes;
  // By position: receiving from it, and sending to it.
  struct end (*ends)[2];
  unsigned generation;
  struct doorbell *bell;
  _Atomic uint32_t tickets, served;
  // The ends that have messages.
  struct end *busy;
  _Atomic bool is_stopped;
};

// Counts the forks that led to this process, whose links are those of its own generation.
extern unsigned generation;

static inline bool is_stopped(const struct links *links) {
  return links->is_stopped || links->generation != generation;
}

static inline bool is_over(const struct links *links, const struct batch *batch) {
  return !batch->left || batch->differing_peer >= 0 || is_stopped(links);
}

// Queues the messages of a batch, and takes the steps that need no waiting.
void post_messages(struct links *links, struct message *messages, int count);

// Copies the first message of each direction that has one, and gives their number.
int first_messages(struct links *links, struct message *copies);

// Drops all messages, and later ones too. No array is touched once it has returned.
void stop(struct links *links);

// Each moves all messages, and returns whether `batch` is over. The first only polls a few times.
// The second gives up when nothing has moved for a while. The third does the same once something
// has moved, and if it `may_sleep`, waits a moment for that.
bool move_briefly(struct links *links, const struct batch *batch, int polls);
bool move_while_awake(struct links *links, const struct batch *batch);
bool move_or_doze(struct links *links, const struct batch *batch, bool may_sleep);
