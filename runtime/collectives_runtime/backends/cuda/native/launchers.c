// The ways from the dispatcher to a GPU: one of our kernels, and NCCL between two marks.
#define PY_SSIZE_T_CLEAN
#include <stdbool.h>

#include "launcher.h"

// As LaunchAddresses: cuLaunchKernelEx, its arguments, and the stream within `config`.
struct kernel {
  int (*launch)(void *config, void *function, void *parameters, void *extra);
  void *config, **stream, *function, *parameters;
};

// For PyArg_Parse's "O&".
static int as_kernel(PyObject *addresses, void *pointer) {
  struct kernel *kernel = pointer;
  return PyArg_ParseTuple(addresses, "O&O&O&O&O&", as_address, &kernel->launch, as_address,
                          &kernel->config, as_address, &kernel->stream, as_address,
                          &kernel->function, as_address, &kernel->parameters);
}

static bool start(const struct kernel *kernel, void *stream) {
  int status;
  *kernel->stream = stream;
  Py_BEGIN_ALLOW_THREADS  // a full launch queue blocks, and the watchdog must still run
  status = kernel->launch(kernel->config, kernel->function, kernel->parameters, NULL);
  Py_END_ALLOW_THREADS
  return !status;
}

struct kernel_launcher {
  struct launcher launcher;
  // Set by a kernel that has failed. The slow path then raises.
  const volatile int64_t *fault;
  // The fields of the kernel's Arguments that change with each call.
  char **input, **output;
  int64_t *number, *input_translation, *output_translation;
  uint32_t *shift_count;
  struct shift (*shifts)[2];
  // None, or a function from an address to its translation table.
  PyObject *translation;
  struct kernel kernel;
};

static bool translate(PyObject *translation, char *address, int64_t *table) {
  PyObject *found = PyObject_CallFunction(translation, "K", (unsigned long long)address);
  if (!found) return false;
  *table = PyLong_AsLongLong(found);
  Py_DECREF(found);
  return true;
}

// The kernel reads the two sides' shifts in pairs, and skips one of width 0.
static void pack_shifts(struct kernel_launcher *self, const struct operand *x,
                        const struct operand *out) {
  int count = x->shift_count > out->shift_count ? x->shift_count : out->shift_count;
  *self->shift_count = count;
  for (int k = 0; k < count; k++) {
    self->shifts[k][0] = k < x->shift_count ? x->shifts[k] : (struct shift){0};
    self->shifts[k][1] = k < out->shift_count ? out->shifts[k] : (struct shift){0};
  }
}

static enum launch_outcome launch_kernel(struct launcher *launcher, struct launch *call) {
  const struct operand *x = call->x, *out = call->out;
  void *stream = call->stream;
  int64_t number = call->number;
  struct kernel_launcher *self = (struct kernel_launcher *)launcher;
  if (*self->fault) return DECLINED;
  if (self->translation != Py_None &&
      !(translate(self->translation, x->address, self->input_translation) &&
        translate(self->translation, out->address, self->output_translation)))
    return FAILED;
  *self->input = x->address, *self->output = out->address;
  *self->number = number;
  pack_shifts(self, x, out);
  return start(&self->kernel, stream) ? LAUNCHED : DECLINED;
}

struct list_launcher {
  struct launcher launcher, *inner;
  int input_count, output_count;
  // In a kernel's List, or its EpilogueArrays.
  char **inputs, **outputs;
  // Unless `inner` reads that List itself: the packed arrays, and the kernels that copy them.
  struct operand x, out;
  struct kernel pack, unpack;
};

static void note_members(const struct list_launcher *self, const struct operand *x,
                         const struct operand *out) {
  for (int k = 0; k < self->input_count; k++) self->inputs[k] = x[k].address;
  for (int k = 0; k < self->output_count; k++) self->outputs[k] = out[k].address;
}

static enum launch_outcome launch_list(struct launcher *launcher, struct launch *call) {
  const struct operand *x = call->x, *out = call->out;
  void *stream = call->stream;
  int64_t number = call->number;
  struct list_launcher *self = (struct list_launcher *)launcher;
  note_members(self, x, out);
  return self->inner->launch(self->inner, call);
}

static enum launch_outcome launch_packed(struct launcher *launcher, struct launch *call) {
  const struct operand *x = call->x, *out = call->out;
  void *stream = call->stream;
  int64_t number = call->number;
  struct list_launcher *self = (struct list_launcher *)launcher;
  note_members(self, x, out);
  if (!start(&self->pack, stream)) return DECLINED;
  struct launch inner = *call;
  inner.x = &self->x, inner.out = &self->out, inner.x_count = inner.out_count = 1;
  enum launch_outcome outcome = self->inner->launch(self->inner, &inner);
  return outcome != LAUNCHED || start(&self->unpack, stream) ? outcome : FAILED;
}

struct nccl_launcher {
  struct launcher launcher;
  const volatile int64_t *fault;
  // As nccl.py's Issue. `explain(error)` raises the error that the user is to see.
  PyObject *function, *options, *explain;
  // cuStreamWriteValue32, and the word that it marks. monitor.py reads the marks.
  int (*write_word)(void *stream, void *address, uint32_t value, unsigned flags);
  void *word;
};

