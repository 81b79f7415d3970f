#define PY_SSIZE_T_CLEAN
#include "in_lane.h"

#include "host_copies.h"
#include "record.h"

struct lane_launcher {
  struct launcher launcher, *inner;
  const int64_t *pending;
  Timer *timer;
  PyObject *follow, *submit;
  // The capsule of `inner`.
  PyObject *owner;
};

// Only now, because an earlier call in the lane may have written an input.
static enum launch_outcome launch_now(struct launcher *inner, struct launch *call,
                                      const Timer *timer, struct label label) {
  make_copies(call->x, call->x_count);
  struct stopwatch watch = start_stopwatch(timer, label);
  enum launch_outcome outcome = inner->launch(inner, call);
  stop_stopwatch(&watch, outcome == LAUNCHED, 0);
  if (outcome == LAUNCHED) make_copies(call->out, call->out_count);
  return outcome;
}

// A call with copies of all that it points to, which follow it in memory.
struct kept_call {
  struct launcher *inner;
  const Timer *timer;
  struct label label;
  struct launch call;
  struct shared_counts shared_counts;
};

static void *keep(char **room, const void *source, size_t bytes) {
  void *kept = memcpy(*room, source, bytes);
  *room += bytes;
  return kept;
}

static size_t side_bytes(const struct operand *operands, int count) {
  size_t bytes = (count ?: 1) * sizeof *operands;
  for (int k = 0; k < count; k++) bytes += operands[k].copy_count * sizeof(struct copy);
  return bytes;
}

static struct operand *keep_side(char **room, const struct operand *operands, int count) {
  struct operand *kept = keep(room, operands, (count ?: 1) * sizeof *operands);
  for (int k = 0; k < count; k++)
    if (kept[k].copy_count) kept[k].copies = keep(room, kept[k].copies, sizeof(struct copy));
  return kept;
}

// `held` starts with a bytearray that holds a `kept_call`.
static PyObject *launch_kept(PyObject *held, PyObject *Py_UNUSED(nothing)) {
  struct kept_call *kept = (struct kept_call *)PyByteArray_AS_STRING(PyTuple_GET_ITEM(held, 0));
  if (launch_now(kept->inner, &kept->call, kept->timer, kept->label) == LAUNCHED) Py_RETURN_NONE;
  return PyErr_Occurred() ? NULL : PyErr_NoMemory();  // for nothing else does the host decline
}

static PyObject *as_function(const struct lane_launcher *self, const struct launch *call) {
  static PyMethodDef definition = {"launch", launch_kept, METH_NOARGS, NULL};
  size_t slice_bytes = call->slice_count * sizeof(struct slice);
  size_t bytes = sizeof(struct kept_call) + side_bytes(call->x, call->x_count) +
                 side_bytes(call->out, call->out_count) + slice_bytes;
  PyObject *held = Py_BuildValue("NOOOOO", PyByteArray_FromStringAndSize(NULL, bytes), self->owner,
                                 self->timer, call->owners[0], call->owners[1], call->owners[2]);
  if (!held) return NULL;
  char *room = PyByteArray_AS_STRING(PyTuple_GET_ITEM(held, 0));
  struct kept_call first = {self->inner, self->timer, take_label(self->timer, call->number),
                            .call = *call};
  struct kept_call *kept = keep(&room, &first, sizeof *kept);
  kept->call.x = keep_side(&room, call->x, call->x_count);
  kept->call.out = keep_side(&room, call->out, call->out_count);
  kept->call.slices = call->slices ? keep(&room, call->slices, slice_bytes) : NULL;
  if (call->shared_counts)
    kept->shared_counts = *call->shared_counts, kept->call.shared_counts = &kept->shared_counts;
  kept->call.is_async = false, kept->call.entry = NULL;
  PyObject *function = PyCFunction_New(&definition, held);
  Py_DECREF(held);
  return function;
}

static enum launch_outcome launch_in_order(struct launcher *launcher, struct launch *call) {
  struct lane_launcher *self = (struct lane_launcher *)launcher;
  if (call->is_async) {
    PyObject *function = as_function(self, call);
    call->request = function ? PyObject_CallOneArg(self->submit, function) : NULL;
    Py_XDECREF(function);
    return call->request ? LAUNCHED : FAILED;
  }
  if (*self->pending) {
    PyObject *none = PyObject_CallNoArgs(self->follow);
    if (!none) return FAILED;
    Py_DECREF(none);
  }
  return launch_now(self->inner, call, self->timer, take_label(self->timer, call->number));
}

PyObject *in_lane(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct lane_launcher self = {.launcher = {launch_in_order}};
  if (!PyArg_ParseTuple(arguments, "OO&OOO", &self.owner, as_address, &self.pending, &self.follow,
                        &self.submit, &self.timer) ||
      !as_launcher(self.owner, &self.inner))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}
