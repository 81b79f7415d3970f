// One call on operands that need no staging: read them, test their overlap, allocate the result,
// and hand them to the back end's launcher. Anything else goes to the slow path in slow_path.py,
// which either stages it or says what is wrong with it. So no error message lives here.
#define IMPORTS_NUMPY
#include "lists.h"
#include "operands.h"
#include "recorder.h"

struct torch torch;
struct names names;

// Longer lists take the slow path, which keeps the stack small.
enum { MOST_ARRAYS = 4096 };

// A call's inputs, or its outputs.
struct side {
  struct expectation *expected;
  int count;
  int64_t bytes;
};

typedef struct {
  PyObject_HEAD
  vectorcallfunc call;
  struct launcher *launcher;
  PyObject *health, *otherwise, *work_type;
  struct recorder recorder;
  struct device device;
  bool is_on_device;
  struct side inputs, outputs;
  // Otherwise each side has at most one array, which is passed as it is.
  int takes_lists;
  // Whether new results come as a tuple, and not as a list.
  int gives_tuple;
  int needs_out;
  // NULL, or a count of non-blocking calls that this one may have to follow.
  const int64_t *gate;
  // The constructor's arguments, from which all of the above borrow.
  PyObject *arguments;
} Dispatcher;

static bool read_side(Dispatcher *self, const struct side *side, PyObject *given,
                      struct operand *operands) {
  if (!self->takes_lists) return !side->count || read_operand(given, side->expected, operands);
  if (!PyTuple_CheckExact(given) || PyTuple_GET_SIZE(given) != side->count) return false;
  for (int k = 0; k < side->count; k++)
    if (!read_operand(PyTuple_GET_ITEM(given, k), &side->expected[k], &operands[k])) return false;
  return true;
}

static int count_tensors(const struct operand *operands, int count) {
  int tensors = 0;
  for (int k = 0; k < count; k++) tensors += !!operands[k].tensor;
  return tensors;
}

static bool mark_written(const struct operand *targets, int count) {
  for (int k = 0; k < count; k++) {
    if (!targets[k].tensor) continue;
    PyObject *tensors = PyTuple_Pack(1, targets[k].tensor);
    bool done = tensors && is_same(PyObject_CallOneArg(torch.increment_version, tensors), Py_None);
    Py_XDECREF(tensors);
    if (!done) return false;
  }
  return true;
}

static PyObject *new_results(Dispatcher *self, const struct operand *sources,
                             struct operand *targets) {
  const struct side *side = &self->outputs;
  if (!self->takes_lists)
    return side->count ? new_result(side->expected, sources, targets) : Py_NewRef(Py_None);
  PyObject *results = PyList_New(side->count);
  for (int k = 0; results && k < side->count; k++) {
    PyObject *result = new_result(&side->expected[k], &sources[k], &targets[k]);
    if (result) PyList_SET_ITEM(results, k, result);
    else Py_CLEAR(results);
  }
  if (results && self->gives_tuple) Py_SETREF(results, PyList_AsTuple(results));
  return results;
}

// Returns a new reference to `out` or to a new result, or NULL if the operands are not fit.
static PyObject *prepare(Dispatcher *self, PyObject *out, const struct operand *sources,
                         struct operand *targets, struct launch *call) {
  int inputs = self->inputs.count, given = out == Py_None ? 0 : self->outputs.count;
  if (self->gate && *self->gate) return NULL;
  if (out == Py_None ? self->needs_out
                     : !(read_side(self, &self->outputs, out, targets) &&
                         can_write(sources, self->inputs.expected, inputs, targets, given)))
    return NULL;
  int tensors = count_tensors(sources, inputs) + count_tensors(targets, given);
  call->of_torch = tensors, call->are_all_tensors = tensors == inputs + given;
  if (self->is_on_device && !find_stream(&self->device, tensors, &call->stream)) return NULL;
  if (out == Py_None) return new_results(self, sources, targets);
  return mark_written(targets, given) ? Py_NewRef(out) : NULL;
}

// A copy that the user cannot change while we use it.
static PyObject *as_tuple(PyObject *list) {
  return PyList_CheckExact(list) ? PyList_AsTuple(list) : Py_NewRef(list);
}

static PyObject *decline(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;  // Ctrl-C
  PyErr_Clear();
  Py_RETURN_NOTIMPLEMENTED;
}

