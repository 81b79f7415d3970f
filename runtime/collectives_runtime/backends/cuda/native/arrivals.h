// Waiting for peers in the stream, before a kernel starts.
//
// A kernel that waits for its peers holds multiprocessors, and a GEMM that lacks even one of them
// can take twice as long. A stream that waits for a word in memory holds none. So each rank writes
// how far it has come to host memory that all of them map, and waits for the others' words.
//
// No result depends on these words: the kernel still meets its peers, under its own deadline. A
// stream's wait has none, so a thread ends any that lasts, by writing the late peers' words.
#pragma once

#include <stdatomic.h>

#include "ring.h"

// A smaller call would lose more to the wait's latency than others would gain.
enum { LARGE_CALL_BYTES = 2 << 20 };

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
  // The thread's: whether it last saw the stream waiting, and for which value.
  bool was_waiting;
  uint32_t waited_for;
  struct Arrivals *next;
} Arrivals;

extern PyTypeObject ArrivalsType;

// Makes `stream` write `value` as this rank's. If it `waits`, it then does until all have as much.
int arrive(Arrivals *arrivals, const Device *device, uint32_t value, bool waits, void *stream);
