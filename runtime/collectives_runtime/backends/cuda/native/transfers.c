// The launcher of a call's sends and recvs.
#include "channel.h"
#include "holding.h"
#include "module.h"

struct transfers_launcher {
  struct launcher launcher;
  Queue *queue;
  // A tuple of (channel, bytes, fingerprint), with the sends first.
  PyObject *messages;
};

static const struct operand *operand_at(const struct launch *call, int index) {
  return index < call->x_count ? &call->x[index] : &call->out[index - call->x_count];
}

static bool describe(Request *request, PyObject *messages, const struct launch *call) {
  for (int k = 0; k < Py_SIZE(request); k++) {
    PyObject **given = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(messages, k));
    const struct operand *operand = operand_at(call, k);
    struct message *message = &request->messages[k];
    *message = (struct message){request, (Channel *)Py_NewRef(given[0]), operand->address,
                                PyLong_AsLongLong(given[1]),
                                .fingerprint = PyLong_AsUnsignedLongMask(given[2])};
    message->timed = take_timed(request->queue->timer, request->number);
    if (!message->channel->is_send && operand->copy_count) {
      size_t bytes = operand->copy_count * sizeof(struct copy);
      if (!(message->copies = malloc(bytes))) return PyErr_NoMemory();
      memcpy(message->copies, operand->copies, bytes), message->copy_count = operand->copy_count;
    }
    if (!start_connecting(message->channel)) return false;
  }
  return true;
}

// A non-blocking send that cannot wait for anyone needs no stream but the caller's.
static bool can_go_with_caller(const struct message *message, uint64_t earlier_bytes,
                               void *stream) {
  const Channel *channel = message->channel;
  const struct position *latest = &channel->order.eager;
  return channel->is_connected && channel->ring && !channel->first_pending &&
         !channel->was_captured &&
         has_room(channel, channel->launched_end + earlier_bytes, message->bytes) &&
         (!latest->event || latest->stream_id == stream_id(channel->queue->device, stream, 0) ||
          has_happened(latest->event));
}

static int post(Request *request, const struct launch *call) {
  Device *device = request->queue->device;
  int count = Py_SIZE(request), with_caller = 0, at_once = 0;
  struct message *first[count], *others[count];
  uint64_t first_bytes = 0;
  for (int k = 0; k < call->x_count; k++)
    TRY(launch_copies(device, call->x[k].copies, call->x[k].copy_count, call->stream));
  for (struct message *message = request->messages; message < request->messages + count;
       message++) {
    Channel *channel = message->channel;
    if (channel->is_left) continue;  // and so lose it
    if (!call->is_async || request->capture) {
      request->follows_pending |= !!channel->first_pending;
      while (channel->first_pending) launch_first_pending(channel);
      if (call->is_async) others[at_once++] = message;
      else first[with_caller++] = message;
    } else if (can_go_with_caller(message, first_bytes, call->stream)) {
      first[with_caller++] = message, first_bytes += lane_bytes(message->bytes);
    } else if (channel->is_connected && !channel->ring && !channel->first_pending) {
      others[at_once++] = message;
    } else {
      add_pending(message);
    }
  }
  // Before anything else can launch one of them, because we hold the lock.
  if (with_caller < count) TRY(record(device, &request->posted, call->stream));
  if (with_caller) TRY(launch_messages(first, with_caller, &call->stream));
  return at_once ? launch_messages(others, at_once, NULL) : 0;
}

static enum launch_outcome launch_transfers(struct launcher *launcher, struct launch *call) {
  struct transfers_launcher *self = (struct transfers_launcher *)launcher;
  Queue *queue = self->queue;
  uint64_t capture;
  if (has_failed(queue) || find_capture(queue->device, call->stream, &capture) ||
      is_beyond_graph(call, capture))
    return DECLINED;
  Request *request = new_request(queue, call, PyTuple_GET_SIZE(self->messages), !capture);
  if (!request) return FAILED;
  request->capture = capture;
  if (capture) expect_no_end(queue->timer, call->number);
  bool is_done = describe(request, self->messages, call) &&
                 ((call->is_async && !capture) || connect_all(request));
  if (is_done) {
    LOCKED(queue->device, request->error = post(request, call));
    is_done = (!request->unlaunched || hold_unlaunched(queue->device, (PyObject *)request)) &&
              succeeds(queue, request->error);
  }
  if (is_done && !call->is_async) {
    if (request->posted) is_done = wait_on(request, call->stream);
    else if (call->are_all_tensors) Py_CLEAR(request->owners);
  }
  if (is_done && call->is_async) call->request = Py_NewRef(request);
  Py_DECREF(request);
  if (is_done && !capture && !(is_done = free_finished(queue->device, NULL)))
    Py_CLEAR(call->request);
  return is_done ? LAUNCHED : FAILED;
}

PyObject *for_transfers(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct transfers_launcher self = {.launcher = {launch_transfers}};
  if (!PyArg_ParseTuple(arguments, "O!O!", &QueueType, &self.queue, &PyTuple_Type, &self.messages))
    return NULL;
  return capsule_of_copy(&self, sizeof self, arguments);
}
