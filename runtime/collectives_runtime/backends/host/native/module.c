// The protocols as a Python module. Only this back end uses it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "launcher.h"
#include "links.h"
#include "protocols.h"
#include "transfers.h"

// One rank's end of a group's shared memory.
typedef struct {
  PyObject_HEAD
  struct group group;
  // The bytes of `group.segments`, and whatever keeps those segments mapped. NULL when closed.
  PyObject *memory;
  // Python's `wait(channel, out)`, and `fail(is_mismatch, *difference_in_rows)`, which raises.
  PyObject *wait, *fail;
  // Set while a call runs without the GIL.
  PyThreadState *thread;
  bool is_busy;
  // That call's output, if peers may write to it.
  char *exposed;
} Channel;

// One collective, ready to run on a channel.
typedef struct {
  PyObject_HEAD
  struct launcher launcher;
  struct call call;
  Channel *channel;
  PyObject *routes;
} Collective;

static PyTypeObject ChannelType;

static bool wait_in_python(struct group *group) {
  Channel *self = (Channel *)((char *)group - offsetof(Channel, group));
  PyEval_RestoreThread(self->thread);
  PyObject *result =
      PyObject_CallFunction(self->wait, "ON", self, PyLong_FromVoidPtr(self->exposed));
  bool arrived = result != NULL;
  Py_XDECREF(result);
  self->thread = PyEval_SaveThread();
  return arrived;
}

// Runs `call` without the GIL. Returns true, or false with an exception set.
static bool run_on_channel(Channel *self, const struct call *call, char *x, char *out) {
  enum outcome outcome = GAVE_UP;
  if (self->memory && !self->is_busy) {
    // Our own reference, so that nothing is unmapped under us if another thread closes the group.
    PyObject *memory = Py_NewRef(self->memory), *table = PyTuple_GET_ITEM(memory, 0);
    struct group *group = &self->group;
    group->segments = (const uintptr_t *)PyBytes_AS_STRING(table);
    group->segment_count = PyBytes_GET_SIZE(table) / sizeof(uintptr_t) / (1 + group->size);
    self->is_busy = true, self->exposed = out && peers_may_write(call) ? out : NULL;
    self->thread = PyEval_SaveThread();
    outcome = call->kernel || call->routes
                  ? run_call(group, call, x, out)
                  : enter(group, (struct greeting){.fingerprint = call->fingerprint});
    PyEval_RestoreThread(self->thread);
    self->is_busy = false;
    Py_DECREF(memory);
  }
  if (outcome == COUNTS_DIFFER)
    Py_XDECREF(PyObject_CallFunction(self->fail, "Oinn", Py_False, self->group.difference.sender,
                                     self->group.difference.sent_bytes / call->row_bytes,
                                     self->group.difference.due_bytes / call->row_bytes));
  else if (outcome != DONE && !PyErr_Occurred())
    Py_XDECREF(PyObject_CallOneArg(self->fail, outcome == MISMATCH ? Py_True : Py_False));
  return outcome == DONE;
}

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"size", "position", "cell_bytes", "wait", "fail", NULL};
  struct group group = {.step = FIRST_STEP, .wait_patiently = wait_in_python};
  PyObject *wait, *fail;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "iinOO", names, &group.size, &group.position,
                                   &group.cell_bytes, &wait, &fail))
    return NULL;
  Channel *self = (Channel *)type->tp_alloc(type, 0);
  if (self) self->group = group, self->wait = Py_NewRef(wait), self->fail = Py_NewRef(fail);
  return (PyObject *)self;
}

static void channel_dealloc(Channel *self) {
  Py_XDECREF(self->memory);
  Py_DECREF(self->wait);
  Py_DECREF(self->fail);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *channel_use(Channel *self, PyObject *args) {
  PyObject *table, *owner;
  if (!PyArg_ParseTuple(args, "SO", &table, &owner)) return NULL;
  Py_XSETREF(self->memory, Py_NewRef(args));
  Py_RETURN_NONE;
}

static PyObject *channel_close(Channel *self, PyObject *Py_UNUSED(nothing)) {
  Py_CLEAR(self->memory);
  Py_RETURN_NONE;
}

static PyObject *channel_agree(Channel *self, PyObject *fingerprint) {
  struct call call = {.fingerprint = PyLong_AsUnsignedLongMask(fingerprint)};
  if (PyErr_Occurred() || !run_on_channel(self, &call, NULL, NULL)) return NULL;
  Py_RETURN_NONE;
}

static PyObject *channel_doze(Channel *self, PyObject *Py_UNUSED(nothing)) {
  PyThreadState *thread = PyEval_SaveThread();
  bool arrived = doze(&self->group);
  PyEval_RestoreThread(thread);
  return PyBool_FromLong(arrived);
}

static PyObject *channel_has_arrived(Channel *self, PyObject *position) {
  int rank = PyLong_AsLong(position);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(has_arrived(&self->group, rank));
}

static PyMethodDef channel_methods[] = {
    {"use", (PyCFunction)channel_use, METH_VARARGS, "Take a table of segments, and their owner."},
    {"close", (PyCFunction)channel_close, METH_NOARGS, "Let go of the segments."},
    {"agree", (PyCFunction)channel_agree, METH_O, "Meet, and compare a fingerprint."},
    {"doze", (PyCFunction)channel_doze, METH_NOARGS, "Only within `wait`."},
    {"has_arrived", (PyCFunction)channel_has_arrived, METH_O, "Only within `wait`."},
    {0},
};

static PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shared_memory_kernels.Channel",
    .tp_basicsize = sizeof(Channel),
    .tp_new = channel_new,
    .tp_dealloc = (destructor)channel_dealloc,
    .tp_methods = channel_methods,
};

