// The launchers of our own collective kernels, and of the local kernels around a collective.
#include "graphs.h"
#include "module.h"
#include "ring.h"

static bool start(const struct kernel *kernel, void *stream) {
  int error;
  WITHOUT_GIL(error = start_kernel(kernel, stream));
  return !error;
}

struct kernel_launcher {
  struct launcher launcher;
  // Set by a kernel that has failed. The slow path then raises.
  const volatile int64_t *fault;
  // The fields of the kernel's Arguments that change with each call.
  char **input, **output;
  int64_t *number, *input_translation, *output_translation;
  uint32_t *shift_count;
  struct timed *timed;
  Timer *timer;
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

static enum launch_outcome launch_collective(struct launcher *launcher, struct launch *call) {
  struct kernel_launcher *self = (struct kernel_launcher *)launcher;
  const struct operand *x = call->x, *out = call->out;
  if (*self->fault || call->slices) return DECLINED;
  if (self->translation != Py_None &&
      !(translate(self->translation, x->address, self->input_translation) &&
        translate(self->translation, out->address, self->output_translation)))
    return FAILED;
  *self->input = x->address, *self->output = out->address;
  *self->number = call->number, *self->timed = take_timed(self->timer, call->number);
  pack_shifts(self, x, out);
  return start(&self->kernel, call->stream) ? LAUNCHED : DECLINED;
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
  struct list_launcher *self = (struct list_launcher *)launcher;
  note_members(self, call->x, call->out);
  return self->inner->launch(self->inner, call);
}

static enum launch_outcome launch_packed(struct launcher *launcher, struct launch *call) {
  struct list_launcher *self = (struct list_launcher *)launcher;
  note_members(self, call->x, call->out);
  if (call->slices || !start(&self->pack, call->stream)) return DECLINED;
  struct launch inner = *call;
  inner.x = &self->x, inner.out = &self->out, inner.x_count = inner.out_count = 1;
  enum launch_outcome outcome = self->inner->launch(self->inner, &inner);
  return outcome != LAUNCHED || start(&self->unpack, call->stream) ? outcome : FAILED;
}

// A local kernel beside `inner`. A list's launcher around it gives it the call's arrays.
struct adjoining_launcher {
  struct launcher launcher, *inner;
  struct kernel kernel;
  // One that precedes it is launched again if `inner` declines.
  int precedes;
};

static enum launch_outcome launch_adjoining(struct launcher *launcher, struct launch *call) {
  struct adjoining_launcher *self = (struct adjoining_launcher *)launcher;
  if (self->precedes && !start(&self->kernel, call->stream)) return DECLINED;
  enum launch_outcome outcome = self->inner->launch(self->inner, call);
  if (outcome != LAUNCHED || self->precedes) return outcome;
  return start(&self->kernel, call->stream) ? LAUNCHED : FAILED;
}

// An exchange of tokens, which are the rows of its first input, or if it `returns` them, of its
// second output. Those, and any scales, must have this `alignment`.
struct token_launcher {
  struct launcher launcher, *inner;
  uint32_t *tokens;
  int row_bytes, alignment, returns;
};

static enum launch_outcome launch_tokens(struct launcher *launcher, struct launch *call) {
  struct token_launcher *self = (struct token_launcher *)launcher;
  const struct operand *rows = self->returns ? &call->out[1] : &call->x[0];
  const char *scales = !self->returns && call->x_count > 3 ? call->x[3].address : NULL;
  if (((uintptr_t)rows->address | (uintptr_t)scales) % self->alignment) return DECLINED;
  *self->tokens = (rows->end - rows->address) / self->row_bytes;
  return self->inner->launch(self->inner, call);
}

// The end of ragged.cu's Table, in rows.
struct own_table {
  int64_t input_rows, output_rows, row_bytes;
  int64_t input_offsets[MAX_RANKS], send_sizes[MAX_RANKS];
  int64_t output_offsets[MAX_RANKS], recv_sizes[MAX_RANKS];
};

struct ragged_launcher {
  struct launcher launcher, *inner;
  int size;
  // In the kernel's arguments, and what they are for a call without slices of its own.
  struct own_table *table, planned_table;
  uint32_t *alignment, planned_alignment;
  uint32_t *fingerprint, planned_fingerprint;
};

static void use_slices(struct ragged_launcher *self, const struct slice *slices) {
  struct own_table *table = self->table;
  int64_t row = table->row_bytes;
  table->input_rows = table->output_rows = *self->alignment = 0;
  for (int peer = 0; peer < self->size; peer++) {
    struct slice slice = slices[peer];
    *self->alignment |= slice.send_start | slice.send_bytes | slice.recv_start | slice.recv_bytes;
    int64_t sent = (table->input_offsets[peer] = slice.send_start / row) +
                   (table->send_sizes[peer] = slice.send_bytes / row);
    int64_t due = (table->output_offsets[peer] = slice.recv_start / row) +
                  (table->recv_sizes[peer] = slice.recv_bytes / row);
    if (sent > table->input_rows) table->input_rows = sent;
    if (due > table->output_rows) table->output_rows = due;
  }
}

static enum launch_outcome launch_ragged(struct launcher *launcher, struct launch *call) {
  struct ragged_launcher *self = (struct ragged_launcher *)launcher;
  struct launch inner = *call;
  if (call->slices && !self->table->row_bytes) return DECLINED;
  if (call->slices) use_slices(self, call->slices);
  else *self->table = self->planned_table, *self->alignment = self->planned_alignment;
  *self->fingerprint =
      call->shared_counts ? call->shared_counts->fingerprint : self->planned_fingerprint;
  inner.slices = NULL;
  return self->inner->launch(self->inner, &inner);
}

static PyObject *as_capsule(const void *launcher, size_t bytes, PyObject *keywords) {
  PyObject *arguments = PyDict_Values(keywords);
  PyObject *capsule = arguments ? capsule_of_copy(launcher, bytes, arguments) : NULL;
  Py_XDECREF(arguments);
  return capsule;
}

PyObject *for_list(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct list_launcher self = {.launcher = {launch_list}};
  if (!PyArg_ParseTuple(arguments, "O&iiO&O&", as_launcher, &self.inner, &self.input_count,
                        &self.output_count, ADDRESS(inputs), ADDRESS(outputs)))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}

PyObject *for_packing(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct list_launcher self = {.launcher = {launch_packed}};
  PyObject *owner;
  if (!PyArg_ParseTuple(arguments, "O&iO&O&O&O&O&O&O", as_launcher, &self.inner, &self.input_count,
                        ADDRESS(inputs), ADDRESS(outputs), ADDRESS(x.address), ADDRESS(out.address),
                        as_kernel, &self.pack, as_kernel, &self.unpack, &owner))
    return NULL;
  self.output_count = self.input_count;
  return capsule_of_copy(&self, sizeof self, arguments);
}

PyObject *for_kernel(PyObject *Py_UNUSED(module), PyObject *none, PyObject *keywords) {
  static char *names[] = {"fault",  "input",       "output",   "number",     "input_translation",
                          "output_translation",    "shift_count", "shifts",  "translation",
                          "kernel", "owner", "timed", "timer", NULL};
  struct kernel_launcher self = {.launcher = {launch_collective}};
  PyObject *owner;
  if (!PyArg_ParseTupleAndKeywords(
          none, keywords, "$O&O&O&O&O&O&O&O&OO&OO&O", names, ADDRESS(fault), ADDRESS(input),
          ADDRESS(output), ADDRESS(number), ADDRESS(input_translation), ADDRESS(output_translation),
          ADDRESS(shift_count), ADDRESS(shifts), &self.translation, as_kernel, &self.kernel,
          &owner, ADDRESS(timed), &self.timer))
    return NULL;
  return as_capsule(&self, sizeof self, keywords);
}

PyObject *for_adjoining(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct adjoining_launcher self = {.launcher = {launch_adjoining}};
  PyObject *owner;
  if (!PyArg_ParseTuple(arguments, "O&O&pO", as_launcher, &self.inner, as_kernel, &self.kernel,
                        &self.precedes, &owner))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}

PyObject *for_tokens(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct token_launcher self = {.launcher = {launch_tokens}};
  if (!PyArg_ParseTuple(arguments, "O&O&iip", as_launcher, &self.inner, ADDRESS(tokens),
                        &self.row_bytes, &self.alignment, &self.returns))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}

PyObject *for_ragged(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct ragged_launcher self = {.launcher = {launch_ragged}};
  if (!PyArg_ParseTuple(arguments, "O&iO&O&O&", as_launcher, &self.inner, &self.size,
                        ADDRESS(table), ADDRESS(alignment), ADDRESS(fingerprint)))
    return NULL;
  self.planned_fingerprint = *self.fingerprint;
  self.planned_table = *self.table, self.planned_alignment = *self.alignment;
  return capsule_of_copy(&self, sizeof self, arguments);
}
