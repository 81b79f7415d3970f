// One call: read its operands, test their overlap, allocate the result and any stand-ins, and hand
// them to the back end's launcher. Anything else goes to the slow path in slow_path.py, which
// either stages it or says what is wrong with it. So no error message lives here.
#define IMPORTS_NUMPY
#include "counts.h"
#include "in_lane.h"
#include "lists.h"
#include "recorder.h"
#include "stand_ins.h"

struct torch torch;
struct names names;

// Longer lists, and the counts of larger groups, take the slow path, which keeps the stack small.
enum { MOST_ARRAYS = 4096, MOST_COUNTS = 1024 };

// A call's inputs, or its outputs.
struct side {
  struct expectation *expected;
  int count;
  int64_t bytes;
  // For each of them.
  PyObject **tensor_options;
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
  // Whether the call leaves parts of `out` as they are, so that nothing can stand in for it.
  int keeps_out;
  int starts_natively;
  // Of an exchange: the peer and the tag of each message.
  const int64_t (*addressees)[2];
  struct counted_form form;
  // NULL, or a count of non-blocking calls that this one may have to follow.
  const int64_t *gate;
  // The constructor's arguments, from which all of the above borrow.
  PyObject *arguments;
} Dispatcher;

// A call on its way to the launcher.
struct call {
  // As the user gave them.
  PyObject *given_x, *given_out;
  // The same, with tuples for lists, which the user cannot change while we use them.
  PyObject *x, *out;
  PyFrameObject *caller;
  bool is_async;
  // If its operands do not fit, an attempt is not recorded, and gives NotImplemented.
  bool is_attempt;
  const struct side *inputs, *outputs;
  struct operand *sources, *targets;
  struct findings findings;
  // All NULL, unless the call has counts of its own.
  PyObject *counts;
  const struct slice *slices;
  const struct shared_counts *shared_counts;
};

static bool read_side(Dispatcher *self, const struct side *side, PyObject *given,
                      struct operand *operands, struct findings *findings) {
  if (!self->takes_lists)
    return !side->count || read_operand(given, side->expected, operands, findings);
  if (!PyTuple_CheckExact(given) || PyTuple_GET_SIZE(given) != side->count) return false;
  for (int k = 0; k < side->count; k++)
    if (!read_operand(PyTuple_GET_ITEM(given, k), &side->expected[k], &operands[k], findings))
      return false;
  return true;
}

static bool read_operands(Dispatcher *self, struct call *call) {
  return call->sources && call->x && call->out &&
         read_side(self, call->inputs, call->x, call->sources, &call->findings) &&
         (call->out == Py_None
              ? !self->needs_out
              : read_side(self, call->outputs, call->out, call->targets, &call->findings));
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

static PyObject *new_results(Dispatcher *self, const struct call *call) {
  const struct side *side = call->outputs;
  if (!self->takes_lists)
    return side->count ? new_result(side->expected, call->sources, call->targets)
                       : Py_NewRef(Py_None);
  PyObject *results = PyList_New(side->count);
  for (int k = 0; results && k < side->count; k++) {
    PyObject *result = new_result(&side->expected[k], &call->sources[k], &call->targets[k]);
    if (result) PyList_SET_ITEM(results, k, result);
    else Py_CLEAR(results);
  }
  if (results && self->gives_tuple) Py_SETREF(results, PyList_AsTuple(results));
  return results;
}

// Gives a tuple of them, or NULL if the call cannot have them.
static PyObject *stand_ins_for(Dispatcher *self, struct call *call, int given, int64_t *bytes) {
  struct findings *found = &call->findings;
  // CuPy's pool keeps the order of CuPy's stream, and such a call runs on PyTorch's.
  if (self->is_on_device && found->tensors && found->has_arrays) return NULL;
  for (int k = 0; k < given; k++)
    if (self->keeps_out && call->targets[k].copy_count) return NULL;
  if (repeats_an_output(found->stand_ins, call->targets, given) ||
      (self->recorder.is_transfer && !shield_inputs(call->sources, call->inputs->expected,
                                                    call->inputs->count, &found->stand_ins)))
    return NULL;
  return allocate_stand_ins(found->stand_ins, bytes);
}

// Returns a new reference to `out` or to a new result, or NULL if the operands are not fit.
static PyObject *prepare(Dispatcher *self, struct call *call, struct launch *launch) {
  int given = call->out == Py_None ? 0 : call->outputs->count;
  if (self->gate && *self->gate) return NULL;
  launch->of_torch = call->findings.tensors, launch->are_all_tensors = !call->findings.has_arrays;
  if (self->is_on_device && !find_stream(&self->device, launch->of_torch, &launch->stream))
    return NULL;
  if (call->findings.stand_ins) {
    PyObject *arrays = stand_ins_for(self, call, given, &launch->owned_bytes);
    if (!arrays) return NULL;
    Py_SETREF(launch->owners[2], arrays);
  }
  if (call->out == Py_None) return new_results(self, call);
  bool is_fit = can_write(call->sources, call->inputs->expected, call->inputs->count,
                          call->targets, given);
  is_fit = is_fit && (call->findings.is_flat || mark_written(call->targets, given));
  return is_fit ? Py_NewRef(call->out) : NULL;
}

static PyObject *as_tuple(PyObject *list) {
  return PyList_CheckExact(list) ? PyList_AsTuple(list) : Py_NewRef(list);
}

static PyObject *decline(void) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;  // Ctrl-C
  PyErr_Clear();
  Py_RETURN_NOTIMPLEMENTED;
}