// `x` has been read. Returns NotImplemented, having done nothing, for a call that the slow path
// must take. With a `request` to fill in, it only starts the call.
static PyObject *launch(Dispatcher *self, PyObject *x, PyObject *out, struct operand *sources,
                        struct operand *targets, int64_t number, PyObject **request) {
  bool is_async = request;
  struct launch call = {sources, targets, self->inputs.count, self->outputs.count, number,
                        .is_async = is_async};
  PyObject *result = prepare(self, out, sources, targets, &call);
  PyObject *written = !result ? NULL : is_async ? as_tuple(result) : Py_NewRef(out);
  if (!written) return Py_XDECREF(result), decline();
  call.owners[0] = x, call.owners[1] = written, call.owners[2] = Py_None;
  call.owned_bytes = self->inputs.bytes + (written == Py_None ? 0 : self->outputs.bytes);
  enum launch_outcome outcome = self->launcher->launch(self->launcher, &call);
  Py_DECREF(written);
  if (request) *request = call.request;
  if (outcome == LAUNCHED) return result;
  Py_DECREF(result);
  if (outcome == DECLINED) Py_RETURN_NOTIMPLEMENTED;
  if (!PyErr_Occurred() && is_same(PyObject_CallMethodNoArgs(self->health, names.check), Py_None))
    PyErr_SetString(PyExc_RuntimeError, "a part of the call could not be launched");
  return NULL;
}

// Tells the group of the pending exception, which stays pending.
static PyObject *interrupted(Dispatcher *self) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallMethodOneArg(self->health, names.interrupted, error));
  PyErr_Restore(type, error, traceback);
  return NULL;
}

// A call's arguments, with `x` and `out` as `launch` takes them.
struct given_call {
  PyObject *const *given;
  PyObject *x, *out;
  struct operand *sources, *targets;
};

// An ATTEMPT whose `x` does not fit is not recorded, and gives NotImplemented.
enum mode { RUN, START, ATTEMPT };

static PyObject *serve(Dispatcher *self, struct given_call call, enum mode mode) {
  bool fits = call.sources && call.x && call.out &&
              read_side(self, &self->inputs, call.x, call.sources);
  if (!fits) {
    PyObject *declined = decline();
    if (!declined || mode == ATTEMPT) return declined;
    Py_DECREF(declined);
  }
  if (!is_same(PyObject_GetAttr(self->health, names.refusal), Py_None) &&
      !is_same(PyObject_CallMethodNoArgs(self->health, names.check), Py_None))
    return NULL;
  int64_t number = record(&self->recorder, (PyFrameObject *)call.given[2]);
  if (!number) return interrupted(self);
  if (fits) {
    PyObject *request = NULL;
    PyObject *result = launch(self, call.x, call.out, call.sources, call.targets, number,
                              mode == START ? &request : NULL);
    if (result == call.out && self->takes_lists) Py_SETREF(result, Py_NewRef(call.given[1]));
    if (result && request)
      Py_SETREF(result, PyObject_CallFunctionObjArgs(self->work_type, request, result, NULL));
    Py_XDECREF(request);
    if (result != Py_NotImplemented) return result ? result : interrupted(self);
    Py_DECREF(result);
  }
  PyObject *arguments[] = {call.given[0], call.given[1], mode == START ? Py_True : Py_False};
  return PyObject_Vectorcall(self->otherwise, arguments, 3, NULL);
}

static PyObject *serve_lists(Dispatcher *self, PyObject *const *given, enum mode mode) {
  int inputs = self->inputs.count, count = inputs + self->outputs.count;
  struct operand *operands = count <= MOST_ARRAYS ? PyMem_New(struct operand, count) : NULL;
  struct given_call call = {given, as_tuple(given[0]), as_tuple(given[1]), operands,
                         operands ? operands + inputs : NULL};
  PyObject *result = serve(self, call, mode);
  PyMem_Free(operands);
  Py_XDECREF(call.x);
  Py_XDECREF(call.out);
  return result;
}

static PyObject *serve_any(Dispatcher *self, PyObject *const *given, Py_ssize_t count,
                           enum mode mode) {
  if (count != 3 || !PyFrame_Check(given[2]))
    return PyErr_Format(PyExc_TypeError, "a dispatcher takes x, out and the caller's frame");
  if (self->takes_lists) return serve_lists(self, given, mode);
  struct operand source, target;
  source.address = target.address = NULL, source.shift_count = target.shift_count = 0;
  source.copy_count = target.copy_count = 0;
  PyObject *out = self->outputs.count ? given[1] : Py_None;
  return serve(self, (struct given_call){given, given[0], out, &source, &target}, mode);
}

static PyObject *dispatch(Dispatcher *self, PyObject *const *given, size_t count,
                          PyObject *keywords) {
  return serve_any(self, given, keywords ? 0 : PyVectorcall_NARGS(count), RUN);
}

static PyObject *attempt(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return serve_any(self, given, count, ATTEMPT);
}

static PyObject *start(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return serve_any(self, given, count, START);
}

