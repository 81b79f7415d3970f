#define PY_SSIZE_T_CLEAN
#include "lists.h"

#include <stdbool.h>

struct parts_launcher {
  struct launcher launcher;
  PyObject *parts;
};

static enum launch_outcome launch_part(PyObject *part, struct launch call) {
  PyObject *indices = PyTuple_GET_ITEM(part, 0);
  int count = PyTuple_GET_SIZE(indices);
  struct operand sources[count], targets[count];
  for (int k = 0; k < count; k++) {
    long index = PyLong_AsLong(PyTuple_GET_ITEM(indices, k));
    sources[k] = call.x[index], targets[k] = call.out[index];
  }
  struct launcher *launcher;
  if (!as_launcher(PyTuple_GET_ITEM(part, 1), &launcher)) return FAILED;
  call.x = sources, call.out = targets, call.x_count = call.out_count = count;
  return launcher->launch(launcher, &call);
}

static enum launch_outcome launch_parts(struct launcher *launcher, struct launch *call) {
  PyObject *parts = ((struct parts_launcher *)launcher)->parts;
  for (int k = 0; k < PyTuple_GET_SIZE(parts); k++) {
    enum launch_outcome outcome = launch_part(PyTuple_GET_ITEM(parts, k), *call);
    if (outcome != LAUNCHED) return k ? FAILED : outcome;
  }
  return LAUNCHED;
}

PyObject *in_parts(PyObject *Py_UNUSED(module), PyObject *parts) {
  struct parts_launcher self = {{launch_parts}, parts};
  return capsule_of_copy(&self, sizeof self, parts);
}

struct member {
  size_t start, length;
};

struct packing_launcher {
  struct launcher launcher, *inner;
  const struct member *members;
  Py_ssize_t count, row_bytes, input_rows, output_rows;
};

static void copy_members(const struct packing_launcher *self, const struct operand *arrays,
                         char *packed, int rows, bool unpacks) {
  for (int row = 0; row < rows; row++, packed += self->row_bytes) {
    for (int k = 0; k < self->count; k++) {
      size_t length = self->members[k].length;
      char *apart = arrays[k].address + row * length, *together = packed + self->members[k].start;
      memcpy(unpacks ? apart : together, unpacks ? together : apart, length);
      // Stray bits could be subnormal floats, which are slow to add.
      if (!unpacks && length % 16) memset(together + length, 0, -length % 16);
    }
  }
}

static enum launch_outcome launch_packed(struct launcher *launcher, struct launch *call) {
  struct packing_launcher *self = (struct packing_launcher *)launcher;
  // An all-reduce or a broadcast runs in place, so that half as much has to stay in the cache.
  Py_ssize_t rows_before_out = self->input_rows == self->output_rows ? 0 : self->input_rows;
  char *packed = PyMem_Malloc((rows_before_out + self->output_rows) * self->row_bytes);
  if (!packed) return DECLINED;
  struct operand source = {.address = packed};
  struct operand target = {.address = packed + rows_before_out * self->row_bytes};
  struct launch inner = *call;
  inner.x = &source, inner.out = &target, inner.x_count = inner.out_count = 1;
  copy_members(self, call->x, source.address, self->input_rows, false);
  enum launch_outcome outcome = self->inner->launch(self->inner, &inner);
  if (outcome == LAUNCHED) copy_members(self, call->out, target.address, self->output_rows, true);
  PyMem_Free(packed);
  return outcome;
}

PyObject *packing(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct packing_launcher self = {.launcher = {launch_packed}};
  if (!PyArg_ParseTuple(arguments, "O&y#nnn", as_launcher, &self.inner, &self.members, &self.count,
                        &self.row_bytes, &self.input_rows, &self.output_rows))
    return NULL;
  self.count /= sizeof(struct member);
  return capsule_of_copy(&self, sizeof self, arguments);
}