// Returns what the user gets; or NotImplemented, having done nothing.
static PyObject *launch(Dispatcher *self, struct call *call, PyObject *entry, int64_t number) {
  struct launch launch = {
      call->sources, call->targets, call->inputs->count, call->outputs->count, number, entry,
      call->slices, call->slices ? self->form.size : 0, call->shared_counts,
      .owners = {call->x, NULL, Py_NewRef(Py_None)}, .is_async = call->is_async};
  PyObject *result = prepare(self, call, &launch);
  PyObject *written = !result ? NULL : call->is_async ? as_tuple(result) : Py_NewRef(call->out);
  enum launch_outcome outcome = DECLINED;
  if ((launch.owners[1] = written)) {
    launch.owned_bytes += call->inputs->bytes + (written == Py_None ? 0 : call->outputs->bytes);
    outcome = self->launcher->launch(self->launcher, &launch);
    Py_DECREF(written);
  }
  Py_DECREF(launch.owners[2]);
  if (outcome == LAUNCHED) {
    if (result == call->out && self->takes_lists) Py_SETREF(result, Py_NewRef(call->given_out));
    if (launch.request) {
      PyObject *arguments[] = {launch.request, result};
      Py_SETREF(result, PyObject_Vectorcall(self->work_type, arguments, 2, NULL));
      Py_DECREF(launch.request);
    }
    return result;
  }
  Py_XDECREF(result);
  Py_XDECREF(launch.request);
  if (outcome == DECLINED) return decline();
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

// A call that has been recorded, and not launched.
static PyObject *hand_over(Dispatcher *self, const struct call *call) {
  if (!call->counts && !call->findings.is_flat) {
    PyObject *arguments[] = {call->given_x, call->given_out, call->is_async ? Py_True : Py_False};
    return PyObject_Vectorcall(self->otherwise, arguments, 3, NULL);
  }
  // This plan's slow path has other counts or shapes, so the caller must find one for these.
  PyObject *recorder = PyObject_GetAttr(self->health, names.recorder);
  bool done = recorder && is_same(PyObject_CallMethodNoArgs(recorder, names.retract), Py_None);
  Py_XDECREF(recorder);
  return done ? Py_NewRef(Py_NotImplemented) : NULL;
}

static PyObject *record_and_launch(Dispatcher *self, struct call *call) {
  bool fits = (self->starts_natively || !call->is_async) && read_operands(self, call);
  if (!fits) {
    PyObject *declined = decline();
    if (!declined || call->is_attempt) return declined;
    Py_DECREF(declined);
  }
  if (!is_same(PyObject_GetAttr(self->health, names.refusal), Py_None) &&
      !is_same(PyObject_CallMethodNoArgs(self->health, names.check), Py_None))
    return NULL;
  int64_t number, bytes = call->counts ? call->inputs->bytes : self->recorder.bytes;
  PyObject *entry = record(&self->recorder, call->caller, call->counts, bytes, &number);
  if (!entry) return interrupted(self);
  PyObject *result = fits ? launch(self, call, entry, number) : Py_NewRef(Py_NotImplemented);
  Py_DECREF(entry);
  if (result != Py_NotImplemented) return result ? result : interrupted(self);
  Py_DECREF(result);
  return hand_over(self, call);
}

static void clear(struct operand *operand) {
  operand->address = operand->end = NULL, operand->tensor = operand->whole_shape = NULL;
  operand->shift_count = operand->copy_count = 0;
}

static PyObject *serve(Dispatcher *self, struct call *call) {
  enum { MOST_ON_STACK = 8 };
  struct operand few[MOST_ON_STACK], *operands = few;
  int inputs = call->inputs->count ?: 1, count = inputs + (call->outputs->count ?: 1);
  if (count > MOST_ON_STACK)
    operands = count <= MOST_ARRAYS ? PyMem_New(struct operand, count) : NULL;
  if (operands) clear(call->sources = operands), clear(call->targets = operands + inputs);
  if (self->takes_lists) {
    call->x = as_tuple(call->given_x), call->out = as_tuple(call->given_out);
  } else {
    call->x = Py_NewRef(call->given_x);
    call->out = Py_NewRef(call->outputs->count ? call->given_out : Py_None);
  }
  PyObject *result = record_and_launch(self, call);
  free_stand_ins(call->findings.stand_ins);
  if (operands != few) PyMem_Free(operands);
  Py_XDECREF(call->x);
  Py_XDECREF(call->out);
  return result;
}

// Every method's arguments start with `x`, `out` and the caller's frame.
static bool begin(Dispatcher *self, PyObject *const *given, Py_ssize_t count, Py_ssize_t wanted,
                  struct call *call) {
  if (count != wanted || !PyFrame_Check(given[2]))
    return PyErr_Format(PyExc_TypeError, "expected %zd arguments, with a frame third", wanted);
  *call = (struct call){.given_x = given[0], .given_out = given[1],
                        .caller = (PyFrameObject *)given[2],
                        .inputs = &self->inputs, .outputs = &self->outputs};
  return true;
}

static PyObject *invoke(Dispatcher *self, PyObject *const *given, Py_ssize_t count, bool is_async,
                        bool is_attempt) {
  struct call call;
  if (!begin(self, given, count, 3, &call)) return NULL;
  call.is_async = is_async, call.is_attempt = is_attempt;
  return serve(self, &call);
}

// plan.py describes the methods.
static PyObject *dispatch(Dispatcher *self, PyObject *const *given, size_t count,
                          PyObject *keywords) {
  return invoke(self, given, keywords ? 0 : PyVectorcall_NARGS(count), false, false);
}

static PyObject *start(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return invoke(self, given, count, true, false);
}

static PyObject *attempt(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return invoke(self, given, count, false, true);
}

static PyObject *attempt_start(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return invoke(self, given, count, true, true);
}

static bool is_int(PyObject *object, int64_t value) {
  int overflow;
  return PyLong_CheckExact(object) && PyLong_AsLongLongAndOverflow(object, &overflow) == value &&
         !overflow;
}

// A list of the arrays, or NULL unless `messages` are `count` tuples that go to the `addressees`.
static PyObject *arrays_of(PyObject *messages, int count, const int64_t (*addressees)[2],
                           bool has_tags) {
  if (!(PyList_CheckExact(messages) || PyTuple_CheckExact(messages))) return NULL;
  PyObject *arrays = PyList_New(count);  // first, because a collection could change `messages`
  bool fits = arrays && PySequence_Fast_GET_SIZE(messages) == count;
  for (int k = 0; fits && k < count; k++) {
    PyObject *message = PySequence_Fast_GET_ITEM(messages, k);
    fits = PyTuple_CheckExact(message) && PyTuple_GET_SIZE(message) == 2 + has_tags &&
           is_int(PyTuple_GET_ITEM(message, 1), addressees[k][0]) &&
           (has_tags ? is_int(PyTuple_GET_ITEM(message, 2), addressees[k][1]) : !addressees[k][1]);
    if (fits) PyList_SET_ITEM(arrays, k, Py_NewRef(PyTuple_GET_ITEM(message, 0)));
  }
  if (!fits) Py_CLEAR(arrays);
  return arrays;
}

static PyObject *attempt_messages(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  struct call call;
  if (!begin(self, given, count, 5, &call)) return NULL;
  int is_async = PyObject_IsTrue(given[3]), has_tags = given[4] == Py_True;
  int sends = self->inputs.count, recvs = self->outputs.count;
  PyObject *xs = is_async < 0 ? NULL : arrays_of(given[0], sends, self->addressees, has_tags);
  PyObject *outs = xs ? arrays_of(given[1], recvs, self->addressees + sends, has_tags) : NULL;
  call.given_x = xs, call.given_out = outs, call.is_async = is_async, call.is_attempt = true;
  PyObject *result = outs ? serve(self, &call) : decline();
  Py_XDECREF(xs);
  Py_XDECREF(outs);
  return result;
}

static bool takes_any_counts(Dispatcher *self) {
  return self->form.row_bytes && self->form.size <= MOST_COUNTS;
}

// `side` has one array, or none.
static struct side side_with_rows(Dispatcher *self, const struct side *side, int64_t rows,
                                  struct expectation *room) {
  if (!side->count) return *side;
  *room = with_rows(side->expected, rows, self->form.row_bytes);
  return (struct side){room, 1, .bytes = room->bytes};
}

static PyObject *serve_counts(Dispatcher *self, struct call *call, PyObject *given, PyObject *due) {
  bool has_unread_x = !self->inputs.count && call->given_x != Py_None;  // which must fit too
  if (has_unread_x || !takes_any_counts(self)) return decline();
  int64_t values[2 * self->form.size];
  struct slice slices[self->form.size];
  struct counts counts = {.values = values, .slices = slices};
  if (!read_counts(&self->form, given, due, &counts) ||
      !(call->counts = PyBytes_FromStringAndSize((char *)values, counts.value_count * 8)))
    return decline();
  struct expectation x, out;
  struct side inputs = side_with_rows(self, &self->inputs, counts.x_rows, &x);
  struct side outputs = side_with_rows(self, &self->outputs, counts.out_rows, &out);
  call->inputs = &inputs, call->outputs = &outputs, call->slices = slices;
  if (self->form.pattern != ALL_TO_ALL) call->shared_counts = &counts.shared;
  PyObject *result = serve(self, call);
  Py_DECREF(call->counts);
  return result;
}

static PyObject *attempt_with(Dispatcher *self, PyObject *const *given, Py_ssize_t count,
                              bool is_flat) {
  struct call call;
  if (!begin(self, given, count, 6, &call)) return NULL;
  int is_async = PyObject_IsTrue(given[3]);
  if (is_async < 0) return decline();
  call.is_async = is_async, call.is_attempt = true, call.findings.is_flat = is_flat;
  return given[4] == Py_None ? serve(self, &call) : serve_counts(self, &call, given[4], given[5]);
}

static PyObject *attempt_counts(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return attempt_with(self, given, count, false);
}

static PyObject *attempt_flat(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  return attempt_with(self, given, count, true);
}

static bool has_rows(Dispatcher *self, const struct side *side, PyObject *given, int64_t rows) {
  if (rows < 0 || rows > INT64_MAX / self->form.row_bytes) return false;
  struct expectation expected = with_rows(side->expected, rows, self->form.row_bytes);
  struct findings findings = {0};
  bool fits = read_operand(given, &expected, &(struct operand){0}, &findings);
  free_stand_ins(findings.stand_ins);
  return fits;
}

static PyObject *takes_counts(Dispatcher *self, PyObject *const *given, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected x, out and send_counts");
  if (!takes_any_counts(self) || self->form.pattern != ALL_TO_ALL) return decline();
  int64_t values[self->form.size];
  bool fits = has_rows(self, &self->inputs, given[0], read_rows(&self->form, given[2], values)) &&
              (given[1] == Py_None ||
               has_rows(self, &self->outputs, given[1], PyObject_Length(given[1])));
  return fits ? Py_NewRef(Py_True) : decline();
}

// `arrays` holds a shape, a type, and None or an in-place offset, for each.
static bool parse_side(PyObject *arrays, struct expectation common, struct side *side) {
  int count = PyTuple_GET_SIZE(arrays);
  if (!(side->expected = PyMem_New(struct expectation, count)) ||
      !(side->tensor_options = PyMem_Calloc(count, sizeof(PyObject *))))
    return PyErr_NoMemory();
  while (side->count < count) {
    struct expectation array = common;
    PyObject *offset;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(arrays, side->count), "O!O!O", &PyTuple_Type,
                          &array.shape_tuple, &PyArrayDescr_Type, &array.dtype, &offset))
      return false;
    if (!take_shape(Py_NewRef(array.shape_tuple), &array.shape))
      return PyErr_Format(PyExc_ValueError, "at most %d axes", MOST_AXES);
    array.in_place_offset = offset == Py_None ? INT64_MAX : PyLong_AsLongLong(offset);
    array.bytes = array.dtype->elsize, array.tensor_options = &side->tensor_options[side->count];
    for (int axis = 0; axis < array.shape.ndim; axis++) array.bytes *= array.shape.lengths[axis];
    side->expected[side->count++] = array, side->bytes += array.bytes;
  }
  return !PyErr_Occurred();
}

