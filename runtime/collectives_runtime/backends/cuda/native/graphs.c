#include "graphs.h"

#include "queue.h"

// As in workspace.cuh: the start of Arguments, and its `locking`.
struct arguments {
  uint64_t arrays_number_and_workspace[4];
  uint32_t shift_count, rows, fingerprint;
  uint16_t position, locking;
};
enum { LOCKS = 1, UNLOCKS = 2 };

// CUDA_KERNEL_NODE_PARAMS.
struct kernel_node {
  void *function;
  unsigned grid_block_and_shared_bytes[7];
  void **parameters, *extra_kernel_and_context[3];
};
enum { WAIT_IN_EACH_REPLAY = 1 };

int as_kernel(PyObject *addresses, void *pointer) {
  struct kernel *kernel = pointer;
  PyObject *queue;
  if (!PyArg_ParseTuple(addresses, "O&O&O&O&O&O", as_address, &kernel->launch, as_address,
                        &kernel->config, as_address, &kernel->stream, as_address,
                        &kernel->function, as_address, &kernel->parameters, &queue))
    return 0;
  kernel->queue = Py_IS_TYPE(queue, &QueueType) ? (Queue *)queue : NULL;
  return 1;
}

static int launch_as_it_is(const struct kernel *kernel, void *stream) {
  *kernel->stream = stream;
  return kernel->launch(kernel->config, kernel->function, kernel->parameters, NULL);
}

// A kernel that was the last of its graph gets a successor, and so leaves the lock to that one.
static bool keep_locked(const struct driver *driver, void *node) {
  struct kernel_node found = {0};
  if (!node || driver->cuGraphKernelNodeGetParams(node, &found)) return false;
  ((struct arguments *)found.parameters[0])->locking &= ~UNLOCKS;
  return !driver->cuGraphKernelNodeSetParams(node, &found);
}

// Calls take no lock until the user has a graph, so that graph waits for any that still run.
static int follow_unlocked(Queue *queue, void *stream) {
  Device *device = queue->device;
  struct graphs *graphs = &queue->graphs;
  if (!graphs->count) {
    pthread_mutex_lock(&device->lock);
    graphs->unlocked = retain(queue->order.eager.event);
    pthread_mutex_unlock(&device->lock);
  }
  if (!graphs->unlocked || has_happened(graphs->unlocked)) return 0;
  return device->driver.cuStreamWaitEvent(stream, graphs->unlocked->handle, WAIT_IN_EACH_REPLAY);
}

// The ranks of a compiled program capture it when each likes, and we order its replays. So it has
// the fingerprints of eager calls.
static int capture_kernel(const struct kernel *kernel, void *stream, uint64_t capture) {
  const Device *device = kernel->queue->device;
  struct graphs *graphs = &kernel->queue->graphs;
  struct arguments *arguments = kernel->parameters[0];
  bool is_new = capture != graphs->capture, is_users = capture != device->own_capture;
  if (is_new && is_users) {
    TRY(follow_unlocked(kernel->queue, stream));
    graphs->count++;
  }
  arguments->locking = is_new || !keep_locked(&device->driver, graphs->node) ? LOCKS | UNLOCKS
                                                                             : UNLOCKS;
  graphs->capture = capture, graphs->node = NULL;
  uint32_t name = is_users ? graphs->count * UINT32_C(0x9E3779B1) : 0;
  arguments->fingerprint ^= name;
  int error = launch_as_it_is(kernel, stream);
  arguments->fingerprint ^= name;
  TRY(error);
  int status;
  void **latest;
  size_t count;
  TRY(device->driver.cuStreamGetCaptureInfo(stream, &status, &capture, NULL, &latest, &count));
  if (count == 1) graphs->node = *latest;
  return 0;
}

int start_kernel(const struct kernel *kernel, void *stream) {
  const Queue *queue = kernel->queue;
  if (queue && queue->was_captured) {
    uint64_t capture;
    TRY(find_capture(queue->device, stream, &capture));
    if (capture) return capture_kernel(kernel, stream, capture);
    struct arguments *arguments = kernel->parameters[0];
    arguments->locking = queue->graphs.count ? LOCKS | UNLOCKS : 0;
  }
  return launch_as_it_is(kernel, stream);
}

PyObject *launch_kernel(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct kernel kernel;
  void *stream;
  int error;
  if (!PyArg_ParseTuple(arguments, "O&O&", as_kernel, &kernel, as_address, &stream)) return NULL;
  WITHOUT_GIL(error = start_kernel(&kernel, stream));
  return PyLong_FromLong(error);
}

// A launcher whose scratch memory is for eager calls, and a function that gives the like for the
// graph which a stream is capturing.
struct forking_launcher {
  struct launcher launcher, *eager;
  Queue *queue;
  PyObject *make;
};

static enum launch_outcome launch_forking(struct launcher *launcher, struct launch *call) {
  struct forking_launcher *self = (struct forking_launcher *)launcher;
  uint64_t capture = 0;
  if (self->queue->was_captured &&
      !succeeds(self->queue, find_capture(self->queue->device, call->stream, &capture)))
    return FAILED;
  if (!capture) return self->eager->launch(self->eager, call);
  PyObject *made = PyObject_CallFunction(self->make, "K", (unsigned long long)call->stream);
  enum launch_outcome outcome =
      made && as_launcher(made, &launcher) ? launcher->launch(launcher, call) : FAILED;
  Py_XDECREF(made);
  return outcome;
}

PyObject *for_graphs(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct forking_launcher self = {.launcher = {launch_forking}};
  if (!PyArg_ParseTuple(arguments, "O&O!O", as_launcher, &self.eager, &QueueType, &self.queue,
                        &self.make))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}