static void follow_slices(const struct launch *launch, struct call *call, struct route *routes) {
  const struct shared_counts *shared = launch->shared_counts;
  call->routes = routes, call->piece_bytes = shared ? shared->longest : 0;
  if (shared) call->fingerprint = shared->fingerprint;
  size_t source_start = shared && call->scatters ? shared->own_start : 0;
  call->x_bytes = launch->x->end - launch->x->address;
  call->out_bytes = launch->out->end - launch->out->address;
  for (int rank = 0; rank < launch->slice_count; rank++) {
    struct slice slice = launch->slices[rank];
    routes[rank].incoming = (struct transfer){source_start, slice.recv_start, slice.recv_bytes};
    routes[rank].outgoing = (struct transfer){slice.send_start, 0, slice.send_bytes};
    if ((size_t)slice.send_bytes > call->piece_bytes) call->piece_bytes = slice.send_bytes;
  }
}

static enum launch_outcome launch(struct launcher *launcher, struct launch *launch) {
  Collective *self = (Collective *)((char *)launcher - offsetof(Collective, launcher));
  struct call call = self->call;
  struct route routes[launch->slice_count + 1];
  if (launch->slices) follow_slices(launch, &call, routes);
  bool is_done = run_on_channel(self->channel, &call, launch->x->address, launch->out->address);
  return is_done ? LAUNCHED : FAILED;
}

static PyObject *collective_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  static char *names[] = {"channel",  "fingerprint", "x_bytes", "out_bytes", "piece_bytes",
                          "scatters", "kernel",      "root",    "routes",    "clears",
                          "row_bytes", "vectors",    NULL};
  struct call call = {.root = EVERY_RANK};
  PyObject *channel, *routes = NULL;
  int scatters, clears = 0, vectors = BASELINE;
  const char *kernel = NULL;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!Innnp|siSpni", names, &ChannelType, &channel,
                                   &call.fingerprint, &call.x_bytes, &call.out_bytes,
                                   &call.piece_bytes, &scatters, &kernel, &call.root, &routes,
                                   &clears, &call.row_bytes, &vectors))
    return NULL;
  call.scatters = scatters, call.clears = clears, call.is_ragged = call.row_bytes;
  if (routes) call.routes = (const struct route *)PyBytes_AS_STRING(routes);
  if (kernel && !(call.kernel = find_kernel(kernel, vectors)))
    return PyErr_Format(PyExc_LookupError, "there is no kernel %s", kernel);

  Collective *self = (Collective *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->launcher.launch = launch, self->call = call;
  self->channel = (Channel *)Py_NewRef(channel);
  self->routes = Py_XNewRef(routes);
  return (PyObject *)self;
}

static void collective_dealloc(Collective *self) {
  Py_DECREF(self->channel);
  Py_XDECREF(self->routes);
  Py_TYPE(self)->tp_free(self);
}

// None stands for no bytes.
static bool find_bytes(PyObject *object, int flags, size_t bytes, char **data) {
  PyArrayObject *array = (PyArrayObject *)object;
  if (object == Py_None) return *data = NULL, !bytes;
  if (!PyArray_CheckExact(object)) return false;
  *data = PyArray_BYTES(array);
  return PyArray_CHKFLAGS(array, flags | NPY_ARRAY_C_CONTIGUOUS) &&
         (size_t)PyArray_NBYTES(array) == bytes;
}

static PyObject *collective_run(Collective *self, PyObject *args) {
  const struct call *call = &self->call;
  PyObject *x, *out;
  char *source, *target;
  if (!PyArg_ParseTuple(args, "OO", &x, &out)) return NULL;
  if (!find_bytes(x, 0, call->x_bytes, &source) ||
      !find_bytes(out, NPY_ARRAY_WRITEABLE, call->out_bytes, &target))
    return PyErr_Format(PyExc_TypeError, "expected dense arrays of %zu and %zu bytes",
                        call->x_bytes, call->out_bytes);
  if (!run_on_channel(self->channel, call, source, target)) return NULL;
  Py_RETURN_NONE;
}

static PyObject *collective_launcher(Collective *self, PyObject *Py_UNUSED(nothing)) {
  return launcher_capsule(&self->launcher, (PyObject *)self);
}

static PyMethodDef collective_methods[] = {
    {"run", (PyCFunction)collective_run, METH_VARARGS, "Run on arrays that have been checked."},
    {"launcher", (PyCFunction)collective_launcher, METH_NOARGS, "For the dispatcher."},
    {0},
};

static PyTypeObject CollectiveType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shared_memory_kernels.Collective",
    .tp_basicsize = sizeof(Collective),
    .tp_new = collective_new,
    .tp_dealloc = (destructor)collective_dealloc,
    .tp_methods = collective_methods,
};

PyMODINIT_FUNC PyInit_shared_memory_kernels(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shared_memory_kernels",
                                   .m_size = -1};
  if (PyArray_ImportNumPyAPI() < 0) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &ChannelType) < 0 ||
                 PyModule_AddType(module, &CollectiveType) < 0 ||
                 add_transfer_types(module) < 0 ||
                 PyModule_AddIntMacro(module, LINE_BYTES) < 0 ||
                 PyModule_AddIntMacro(module, RING_SLOTS) < 0 ||
                 PyModule_AddIntConstant(module, "WIDEST_VECTORS", widest_vectors()) < 0 ||
                 PyModule_AddIntConstant(module, "HEADER_BYTES", sizeof(struct header)) < 0))
    Py_CLEAR(module);
  return module;
}
