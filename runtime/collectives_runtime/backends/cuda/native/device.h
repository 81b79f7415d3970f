// One GPU: its events, and the order of work on its streams.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "driver.h"

typedef struct Device Device;

// Shared by counting references. Whoever has the only one may record it again.
struct event {
  _Atomic int references;
  void *handle;
  Device *device;
  struct event *next_spare;
};

struct Device {
  PyObject_HEAD
  struct driver driver;
  void *context;
  int highest_priority;
  // The functions of copy.cu, mark.cu and transfer.cu.
  void *copy, *mark, *transfer;
  // The latest that a compiled program has made.
  uint64_t own_capture;
  // From whether it is PyTorch's, to the current stream's handle.
  PyObject *current_stream;

  pthread_mutex_t spare_lock;
  struct event *spare_events;

  // Guards the orders of all queues and channels, and the lists of those. Taken without the GIL.
  pthread_mutex_t lock;
  struct Queue *queues;
  // Of progress.c: the channels that have messages pending, and the thread that launches those.
  struct Channel *pending_channels;
  pthread_cond_t has_pending;
  bool has_thread;

  // A list of connecting.py's Connecting, which the GIL guards.
  PyObject *connecting;

  // Of holding.c, which the GIL guards.
  struct batch *oldest, *newest;
  int64_t held_bytes, most_held_bytes, room_bytes, due_ns;
  PyObject *unlaunched, *parked, *wake_reaper;
  // Threads that have taken batches off the list to ask about them.
  int askers;
  bool is_reaper_awake;
};

extern PyTypeObject DeviceType;

// Where one piece of work ends.
struct position {
  struct event *event;
  uint64_t stream_id, capture;
};

// Work that runs one piece after another, on whichever streams. An event cannot cross the edge of
// a capture, so a graph has an order of its own, and the user orders it when launching it.
struct order {
  struct position eager, captured;
  // For non-blocking work. Made on first use.
  void *own_stream;
};

static inline struct position *latest_of(struct order *order, uint64_t capture) {
  return capture ? &order->captured : &order->eager;
}

// Both take NULL.
struct event *retain(struct event *event);
void release(struct event *event);

// Leaves in `*event`, which may be NULL or an earlier one, the end of what `stream` has been given.
int record(Device *device, struct event **event, void *stream);
int await(const struct event *event, void *stream);
// Also true after an error, which the next call of CUDA's reports.
bool has_happened(const struct event *event);

// Names the capture that `stream` is part of; 0 if there is none.
int find_capture(Device *device, void *stream, uint64_t *capture);
// A handle will not do: a new stream may get that of one which was destroyed with work queued.
uint64_t stream_id(Device *device, void *stream, uint64_t capture);
int own_stream(Device *device, struct order *order, void **stream);
// Makes `stream` wait for the order's latest piece, and for nothing that was queued behind that.
int follow(struct order *order, void *stream, uint64_t capture);
void set_latest(struct order *order, struct position position);
void forget(Device *device, struct order *order);

// Launches the copies of an operand with gaps.
int launch_copies(Device *device, const struct copy *copies, int count, void *stream);

// For a thread that may use another device, or none. Returns what to pass to `leave_context`.
void *enter_context(Device *device);
void leave_context(Device *device, void *previous);

// Nobody joins it.
bool start_thread(void *(*run)(void *), void *argument);

#define LOCKED(device, statement)          \
  WITHOUT_GIL(                             \
    pthread_mutex_lock(&(device)->lock);   \
    statement;                             \
    pthread_mutex_unlock(&(device)->lock))
