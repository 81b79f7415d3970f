#include "request.h"

#include "channel.h"
#include "holding.h"

Request *new_request(Queue *queue, const struct launch *call, int count, bool keeps) {
  Request *self = (Request *)RequestType.tp_alloc(&RequestType, count);
  if (!self) return NULL;
  self->queue = (Queue *)Py_NewRef(queue);
  self->stream = call->stream, self->number = call->number;
  self->owned_bytes = call->owned_bytes;
  self->of_torch = call->of_torch, self->are_all_tensors = call->are_all_tensors;
  if (keeps && !(self->owners = owners_of(call))) Py_CLEAR(self);
  return self;
}

// Leaves the arrays to be freed when each message has ended.
static bool hand_over(Request *self) {
  bool is_done = true;
  const struct event *held = NULL;
  for (int k = 0; self->owners && k < Py_SIZE(self) && is_done; k++) {
    struct event *end = self->messages[k].end;
    // Requests are not let go in the order of their calls, so they name no order.
    if (end && end != held)
      is_done = hold(self->queue->device, NULL, end, self->owners, held ? 0 : self->owned_bytes);
    held = end ?: held;
  }
  Py_CLEAR(self->owners);
  return is_done;
}

static int await_all(Request *self, void *stream) {
  const struct event *awaited = NULL;
  for (int k = 0; k < Py_SIZE(self); k++) {
    const struct event *end = self->messages[k].end;
    if (end && end != awaited) TRY(await(awaited = end, stream));
  }
  return 0;
}

static bool is_lost(const Request *self) {
  for (int k = 0; k < Py_SIZE(self); k++)
    if (!self->messages[k].end) return true;
  return false;
}

bool wait_on(Request *self, void *stream) {
  Queue *queue = self->queue;
  Device *device = queue->device;
  if (self->unlaunched && !connect_all(self)) return false;
  int error = 0;
  void *context;
  WITHOUT_GIL(context = enter_context(device); if (self->unlaunched) launch_rest(self);
              error = self->error ?: await_all(self, stream); leave_context(device, context));
  if (PySet_Discard(device->unlaunched, (PyObject *)self) < 0 || !succeeds(queue, error))
    return false;
  if (has_failed(queue) || is_lost(self)) {
    PyObject *result =
        PyObject_CallFunction(queue->after_failure, "OL", self, (long long)self->number);
    if (!result) return false;
    Py_DECREF(result);
  }
  if (self->are_all_tensors && stream == self->stream) Py_CLEAR(self->owners);
  return hand_over(self);
}

static PyObject *request_wait(Request *self, PyObject *Py_UNUSED(nothing)) {
  PyObject *current = PyObject_CallOneArg(self->queue->device->current_stream,
                                          self->of_torch ? Py_True : Py_False);
  void *stream;
  bool is_done = current && as_address(current, &stream) && wait_on(self, stream);
  Py_XDECREF(current);
  return is_done ? Py_NewRef(Py_None) : NULL;
}

static bool have_all_ended(Request *self) {
  void *context = enter_context(self->queue->device);
  bool have_ended = true;
  for (int k = 0; k < Py_SIZE(self) && have_ended; k++)
    have_ended = !self->messages[k].end || has_happened(self->messages[k].end);
  leave_context(self->queue->device, context);
  return have_ended;
}

static PyObject *request_is_completed(Request *self, PyObject *Py_UNUSED(nothing)) {
  bool is_completed;
  WITHOUT_GIL(is_completed = !self->unlaunched && have_all_ended(self));
  return PyBool_FromLong(is_completed);
}

static void request_dealloc(Request *self) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  if (!hand_over(self)) PyErr_WriteUnraisable(NULL);
  PyErr_Restore(type, error, traceback);
  for (struct message *message = self->messages; message < self->messages + Py_SIZE(self);
       message++) {
    release(message->end), free(message->copies);
    Py_XDECREF(message->channel);
  }
  release(self->posted);
  Py_DECREF(self->queue);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject RequestType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Request",
    .tp_basicsize = sizeof(Request),
    .tp_itemsize = sizeof(struct message),
    .tp_dealloc = (destructor)request_dealloc,
    .tp_methods =
        (PyMethodDef[]){{"wait", (PyCFunction)request_wait, METH_NOARGS, NULL},
                        {"is_completed", (PyCFunction)request_is_completed, METH_NOARGS, NULL},
                        {0}},
};
