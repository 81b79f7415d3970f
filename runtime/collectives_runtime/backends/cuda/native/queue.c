#include "queue.h"

#include <structmember.h>

#include "arrivals.h"
#include "holding.h"

bool succeeds(Queue *queue, int error) {
  if (error) Py_XDECREF(PyObject_CallFunction(queue->explain, "i", error));
  return !error;
}

PyObject *owners_of(const struct launch *call) {
  return PyTuple_Pack(3, call->owners[0], call->owners[1], call->owners[2]);
}

static bool has_copies(const struct launch *call) {
  int copies = 0;
  for (int k = 0; k < call->x_count; k++) copies += call->x[k].copy_count;
  for (int k = 0; k < call->out_count; k++) copies += call->out[k].copy_count;
  return copies;
}

static int copy_side(Device *device, const struct operand *operands, int count, void *stream) {
  for (int k = 0; k < count; k++)
    TRY(launch_copies(device, operands[k].copies, operands[k].copy_count, stream));
  return 0;
}

// The blocks with which a queue's unfinished calls may occupy the GPU.
static int *blocks_of(Queue *queue, uint64_t capture) {
  const struct position *latest = latest_of(&queue->order, capture);
  int *blocks = capture ? &queue->captured_blocks : &queue->eager_blocks;
  if (*blocks &&
      (!latest->event || (capture ? latest->capture != capture : has_happened(latest->event))))
    *blocks = 0;
  return blocks;
}

// Kernels that wait for a peer must leave room for that peer's. So on a shared GPU a call follows
// those of other groups with which it would exceed this rank's share.
static int keep_to_share(Queue *self, int blocks, void *stream, uint64_t capture) {
  int total = blocks;
  uint64_t id = stream_id(self->device, stream, capture);
  for (Queue *other = self->device->queues; other; other = other->next) {
    if (other == self || latest_of(&other->order, capture)->stream_id == id) continue;
    int theirs = *blocks_of(other, capture);
    if (total + theirs <= self->share) total += theirs;
    else if (theirs) TRY(follow(&other->order, stream, capture));
  }
  int *ours = capture ? &self->captured_blocks : &self->eager_blocks;
  if (blocks >= *ours || blocks > *blocks_of(self, capture)) *ours = blocks;
  return 0;
}

// What the order needs to know of a plan.
struct footprint {
  // With which it may wait for its peers.
  int blocks;
  // Whether it may be large on some rank. All ranks find the same.
  int tells_arrival;
};

// Replaces the call's stream with the one to launch on, which then follows the group's last call.
static int enter(Queue *self, struct footprint plan, struct launch *call, uint64_t capture) {
  void **stream = &call->stream;
  // Behind a call on the default stream of a GPU of our own, there is usually nothing else to run.
  bool waits = call->owned_bytes >= LARGE_CALL_BYTES && (self->share || call->is_async || *stream);
  if (call->is_async) {
    struct event *fork = NULL;
    int error = record(self->device, &fork, *stream);
    if (!error) error = own_stream(self->device, &self->order, stream);
    if (!error) error = await(fork, *stream);
    release(fork);
    TRY(error);
  }
  self->was_captured |= !!capture;
  TRY(follow(&self->order, *stream, capture));
  if (self->share && plan.blocks) TRY(keep_to_share(self, plan.blocks, *stream, capture));
  // Every replay of a graph would write the same number.
  if (!plan.tells_arrival || !self->arrivals || capture) return 0;
  uint64_t timed_call = self->timer->times ? call_of(self->timer, call->number) : 0;
  return arrive(self->arrivals, self->device, 2 * call->number, waits, timed_call, *stream);
}

// Gives a reference to the call's end.
static int leave(Queue *self, void *stream, uint64_t capture, struct event **end) {
  struct position *latest = latest_of(&self->order, capture);
  latest->stream_id = stream_id(self->device, stream, capture), latest->capture = capture;
  TRY(record(self->device, &latest->event, stream));
  *end = retain(latest->event);
  return 0;
}

