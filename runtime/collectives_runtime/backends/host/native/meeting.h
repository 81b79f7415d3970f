// The one way in which collectives synchronise: a meeting of the whole group, at numbered steps.
//
// Each rank has two slots, and uses them at alternate steps. It fills a slot and then posts the
// step's number in it. It leaves the meeting once it has seen that number from every peer.
//
// Visibility: posting is a release and seeing is an acquire. So all that any rank did before a
// meeting, in slots and in mapped arrays, happens before all that any rank does after it.
// Reuse: peers use the slot of step s only between meetings s and s + 1, and its owner refills it
// only after meeting s + 1. This needs every rank to hear from every peer at every step, so even
// a broadcast's root waits.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Processors fetch cache lines in pairs.
enum { LINE_BYTES = 128 };

// Where an array lies, in terms that every rank understands.
struct place {
  size_t segment, offset;
};

// Segment 0 is the workspace, in which no array lies.
enum { UNMAPPED = 0 };

// What a rank says at the first meeting of a call.
struct greeting {
  uint32_t fingerprint;
  struct place x, out;
};

struct slot {
  // Only ever compared for equality, so it may wrap.
  _Alignas(LINE_BYTES) _Atomic uint32_t step;
  struct greeting greeting;
};

// Starts each rank's workspace. The data of the two slots follows it.
struct header {
  struct slot slots[2];
  // Peers that are asleep on one of these slots.
  _Alignas(LINE_BYTES) _Atomic uint32_t sleepers;
  // Where this rank last ran.
  _Atomic int core;
};

// Counting starts just short of the wrap, so that every test crosses it.
#define FIRST_STEP ((uint32_t)-100)

// One rank's view of its group.
struct group {
  int size, position;
  // A slot's data is one cell for each rank.
  size_t cell_bytes;
  // A row for each segment: its length, then where this process sees each rank's part of it.
  const uintptr_t *segments;
  size_t segment_count;
  // The latest step that this rank has posted.
  uint32_t step;
  // Takes over a wait that has grown long. Returns false to give up.
  bool (*wait_patiently)(struct group *);
  // After COUNTS_DIFFER.
  struct {
    int sender;
    size_t sent_bytes, due_bytes;
  } difference;
};

enum outcome { DONE, MISMATCH, COUNTS_DIFFER, GAVE_UP };

static inline const uintptr_t *segment_row(const struct group *group, size_t segment) {
  return group->segments + segment * (1 + group->size);
}

static inline char *address_of(const struct group *group, int rank, struct place place) {
  return (char *)segment_row(group, place.segment)[1 + rank] + place.offset;
}

static inline struct header *header_of(const struct group *group, int rank) {
  return (struct header *)address_of(group, rank, (struct place){0, 0});
}

static inline char *cell_of(const struct group *group, int rank, uint32_t step, int cell) {
  return (char *)(header_of(group, rank) + 1) + (step % 2 * group->size + cell) * group->cell_bytes;
}

// Valid from the first meeting of a call until the second.
static inline struct greeting *greeting_of(const struct group *group, int rank) {
  return &header_of(group, rank)->slots[group->step % 2].greeting;
}

// The first meeting of a call, at which fingerprints are compared.
enum outcome enter(struct group *group, struct greeting greeting);

// Any later meeting. Returns false if this rank gave up.
bool meet(struct group *group);

bool has_arrived(const struct group *group, int rank);

// Sleeps until all have arrived, but for no more than a moment for each. Returns whether they have.
bool doze(const struct group *group);
