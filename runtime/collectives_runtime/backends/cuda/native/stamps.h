// Brings the times that kernels leave in device memory (stamps.cuh) into the rank's record.
#pragma once

#include "device.h"

// As in abi.py. The shortest calls take over 100 ms to fill them.
enum { STAMPS = 1 << 16, MOST_UNFINISHED = 256 };

struct stamp {
  struct label label;
  struct {
    int64_t time;
    // The route at the beginning, and the sequence number at the end.
    uint32_t inverted_ticket, detail;
  } begin, end;
};

struct stamps {
  _Alignas(128) uint32_t tickets;
  _Alignas(16) struct stamp ring[STAMPS];
};

// One GPU's. It lasts as long as the process, as its device and the record do.
typedef struct {
  PyObject_HEAD
  Device *device;
  PyObject *owner;
  struct times *times;
  // On the device, and its copy in pinned memory.
  struct stamps *stamps, *copy;
  // What makes the GPU's times the host's.
  long long clock_offset;
  // The host's time before the last look at the tickets.
  int64_t looked_at;
  pthread_mutex_t lock;
  void *stream;
  _Atomic bool is_stopped, is_paused;
  uint32_t next_ticket;
  struct unfinished {
    uint32_t ticket;
    // Set once it has begun: when it arrived, by the host's clock and by the GPU's.
    struct label label;
    int64_t start, start_on_gpu;
  } unfinished[MOST_UNFINISHED];
  int unfinished_count;
} Collector;

extern PyTypeObject CollectorType;