// The rest of a call that has been launched on `stream`.
static bool finish(Queue *self, struct launch *call, void *stream, uint64_t capture) {
  struct event *end = NULL;
  int error;
  LOCKED(self->device, error = leave(self, stream, capture, &end));
  bool is_done = succeeds(self, error);
  if (capture) expect_no_end(self->timer, call->number);
  // A graph's arrays are the user's to keep. PyTorch keeps a tensor for the stream that it is on.
  if (is_done && !capture && !call->are_all_tensors) {
    PyObject *owners = owners_of(call);
    is_done = owners && hold(self->device, &self->order, end, owners, call->owned_bytes);
    Py_XDECREF(owners);
  }
  if (is_done && call->is_async) {
    Request *request = new_request(self, call, 1, !capture && call->are_all_tensors);
    if ((is_done = request)) request->messages[0].end = retain(end);
    call->request = (PyObject *)request;
  }
  release(end);
  if (is_done && !capture && !(is_done = free_finished(self->device, &self->order)))
    Py_CLEAR(call->request);
  return is_done;
}

static bool await_connections(Queue *self, uint64_t capture) {
  if (capture || !PyList_GET_SIZE(self->device->connecting)) return true;
  PyObject *result = PyObject_CallNoArgs(self->await_connections);
  Py_XDECREF(result);
  return result;
}

struct queued_launcher {
  struct launcher launcher, *inner;
  Queue *queue;
  struct footprint footprint;
};

static enum launch_outcome launch_queued(struct launcher *launcher, struct launch *call) {
  struct queued_launcher *self = (struct queued_launcher *)launcher;
  Queue *queue = self->queue;
  Device *device = queue->device;
  struct launch inner = *call;
  bool copies = has_copies(call);
  uint64_t capture;
  if (has_failed(queue) || find_capture(device, call->stream, &capture) ||
      is_beyond_graph(call, capture))
    return DECLINED;
  if (!await_connections(queue, capture)) return FAILED;
  int error;
  LOCKED(device, error = enter(queue, self->footprint, &inner, capture));
  if (!error && copies)
    WITHOUT_GIL(error = copy_side(device, call->x, call->x_count, inner.stream));
  if (!succeeds(queue, error)) return FAILED;
  inner.is_async = false;
  enum launch_outcome outcome = self->inner->launch(self->inner, &inner);
  if (outcome == FAILED || (outcome == DECLINED && !copies)) return outcome;
  if (outcome == LAUNCHED && copies)
    WITHOUT_GIL(error = copy_side(device, call->out, call->out_count, inner.stream));
  if (outcome == DECLINED) call->is_async = call->are_all_tensors = false;  // its copies still run
  return succeeds(queue, error) && finish(queue, call, inner.stream, capture) ? outcome : FAILED;
}

static PyObject *queue_launcher(Queue *self, PyObject *arguments) {
  struct queued_launcher launcher = {{launch_queued}, .queue = self};
  if (!PyArg_ParseTuple(arguments, "O&i|p", as_launcher, &launcher.inner,
                        &launcher.footprint.blocks, &launcher.footprint.tells_arrival))
    return NULL;
  PyObject *owner = PyTuple_Pack(2, self, arguments);
  PyObject *capsule = owner ? capsule_of_copy(&launcher, sizeof launcher, owner) : NULL;
  Py_XDECREF(owner);
  return capsule;
}

static PyObject *queue_enter(Queue *self, PyObject *arguments) {
  struct launch call;
  struct footprint plan = {0};
  uint64_t capture;
  int error;
  if (!PyArg_ParseTuple(arguments, "O&i|p", as_launch, &call, &plan.blocks, &plan.tells_arrival) ||
      !succeeds(self, find_capture(self->device, call.stream, &capture)) ||
      !await_connections(self, capture))
    return NULL;
  LOCKED(self->device, error = enter(self, plan, &call, capture));
  return succeeds(self, error) ? PyLong_FromVoidPtr(call.stream) : NULL;
}

static PyObject *queue_use_arrivals(Queue *self, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "O!", &ArrivalsType, &self->arrivals)) return NULL;
  Py_INCREF(self->arrivals);
  Py_RETURN_NONE;
}

