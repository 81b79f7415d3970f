// A thread that watches the words which streams write to host memory.
//
// Only a kernel can read the GPU's clock, and launching one would cost a call microseconds of the
// host. So where a stream waits outside our kernels, this thread times that by the host's clock. A
// change counts from halfway between two looks, so totals are right even if calls are shorter.
//
// It must run whatever is blocked, so it takes no other lock, and never calls CUDA.
#pragma once

#include "device.h"

struct sampled {
  // Under the lock. Returns whether any work that it times is under way.
  bool (*look)(struct sampled *self, int64_t looked_at, int64_t now);
  struct sampled *next;
};

// The stamps' collector takes it too, to write to the record.
extern pthread_mutex_t sampler_lock;

// False means that an exception is set. It must be stopped all the same.
bool start_sampling(struct sampled *sampled);
// After a last look.
void stop_sampling(struct sampled *sampled);
// Out of turn.
void sample_now(void);
// It looks less often from now on, until something that it times is under way.
void quiet_sampler(void);
