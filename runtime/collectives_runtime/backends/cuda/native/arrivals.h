// Waiting for peers in the stream, before a kernel starts.
//
// A kernel that waits for its peers holds multiprocessors, and a GEMM that lacks even one of them
// can take twice as long. A stream that waits for a word in memory holds none. So each rank writes
// how far it has come to host memory that all of them map, and waits for the others' words.
//
// No result depends on these words: the kernel still meets its peers, under its own deadline. A
// stream's wait has none, so the sampler, which times it, ends any that lasts by writing the late
// peers' words.
#pragma once

#include <stdatomic.h>

#include "ring.h"
#include "sampler.h"

// A smaller call would lose more to the wait's latency than others would gain.
enum { LARGE_CALL_BYTES = 2 << 20 };
// Of one stream: so many waits may be queued, and still be timed.
enum { TIMED_WAITS = 256 };

typedef struct Arrivals {
  PyObject_HEAD
  // What keeps the words mapped on the host.
  PyObject *owner;
  // This rank's comes first. Their values rise, and wrap around.
  struct {
    _Atomic uint32_t *on_host;
    void *on_device;
  } words[MAX_RANKS];
  int count;
  // The latest value that a stream was told to wait for.
  _Atomic uint32_t awaited;
  // The latest waits, each with its call as a label has it.
  struct {
    _Atomic uint32_t value;
    _Atomic uint64_t call;
  } waits[TIMED_WAITS];
  _Atomic uint32_t wait_count;
  // The sampler's: for which value it last saw the stream waiting, and for how long, or 0.
  uint32_t waited_for;
  int64_t waited_ns;
  struct sampled sampled;
} Arrivals;

extern PyTypeObject ArrivalsType;

// Makes `stream` write `value` as this rank's. If it `waits`, it then does until all have as much.
// Values lie at least 2 apart. `call` is that of the call's label, or 0.
int arrive(Arrivals *arrivals, const Device *device, uint32_t value, bool waits, uint64_t call,
           void *stream);

// For how long a call whose kernel has begun was seen to wait before that. Under the
// sampler's lock.
int64_t wait_before_kernel(uint64_t call);