static int mark(struct nccl_launcher *self, void *stream, int64_t number, bool is_inside) {
  int status;
  Py_BEGIN_ALLOW_THREADS
  status = self->write_word(stream, self->word, (uint32_t)llabs(number) << 1 | is_inside, 0);
  Py_END_ALLOW_THREADS
  return status;
}

static bool issue(struct nccl_launcher *self, void *x, void *out, void *stream) {
  int last = 2 + PyTuple_GET_SIZE(self->options);
  PyObject *arguments[last + 1], *result = NULL;
  arguments[0] = PyLong_FromVoidPtr(x), arguments[1] = PyLong_FromVoidPtr(out);
  for (int k = 2; k < last; k++) arguments[k] = PyTuple_GET_ITEM(self->options, k - 2);
  arguments[last] = PyLong_FromVoidPtr(stream);
  if (!PyErr_Occurred()) result = PyObject_Vectorcall(self->function, arguments, last + 1, NULL);
  Py_XDECREF(arguments[0]);
  Py_XDECREF(arguments[1]);
  Py_XDECREF(arguments[last]);
  if (result) return Py_DECREF(result), true;

  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallOneArg(self->explain, error));
  Py_XDECREF(type);
  Py_XDECREF(error);
  Py_XDECREF(traceback);
  return false;
}

static enum launch_outcome launch_nccl(struct launcher *launcher, struct launch *call) {
  const struct operand *x = call->x, *out = call->out;
  void *stream = call->stream;
  int64_t number = call->number;
  struct nccl_launcher *self = (struct nccl_launcher *)launcher;
  if (*self->fault || mark(self, stream, number, true)) return DECLINED;
  if (!issue(self, x->address, out->address, stream)) return FAILED;
  int status = mark(self, stream, number, false);
  if (status) PyErr_Format(PyExc_RuntimeError, "cuStreamWriteValue32 failed (%d)", status);
  return status ? FAILED : LAUNCHED;
}

#define ADDRESS(field) as_address, &self.field

static PyObject *as_capsule(const void *launcher, size_t bytes, PyObject *keywords) {
  PyObject *arguments = PyDict_Values(keywords);
  PyObject *capsule = arguments ? capsule_of_copy(launcher, bytes, arguments) : NULL;
  Py_XDECREF(arguments);
  return capsule;
}

static PyObject *for_list(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct list_launcher self = {.launcher = {launch_list}};
  if (!PyArg_ParseTuple(arguments, "O&iiO&O&", as_launcher, &self.inner, &self.input_count,
                        &self.output_count, ADDRESS(inputs), ADDRESS(outputs)))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}

static PyObject *for_packing(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct list_launcher self = {.launcher = {launch_packed}};
  PyObject *owner;
  if (!PyArg_ParseTuple(arguments, "O&iO&O&O&O&O&O&O", as_launcher, &self.inner, &self.input_count,
                        ADDRESS(inputs), ADDRESS(outputs), ADDRESS(x.address), ADDRESS(out.address),
                        as_kernel, &self.pack, as_kernel, &self.unpack, &owner))
    return NULL;
  self.output_count = self.input_count;
  return capsule_of_copy(&self, sizeof self, arguments);
}

static PyObject *for_kernel(PyObject *Py_UNUSED(module), PyObject *none, PyObject *keywords) {
  static char *names[] = {"fault",  "input",       "output",   "number",     "input_translation",
                          "output_translation",    "shift_count", "shifts",  "translation",
                          "kernel", "owner",       NULL};
  struct kernel_launcher self = {.launcher = {launch_kernel}};
  PyObject *owner;
  if (!PyArg_ParseTupleAndKeywords(
          none, keywords, "$O&O&O&O&O&O&O&O&OO&O", names, ADDRESS(fault), ADDRESS(input),
          ADDRESS(output), ADDRESS(number), ADDRESS(input_translation), ADDRESS(output_translation),
          ADDRESS(shift_count), ADDRESS(shifts), &self.translation, as_kernel, &self.kernel,
          &owner))
    return NULL;
  return as_capsule(&self, sizeof self, keywords);
}

static PyObject *for_nccl(PyObject *Py_UNUSED(module), PyObject *none, PyObject *keywords) {
  static char *names[] = {"fault", "function", "options", "explain", "write_word", "word", NULL};
  struct nccl_launcher self = {.launcher = {launch_nccl}};
  if (!PyArg_ParseTupleAndKeywords(none, keywords, "$O&OO!OO&O&", names, ADDRESS(fault),
                                   &self.function, &PyTuple_Type, &self.options, &self.explain,
                                   ADDRESS(write_word), ADDRESS(word)))
    return NULL;
  return as_capsule(&self, sizeof self, keywords);
}

PyMODINIT_FUNC PyInit_cuda_launchers(void) {
  static PyMethodDef functions[] = {
      {"for_kernel", (PyCFunction)(void *)for_kernel, METH_VARARGS | METH_KEYWORDS, NULL},
      {"for_list", for_list, METH_VARARGS, NULL},
      {"for_packing", for_packing, METH_VARARGS, NULL},
      {"for_nccl", (PyCFunction)(void *)for_nccl, METH_VARARGS | METH_KEYWORDS, NULL},
      {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cuda_launchers", .m_size = -1,
                                   .m_methods = functions};
  return PyModule_Create(&definition);
}
