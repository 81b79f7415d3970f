#define PY_SSIZE_T_CLEAN
#include "transfers.h"

#include "host_copies.h"
#include "links.h"

typedef struct {
  PyObject_HEAD
  struct launcher launcher;
  // Only the thread that has claimed its directions uses it.
  struct batch batch;
  // Python's `wait(transfers)`, and `fail(differing_peer)`, which always raises.
  PyObject *wait, *fail;
  // The constructor's arguments, from which all of the above borrow.
  PyObject *arguments;
} Transfers;

static struct end *end_of(const struct batch *batch, int k) {
  return &batch->links.ends[batch->messages[k].peer][batch->messages[k].is_send];
}

static void set_busy(const struct batch *batch, bool is_busy) {
  for (int k = 0; k < batch->count; k++) end_of(batch, k)->is_busy = is_busy;
}

static bool fail(Transfers *self, int differing_peer) {
  Py_XDECREF(PyObject_CallFunction(self->fail, "i", differing_peer));
  return false;
}

// The GIL guards `is_busy`. Like the next, it returns true, or false with an exception set.
static bool claim(Transfers *self) {
  for (int k = 0; k < self->batch.count; k++)
    if (end_of(&self->batch, k)->is_busy) return fail(self, -1);
  set_busy(&self->batch, true);
  return true;
}

static bool run_claimed(Transfers *self) {
  struct batch *batch = &self->batch;
  bool is_over;
  Py_BEGIN_ALLOW_THREADS
  is_over = move_while_awake(batch);
  Py_END_ALLOW_THREADS
  if (!is_over) {
    PyObject *result = PyObject_CallOneArg(self->wait, (PyObject *)self);
    is_over = result;
    Py_XDECREF(result);
  }
  set_busy(batch, false);
  return is_over && (batch->differing_peer < 0 || fail(self, batch->differing_peer));
}

static enum launch_outcome launch(struct launcher *launcher, struct launch *call) {
  const struct operand *x = call->x, *out = call->out;
  Transfers *self = (Transfers *)((char *)launcher - offsetof(Transfers, launcher));
  struct batch *batch = &self->batch;
  if (!claim(self)) return FAILED;
  make_copies(call->x, call->x_count);
  for (int k = 0; k < batch->count; k++) {
    const struct operand *array = batch->messages[k].is_send ? x++ : out++;
    batch->progress[k] = (struct progress){.data = array->address};
  }
  if (!run_claimed(self)) return FAILED;
  make_copies(call->out, call->out_count);
  return LAUNCHED;
}

static PyObject *transfers_run(Transfers *self, PyObject *addresses) {
  struct batch *batch = &self->batch;
  if (PyTuple_GET_SIZE(addresses) != batch->count)
    return PyErr_Format(PyExc_TypeError, "expected %d addresses", batch->count);
  if (!claim(self)) return NULL;
  for (int k = 0; k < batch->count; k++) {
    char *address = PyLong_AsVoidPtr(PyTuple_GET_ITEM(addresses, k));
    batch->progress[k] = (struct progress){.data = address};
  }
  return run_claimed(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *transfers_doze(Transfers *self, PyObject *Py_UNUSED(nothing)) {
  bool is_over;
  Py_BEGIN_ALLOW_THREADS
  is_over = move_or_doze(&self->batch);
  Py_END_ALLOW_THREADS
  return PyBool_FromLong(is_over);
}

static PyObject *transfers_awaited(Transfers *self, PyObject *Py_UNUSED(nothing)) {
  PyObject *peers = PyList_New(0);
  for (int k = 0; peers && k < self->batch.count; k++) {
    if (self->batch.progress[k].is_done) continue;
    PyObject *peer = PyLong_FromLong(self->batch.messages[k].peer);
    if (!peer || PyList_Append(peers, peer)) Py_CLEAR(peers);
    Py_XDECREF(peer);
  }
  return peers;
}

static PyObject *transfers_launcher(Transfers *self, PyObject *Py_UNUSED(nothing)) {
  return launcher_capsule(&self->launcher, (PyObject *)self);
}

static PyObject *transfers_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"position", "slot_bytes", "segments", "ends", "messages",
                          "wait",     "fail",       "owner",    NULL};
  Transfers *self = (Transfers *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  struct batch *batch = &self->batch;
  struct links *links = &batch->links;
  Py_ssize_t table_bytes;
  PyObject *owner;
  if (PyArg_ParseTupleAndKeywords(args, keywords, "$inO&O&y#OOO", names, &links->position,
                                  &links->slot_bytes, as_address, &links->segments, as_address,
                                  &links->ends, &batch->messages, &table_bytes, &self->wait,
                                  &self->fail, &owner) &&
      (self->arguments = PyDict_Values(keywords))) {
    self->launcher.launch = launch, batch->differing_peer = -1;
    batch->count = table_bytes / sizeof(struct message);
    if ((batch->progress = PyMem_New(struct progress, batch->count))) return (PyObject *)self;
    PyErr_NoMemory();
  }
  Py_DECREF(self);
  return NULL;
}

static void transfers_dealloc(Transfers *self) {
  Py_XDECREF(self->arguments);
  PyMem_Free(self->batch.progress);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef transfers_methods[] = {
    {"run", (PyCFunction)transfers_run, METH_VARARGS, "Run on arrays at these addresses."},
    {"launcher", (PyCFunction)transfers_launcher, METH_NOARGS, "For the dispatcher."},
    {"doze", (PyCFunction)transfers_doze, METH_NOARGS, "Only within `wait`."},
    {"awaited", (PyCFunction)transfers_awaited, METH_NOARGS, "Only within `wait`."},
    {0},
};

PyTypeObject TransfersType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shared_memory_kernels.Transfers",
    .tp_basicsize = sizeof(Transfers),
    .tp_new = transfers_new,
    .tp_dealloc = (destructor)transfers_dealloc,
    .tp_methods = transfers_methods,
};
