// Times a communicator's eager collectives from the word that marks them: see sampler.h.
#pragma once

#include "sampler.h"

// More than the calls that CUDA queues.
enum { MOST_QUEUED = 2048 };

struct eager_times {
  struct sampled sampled;
  struct times *times;
  // Twice the latest call's number, and 1 more inside it.
  const volatile uint32_t *word;
  // Once either is set, no call ends well.
  const volatile int64_t *is_aborted;
  const volatile char *has_ended;
  // The calling thread adds to them, and the sampler takes.
  struct label queued[MOST_QUEUED];
  _Atomic uint32_t added, taken;
  // Of the first that is queued, once it has begun; and when it was seen to be over, or 0.
  struct stopwatch watch;
  int64_t end;
};

// With the GIL. NULL means that an exception is set.
struct eager_times *new_eager_times(struct times *times, const volatile uint32_t *word,
                                    const volatile int64_t *is_aborted,
                                    const volatile char *has_ended);
void free_eager_times(struct eager_times *self);

// Before the call's first mark.
void expect_call(struct eager_times *self, struct label label);
