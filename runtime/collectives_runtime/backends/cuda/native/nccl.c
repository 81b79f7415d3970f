#include "nccl.h"

#include <structmember.h>

enum { BYTES = 1, INVALID_USAGE = 5 };

// As Collective in nccl/communicator.py.
enum collective { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SENDS_AND_RECVS };

static int launch_mark(Communicator *self, int64_t number, struct mark mark, struct timed timed,
                       void *stream) {
  const Device *device = self->queue->device;
  void *parameters[] = {&self->marks, &self->counts, &number, &mark, &self->queue->status, &timed};
  return device->driver.cuLaunchKernel(device->mark, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL);
}

// Graphs log which call came before them, and reading the host's memory would be slow.
static int mark_eagerly(Communicator *self, uint32_t word, void *stream) {
  const struct driver *driver = &self->queue->device->driver;
  if (word % 2 || !self->capture)
    return driver->cuStreamWriteValue32(stream, &self->marks->eager, word, 0);
  struct memory_operation writes[] = {{WRITE_VALUE_32, &self->counts->eager, .value = word},
                                      {WRITE_VALUE_32, &self->marks->eager, .value = word}};
  return driver->cuStreamBatchMemOp(stream, 2, writes, 0);
}

static int mark(Communicator *self, int64_t number, bool is_inside, void *stream) {
  Device *device = self->queue->device;
  uint64_t capture;
  TRY(find_capture(device, stream, &capture));
  if (is_inside) self->timed = take_timed(self->queue->timer, number);
  if (is_inside && !capture && self->timed.label.call && self->eager_times)
    expect_call(self->eager_times, self->timed.label);
  // A stream's own write is cheaper, but every replay would write the same word, and look stuck.
  if (!capture) return mark_eagerly(self, (uint32_t)number << 1 | is_inside, stream);
  // All ranks capture together, so the count of their calls names the graph.
  uint32_t name = capture == self->capture ? 0 : self->call_count | 1u << 31;
  if (!is_inside) self->capture = capture;
  return launch_mark(self, number, (struct mark){name, is_inside, false}, self->timed, stream);
}

static bool append(PyObject *bytes, const void *word) {
  Py_ssize_t size = PyByteArray_GET_SIZE(bytes);
  if (PyByteArray_Resize(bytes, size + 8) < 0) return false;
  memcpy(PyByteArray_AS_STRING(bytes) + size, word, 8);
  return true;
}

// With the GIL held, before a call's first mark. The weight is that of comparison.py.
static bool note_call(Communicator *self, struct term call) {
  double sum = call.fingerprint * (self->rank ? 1 : 1 - self->size) + call.balance;
  self->call_count++;
  return append(self->numbers, &call.number) && append(self->terms, &sum);
}

// Of 32 bits.
static int64_t hash_of_slice(uint64_t sender, uint64_t receiver, uint64_t bytes) {
  uint64_t hash = bytes ^ (sender << 32 | receiver) * UINT64_C(0x9E3779B97F4A7C15);
  for (int round = 0; round < 2; round++) hash = (hash ^ hash >> 31) * UINT64_C(0xBF58476D1CE4E5B9);
  return bytes ? hash >> 32 : 0;
}

// What one rank adds here its peer takes away, if it expects what it is sent.
static int64_t balance_of(const Communicator *self, const struct slice *slices) {
  int64_t balance = 0;
  for (int peer = 0; peer < self->size; peer++)
    balance += hash_of_slice(self->rank, peer, slices[peer].send_bytes) -
               hash_of_slice(peer, self->rank, slices[peer].recv_bytes);
  return balance;
}

int launch_on_nccl(Communicator *self, bool is_send, const struct message *message, void *stream) {
  const struct nccl *nccl = &self->nccl;
  int64_t number = message->request->number;
  if (self->has_ended) return -INVALID_USAGE;
  struct mark before = {message->fingerprint, true, true};
  struct mark after = {message->fingerprint, false, true};
  TRY(launch_mark(self, number, before, message->timed, stream));
  TRY(-nccl->ncclGroupStart());
  void *header = is_send ? &self->counts->fingerprint : &self->marks->heard;
  __auto_type post = is_send ? nccl->ncclSend : nccl->ncclRecv;
  int error = post(header, sizeof(uint64_t), BYTES, is_send, self->handle, stream);
  if (!error && message->bytes)
    error = post(message->data, message->bytes, BYTES, is_send, self->handle, stream);
  int at_end = nccl->ncclGroupEnd();
  TRY(-(error ?: at_end));
  return launch_mark(self, number, after, message->timed, stream);
}

