// Collectives, made of copies, folds and meetings.
//
// A call's protocol depends only on what all ranks know. Each rank says in its greeting where its
// arrays are mapped. One whose array is not mapped has staged the first part of it by then, and
// its cells stand in for the array. Until the fingerprints have matched, a rank writes only to its
// own slot. A call that published an array ends with a meeting, so no peer touches it afterwards.
#pragma once

#include "fold.h"
#include "meeting.h"

// Bytes that go from one rank's input to one rank's output.
struct transfer {
  size_t source_start, target_start, length;
};

// This rank's dealings with one rank, which may be itself.
struct route {
  struct transfer incoming, outgoing;
};

enum { EVERY_RANK = -1 };

struct call {
  uint32_t fingerprint;
  size_t x_bytes, out_bytes;
  // The most that one rank hands to another.
  size_t piece_bytes;
  // Whether each rank gets a different piece of an input.
  bool scatters;

  // For reductions.
  kernel *kernel;
  int root;

  // For all calls but the reductions of every rank's input; by position.
  const struct route *routes;
  // Whether an output that nothing reaches gets zeros.
  bool clears;
  // Whether each rank knows only its own routes, less the starts in its peers' inputs. Its
  // `piece_bytes` then need cover only what it sends.
  bool is_ragged;
  size_t row_bytes;
};

// Whether peers write to an output that is mapped.
bool peers_may_write(const struct call *call);

// Both are dense. They are apart, or in the call's in-place form. Each is NULL on a rank that
// has none.
enum outcome run_call(struct group *group, const struct call *call, char *x, char *out);