static void free_side(struct side *side) {
  for (int k = 0; k < side->count; k++) Py_XDECREF(side->tensor_options[k]);
  PyMem_Free(side->tensor_options);
  PyMem_Free(side->expected);
}

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *positional, PyObject *keywords) {
  static char *parameters[] = {
      "launcher", "follows_device_offsets", "health", "recorder", "otherwise", "window_type",
      "device", "inputs", "outputs", "takes_lists", "gives_tuple", "needs_out", "keeps_out",
      "starts_natively", "addressees", "counted_form", "position", "group_size", "work_type",
      "gate", "owner", NULL};
  Dispatcher *self = (Dispatcher *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  PyObject *recorder, *hooks, *inputs, *outputs, *addressees, *owner;
  struct expectation read = {0};
  int follows_device_offsets;
  if (!PyArg_ParseTupleAndKeywords(
          positional, keywords, "$O&pOOOO!OO!O!pppppS(LiiI)iiOO&O", parameters, as_launcher,
          &self->launcher, &follows_device_offsets, &self->health, &recorder, &self->otherwise,
          &PyType_Type, &read.window_type, &hooks, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs,
          &self->takes_lists, &self->gives_tuple, &self->needs_out, &self->keeps_out,
          &self->starts_natively, &addressees, &self->form.row_bytes, &self->form.pattern,
          &self->form.root, &self->form.fingerprint, &self->form.position, &self->form.size,
          &self->work_type, as_address, &self->gate, &owner)) {
    Py_DECREF(self);
    return NULL;
  }
  self->call = (vectorcallfunc)dispatch, self->is_on_device = hooks != Py_None;
  self->addressees = (const int64_t(*)[2])PyBytes_AS_STRING(addressees);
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
  free_side(&self->inputs);
  free_side(&self->outputs);
  Py_TYPE(self)->tp_free(self);
}

#define METHOD(name) {#name, (PyCFunction)(void *)name, METH_FASTCALL, NULL}

static PyTypeObject DispatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dispatcher.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Dispatcher, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = dispatcher_new,
    .tp_methods = (PyMethodDef[]){METHOD(start), METHOD(attempt), METHOD(attempt_start),
                                  METHOD(attempt_messages), METHOD(attempt_counts),
                                  METHOD(attempt_flat), METHOD(takes_counts), {0}},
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
                                    {"in_lane", in_lane, METH_VARARGS, NULL},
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
  if (module && (PyModule_AddType(module, &DispatcherType) < 0 ||
                 PyModule_AddIntMacro(module, MOST_AXES) < 0))
    Py_CLEAR(module);
  return module;
}