struct nccl_launcher {
  struct launcher launcher;
  Communicator *communicator;
  int collective, is_marked;
  uint32_t fingerprint;
  Py_ssize_t count;
  int type, op, root;
  // Of sends and recvs, by position: the default slices, and whether NCCL has connected the
  // direction from that position and to it. `count` bytes of the output are cleared first.
  const struct slice *slices;
  const bool (*is_connected)[2];
};

static int post_slices(const struct nccl_launcher *self, const struct launch *call) {
  const Communicator *communicator = self->communicator;
  const struct slice *slice = call->slices ?: self->slices;
  for (int peer = 0; peer < communicator->size; peer++, slice++) {
    if (slice->send_bytes)
      TRY(communicator->nccl.ncclSend(call->x->address + slice->send_start, slice->send_bytes,
                                      BYTES, peer, communicator->handle, call->stream));
    if (slice->recv_bytes)
      TRY(communicator->nccl.ncclRecv(call->out->address + slice->recv_start, slice->recv_bytes,
                                      BYTES, peer, communicator->handle, call->stream));
  }
  return 0;
}

// Gives NCCL's own error.
static int issue(const struct nccl_launcher *self, const struct launch *call) {
  const struct nccl *nccl = &self->communicator->nccl;
  void *x = call->x->address, *out = call->out->address, *stream = call->stream;
  void *comm = self->communicator->handle;
  size_t count = self->count;
  switch (self->collective) {
    case ALL_REDUCE: return nccl->ncclAllReduce(x, out, count, self->type, self->op, comm, stream);
    case REDUCE:
      return nccl->ncclReduce(x, out, count, self->type, self->op, self->root, comm, stream);
    case REDUCE_SCATTER:
      return nccl->ncclReduceScatter(x, out, count, self->type, self->op, comm, stream);
    case ALL_GATHER: return nccl->ncclAllGather(x, out, count, BYTES, comm, stream);
    case BROADCAST: return nccl->ncclBroadcast(x, out, count, BYTES, self->root, comm, stream);
  }
  TRY(nccl->ncclGroupStart());
  int error = post_slices(self, call), at_end = nccl->ncclGroupEnd();
  return error ?: at_end;
}

static int issue_between_marks(const struct nccl_launcher *self, const struct launch *call) {
  Communicator *communicator = self->communicator;
  if (self->collective == SENDS_AND_RECVS && self->count && !call->slices)
    TRY(communicator->queue->device->driver.cuMemsetD8Async(call->out->address, 0, self->count,
                                                            call->stream));
  if (self->is_marked) TRY(mark(communicator, call->number, true, call->stream));
  TRY(communicator->has_ended ? -INVALID_USAGE : -issue(self, call));
  return self->is_marked ? mark(communicator, call->number, false, call->stream) : 0;
}

// NCCL connects a direction in its first message, and blocks the host until the peer comes.
static bool would_connect(const struct nccl_launcher *self, const struct slice *slices) {
  for (int peer = 0; peer < self->communicator->size; peer++) {
    const bool *is_connected = self->is_connected[peer];
    if ((slices[peer].recv_bytes && !is_connected[0]) ||
        (slices[peer].send_bytes && !is_connected[1]))
      return true;
  }
  return false;
}

static enum launch_outcome launch_nccl(struct launcher *launcher, struct launch *call) {
  struct nccl_launcher *self = (struct nccl_launcher *)launcher;
  const struct slice *slices = call->slices ?: self->slices;
  bool posts = self->collective == SENDS_AND_RECVS;
  if (posts ? would_connect(self, slices) : !!call->slices) return DECLINED;
  struct term term = {call->number,
                      call->shared_counts ? call->shared_counts->fingerprint : self->fingerprint,
                      posts ? balance_of(self->communicator, slices) : 0};
  if (self->is_marked && !note_call(self->communicator, term)) return FAILED;
  int error;
  WITHOUT_GIL(error = issue_between_marks(self, call));
  return succeeds(self->communicator->queue, error) ? LAUNCHED : FAILED;
}

