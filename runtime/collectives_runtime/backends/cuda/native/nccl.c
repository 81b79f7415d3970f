#include "nccl.h"

#include <structmember.h>

enum { BYTES = 1, INVALID_USAGE = 5 };

// As Collective in nccl/communicator.py.
enum collective { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SENDS_AND_RECVS };

static int launch_mark(Communicator *self, int64_t number, uint64_t fingerprint,
                       struct status *compares, void *stream) {
  const Device *device = self->queue->device;
  void *parameters[] = {&self->marks, &self->counts, &number, &fingerprint, &compares};
  return device->driver.cuLaunchKernel(device->mark, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL);
}

static int mark(Communicator *self, int64_t number, bool is_inside, void *stream) {
  Device *device = self->queue->device;
  uint64_t capture;
  TRY(find_capture(device, stream, &capture));
  // A stream's own write is cheaper, but every replay would write the same word, and look stuck.
  if (capture) return launch_mark(self, number, 0, NULL, stream);
  return device->driver.cuStreamWriteValue32(stream, &self->marks->eager,
                                             (uint32_t)number << 1 | is_inside, 0);
}

int launch_on_nccl(Communicator *self, bool is_send, const struct message *message, void *stream) {
  const struct nccl *nccl = &self->nccl;
  int64_t number = message->request->number;
  if (self->has_ended) return -INVALID_USAGE;
  TRY(launch_mark(self, number, message->fingerprint, NULL, stream));
  TRY(-nccl->ncclGroupStart());
  void *header = is_send ? &self->counts->fingerprint : &self->marks->heard;
  __auto_type post = is_send ? nccl->ncclSend : nccl->ncclRecv;
  int error = post(header, sizeof(uint64_t), BYTES, is_send, self->handle, stream);
  if (!error && message->bytes)
    error = post(message->data, message->bytes, BYTES, is_send, self->handle, stream);
  int at_end = nccl->ncclGroupEnd();
  TRY(-(error ?: at_end));
  return launch_mark(self, number, message->fingerprint, self->queue->status, stream);
}

struct nccl_launcher {
  struct launcher launcher;
  Communicator *communicator;
  int collective, is_marked;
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
  if (self->collective == SENDS_AND_RECVS ? would_connect(self, call->slices ?: self->slices)
                                          : !!call->slices)
    return DECLINED;
  int error;
  WITHOUT_GIL(error = issue_between_marks(self, call));
  return succeeds(self->communicator->queue, error) ? LAUNCHED : FAILED;
}

static PyObject *communicator_launcher(Communicator *self, PyObject *arguments) {
  struct nccl_launcher launcher = {{launch_nccl}, .communicator = self};
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(arguments, "ipniiiy#y#", &launcher.collective, &launcher.is_marked,
                        &launcher.count, &launcher.type, &launcher.op, &launcher.root,
                        &launcher.slices, &bytes, &launcher.is_connected, &bytes))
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
  if (!PyArg_ParseTuple(arguments, "O&Lp", as_address, &stream, &number, &is_inside)) return NULL;
  WITHOUT_GIL(error = mark(self, number, is_inside, stream));
  return succeeds(self->queue, error) ? Py_NewRef(Py_None) : NULL;
}

static bool find_functions(PyObject *find, struct nccl *table) {
  FOR_EACH_NCCL_FUNCTION(FIND_FUNCTION)
  return true;
}

static PyObject *communicator_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"queue", "find", "handle", "size", "marks", "counts", NULL};
  Communicator *self = (Communicator *)type->tp_alloc(type, 0);
  PyObject *queue, *find;
  if (self && PyArg_ParseTupleAndKeywords(none, keywords, "$O!OO&iO&O&", names, &QueueType, &queue,
                                          &find, as_address, &self->handle, &self->size, as_address,
                                          &self->marks, as_address, &self->counts) &&
      find_functions(find, &self->nccl)) {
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
  Py_XDECREF(self->queue);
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
                        {0}},
    .tp_members = (PyMemberDef[]){{"has_ended", T_BOOL, offsetof(Communicator, has_ended), 0, NULL},
                                  {0}},
};