// `arrays` holds a shape, a type, and None or an in-place offset, for each.
static bool parse_side(PyObject *arrays, struct expectation common, struct side *side) {
  if (!(side->expected = PyMem_New(struct expectation, PyTuple_GET_SIZE(arrays)))) {
    PyErr_NoMemory();
    return false;
  }
  while (side->count < PyTuple_GET_SIZE(arrays)) {
    struct expectation array = common;
    PyObject *offset;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(arrays, side->count), "O!O!O", &PyTuple_Type,
                          &array.shape, &PyArrayDescr_Type, &array.dtype, &offset))
      return false;
    array.in_place_offset = offset == Py_None ? INT64_MAX : PyLong_AsLongLong(offset);
    array.bytes = array.dtype->elsize;
    for (int axis = 0; axis < PyTuple_GET_SIZE(array.shape); axis++)
      array.bytes *= PyLong_AsLongLong(PyTuple_GET_ITEM(array.shape, axis));
    side->expected[side->count++] = array, side->bytes += array.bytes;
  }
  return !PyErr_Occurred();
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *positional, PyObject *keywords) {
  static char *parameters[] = {
      "launcher", "follows_device_offsets", "health", "recorder", "otherwise", "window_type",
      "device", "inputs", "outputs", "takes_lists", "gives_tuple", "needs_out", "work_type",
      "gate", "owner", NULL};
  Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  PyObject *recorder, *hooks, *inputs, *outputs, *owner;
  struct expectation read = {0};
  int follows_device_offsets;
  if (!PyArg_ParseTupleAndKeywords(
          positional, keywords, "$O&pOOOO!OO!O!pppOO&O", parameters, as_launcher, &self->launcher,
          &follows_device_offsets, &self->health, &recorder, &self->otherwise, &PyType_Type,
          &read.window_type, &hooks, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
          &self->takes_lists, &self->gives_tuple, &self->needs_out, &self->work_type, as_address,
          &self->gate, &owner)) {
    Py_DECREF(self);
    return NULL;
  }
  self->call = (vectorcallfunc)dispatch, self->is_on_device = hooks != Py_None;
  read.device = self->is_on_device ? &self->device : NULL;
  read.most_shifts = follows_device_offsets ? MAX_SHIFTS : 0;
  struct expectation written = read;
  written.is_written = true;
  if (!(self->arguments = PyDict_Values(keywords)) || !parse_recorder(recorder, &self->recorder) ||
      !parse_side(inputs, read, &self->inputs) || !parse_side(outputs, written, &self->outputs) ||
      (self->is_on_device && !parse_device(hooks, &self->device)))
    Py_CLEAR(self);
  return (PyObject *)self;
}

// A group's failure holds a traceback, and so may lead back to its plans.
static int dispatcher_traverse(Dispatcher *self, visitproc visit, void *arg) {
  Py_VISIT(self->arguments);
  return 0;
}

static void dispatcher_dealloc(Dispatcher *self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->arguments);
  for (int k = 0; k < self->outputs.count; k++)
    Py_XDECREF(self->outputs.expected[k].tensor_options);
  PyMem_Free(self->inputs.expected);
  PyMem_Free(self->outputs.expected);
  Py_TYPE(self)->tp_free(self);
}

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dispatcher.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_methods = (PyMethodDef[]){{"attempt", (PyCFunction)(void *)attempt, METH_FASTCALL, NULL},
                                  {"start", (PyCFunction)(void *)start, METH_FASTCALL, NULL},
                                  {0}},
    .tp_traverse = (traverseproc)dispatcher_traverse,
    .tp_dealloc = (destructor)dispatcher_dealloc,
};

static PyObject *introduce_torch(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct torch hooks;
  PyObject *capsule;
  if (!PyArg_ParseTuple(arguments, "OO!O!OOOOO", &capsule, &PyType_Type, &hooks.tensor_type,
                        &PyType_Type, &hooks.parameter_type, &hooks.numpy_dtype,
                        &hooks.empty_like, &hooks.empty_strided, &hooks.increment_version,
                        &hooks.is_grad_enabled))
    return NULL;
  // Any other form of the interface leaves tensors to the slow path.
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) Py_RETURN_NONE;
  hooks.api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (hooks.api->major_version == 1 && hooks.api->describe) {
    Py_INCREF(arguments);  // for good, as PyTorch is never unloaded
    torch = hooks;
  }
  Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit_dispatcher(void) {
  static PyMethodDef functions[] = {{"introduce_torch", introduce_torch, METH_VARARGS, NULL},
                                    {"in_parts", in_parts, METH_O, NULL},
                                    {"packing", packing, METH_VARARGS, NULL},
                                    {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "dispatcher", .m_size = -1,
                                   .m_methods = functions};
  if (PyArray_ImportNumPyAPI() < 0) return NULL;
#define INTERN_NAME(name) \
  if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
  FOR_EACH_NAME(INTERN_NAME)
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddType(module, &DispatcherType) < 0) Py_CLEAR(module);
  return module;
}