// A communicator of one direction never needs them.
static bool prepare_eager_times(Communicator *self) {
  struct times *times = self->queue->timer->times;
  if (!times || self->eager_times) return true;
  self->eager_times =
      new_eager_times(times, &self->marks->eager, &self->queue->status->abort, &self->has_ended);
  return self->eager_times;
}

static PyObject *communicator_launcher(Communicator *self, PyObject *arguments) {
  if (!prepare_eager_times(self)) return NULL;
  struct nccl_launcher launcher = {{launch_nccl}, .communicator = self};
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(arguments, "ipIniiiy#y#", &launcher.collective, &launcher.is_marked,
                        &launcher.fingerprint, &launcher.count, &launcher.type, &launcher.op,
                        &launcher.root, &launcher.slices, &bytes, &launcher.is_connected, &bytes))
    return NULL;
  PyObject *owner = PyTuple_Pack(2, self, arguments);
  PyObject *capsule = owner ? capsule_of_copy(&launcher, sizeof launcher, owner) : NULL;
  Py_XDECREF(owner);
  return capsule;
}

static PyObject *communicator_mark(Communicator *self, PyObject *arguments) {
  void *stream;
  long long number;
  int is_inside, error;
  uint32_t fingerprint;
  if (!PyArg_ParseTuple(arguments, "O&LIp", as_address, &stream, &number, &fingerprint,
                        &is_inside) ||
      (is_inside && !note_call(self, (struct term){number, fingerprint, 0})))
    return NULL;
  WITHOUT_GIL(error = mark(self, number, is_inside, stream));
  return succeeds(self->queue, error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *communicator_take_terms(Communicator *self, PyObject *Py_UNUSED(nothing)) {
  // Copied and emptied before the tuple is made, since a collection could let another thread call.
  PyObject *numbers = PyBytes_FromObject(self->numbers), *terms = PyBytes_FromObject(self->terms);
  if (numbers && terms) PyByteArray_Resize(self->numbers, 0), PyByteArray_Resize(self->terms, 0);
  return Py_BuildValue("NN", numbers, terms);
}

static bool find_functions(PyObject *find, struct nccl *table) {
  FOR_EACH_NCCL_FUNCTION(FIND_FUNCTION)
  return true;
}

static PyObject *communicator_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"queue", "find", "handle", "rank", "size", "marks", "counts", NULL};
  Communicator *self = (Communicator *)type->tp_alloc(type, 0);
  PyObject *queue, *find;
  if (self && PyArg_ParseTupleAndKeywords(none, keywords, "$O!OO&iiO&O&", names, &QueueType, &queue,
                                          &find, as_address, &self->handle, &self->rank,
                                          &self->size, as_address, &self->marks, as_address,
                                          &self->counts) &&
      find_functions(find, &self->nccl) && (self->terms = PyByteArray_FromStringAndSize(NULL, 0)) &&
      (self->numbers = PyByteArray_FromStringAndSize(NULL, 0))) {
    self->queue = (Queue *)Py_NewRef(queue);
    return (PyObject *)self;
  }
  Py_XDECREF(self);
  return NULL;
}

static int communicator_traverse(Communicator *self, visitproc visit, void *arg) {
  Py_VISIT(self->queue);
  return 0;
}

static void communicator_dealloc(Communicator *self) {
  PyObject_GC_UnTrack(self);
  free_eager_times(self->eager_times);
  Py_XDECREF(self->queue);
  Py_XDECREF(self->numbers);
  Py_XDECREF(self->terms);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject CommunicatorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Communicator",
    .tp_basicsize = sizeof(Communicator),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = communicator_new,
    .tp_traverse = (traverseproc)communicator_traverse,
    .tp_dealloc = (destructor)communicator_dealloc,
    .tp_methods =
        (PyMethodDef[]){{"launcher", (PyCFunction)communicator_launcher, METH_VARARGS, NULL},
                        {"mark", (PyCFunction)communicator_mark, METH_VARARGS, NULL},
                        {"take_terms", (PyCFunction)communicator_take_terms, METH_NOARGS, NULL},
                        {0}},
    .tp_members = (PyMemberDef[]){{"has_ended", T_BOOL, offsetof(Communicator, has_ended), 0, NULL},
                                  {0}},
};