static PyObject *queue_leave(Queue *self, PyObject *description) {
  struct launch call;
  uint64_t capture;
  if (!as_launch(description, &call) ||
      !succeeds(self, find_capture(self->device, call.stream, &capture)) ||
      !finish(self, &call, call.stream, capture))
    return NULL;
  return call.request ?: Py_NewRef(Py_None);
}

static PyObject *queue_checkpoint(Queue *self, PyObject *description) {
  struct launch call;
  uint64_t capture;
  if (!as_launch(description, &call) ||
      !succeeds(self, find_capture(self->device, call.stream, &capture)))
    return NULL;
  Request *request = new_request(self, &call, 1, !capture);
  int error;
  if (!request) return NULL;
  WITHOUT_GIL(error = record(self->device, &request->messages[0].end, call.stream));
  if (!succeeds(self, error) || !(capture || free_finished(self->device, NULL))) Py_CLEAR(request);
  return (PyObject *)request;
}

PyObject *is_order_idle(Device *device, struct order *order) {
  struct event *latest;
  bool is_idle = true;
  LOCKED(device, latest = retain(order->eager.event));
  if (latest) {
    void *context;
    WITHOUT_GIL(context = enter_context(device); is_idle = has_happened(latest);
                leave_context(device, context));
  }
  release(latest);
  return PyBool_FromLong(is_idle);
}

static PyObject *queue_is_idle(Queue *self, PyObject *Py_UNUSED(nothing)) {
  return is_order_idle(self->device, &self->order);
}

static PyObject *queue_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"device", "status", "share", "explain", "after_failure",
                          "await_connections", "timer", NULL};
  Device *device;
  struct status *status;
  int share;
  PyObject *explain, *after_failure, *await, *timer;
  if (!PyArg_ParseTupleAndKeywords(none, keywords, "$O!O&iOOOO", names, &DeviceType, &device,
                                   as_address, &status, &share, &explain, &after_failure, &await,
                                   &timer))
    return NULL;
  Queue *self = (Queue *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->device = device, self->status = status, self->share = share;
  self->explain = Py_NewRef(explain), self->after_failure = Py_NewRef(after_failure);
  self->await_connections = Py_NewRef(await), self->timer = (Timer *)Py_NewRef(timer);
  LOCKED(device, self->next = device->queues; device->queues = self);
  return (PyObject *)self;
}

static void unlist(Queue *self) {
  Queue **link = &self->device->queues;
  while (*link != self) link = &(*link)->next;
  *link = self->next;
  forget(self->device, &self->order);
}

static int queue_traverse(Queue *self, visitproc visit, void *arg) {
  Py_VISIT(self->explain);
  Py_VISIT(self->after_failure);
  Py_VISIT(self->await_connections);
  return 0;
}

static void queue_dealloc(Queue *self) {
  PyObject_GC_UnTrack(self);
  LOCKED(self->device, unlist(self));
  Py_XDECREF(self->arrivals);
  Py_DECREF(self->timer);
  Py_DECREF(self->explain), Py_DECREF(self->after_failure), Py_DECREF(self->await_connections);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = queue_new,
    .tp_traverse = (traverseproc)queue_traverse,
    .tp_dealloc = (destructor)queue_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"launcher", (PyCFunction)queue_launcher, METH_VARARGS,
             "Around a launcher, with its footprint."},
            {"enter", (PyCFunction)queue_enter, METH_VARARGS, "Gives the stream to launch on."},
            {"use_arrivals", (PyCFunction)queue_use_arrivals, METH_VARARGS, "Once."},
            {"leave", (PyCFunction)queue_leave, METH_O, "Of LaunchArguments; may give a request."},
            {"checkpoint", (PyCFunction)queue_checkpoint, METH_O, "A request outside the order."},
            {"is_idle", (PyCFunction)queue_is_idle, METH_NOARGS, "Outside graphs."},
            {0}},
    .tp_members =
        (PyMemberDef[]){{"was_captured", T_BOOL, offsetof(Queue, was_captured), READONLY, NULL},
                        {0}},
};
