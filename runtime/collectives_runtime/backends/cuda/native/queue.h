// One group on one GPU: the order of its collectives, and how its work fails.
#pragma once

#include "graphs.h"

// The start of workspace.cuh's Status.
struct status {
  volatile int64_t fault, abort;
};

typedef struct Queue {
  PyObject_HEAD
  Device *device;
  struct status *status;
  Timer *timer;
  // `explain(error)` raises. `after_failure(request, number)` does if the call may be lost.
  PyObject *explain, *after_failure;
  // Called before a collective, while some channel of the device is connecting.
  PyObject *await_connections;
  struct order order;
  // NULL until the group has a workspace, and if its ranks cannot share a page.
  struct Arrivals *arrivals;
  // The blocks that this rank may keep waiting on a GPU that it shares, or else 0; and the most
  // that an unfinished call of this group has, eagerly and in the latest capture.
  int share, eager_blocks, captured_blocks;
  char was_captured;
  struct graphs graphs;
  struct Queue *next;
} Queue;

extern PyTypeObject QueueType;

// Returns whether there is no `error`, and otherwise raises it.
bool succeeds(Queue *queue, int error);

static inline bool has_failed(const Queue *queue) {
  return queue->status->fault || queue->status->abort;
}

// A tuple of the call's owners.
PyObject *owners_of(const struct launch *call);

// The dispatcher's stand-ins for arrays with gaps go back to their pool, where a graph would go on
// using them. The slow path has memory that lasts.
static inline bool is_beyond_graph(const struct launch *call, uint64_t capture) {
  return capture && call->owners[2] != Py_None;
}

// For PyArg_Parse's "O&": `LaunchArguments` of extension.py, as a call that has no operands yet.
int as_launch(PyObject *description, void *call);

// Whether the latest piece outside a capture has finished.
PyObject *is_order_idle(Device *device, struct order *order);
