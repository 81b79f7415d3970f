#include "channel.h"

#include "arrivals.h"
#include "progress.h"

static bool is_usable(const Channel *channel) {
  return channel->is_connected && !channel->is_left && !has_failed(channel->queue);
}

bool has_room(const Channel *channel, uint64_t start, uint64_t bytes) {
  return channel->is_send && start + lane_bytes(bytes) <= channel->theirs->started + LANE_BYTES;
}

static bool waits_for_sender(const struct message *message) {
  const Channel *channel = message->channel;
  return channel->ring && !channel->is_send && message->bytes >= LARGE_CALL_BYTES &&
         !message->request->capture && !channel->was_captured;
}

// Messages that share a stream and an end: all that go through rings, or those of one communicator.
static int launch_together(struct message **messages, int count, void *const *caller) {
  Channel *first = messages[0]->channel;
  Device *device = first->queue->device;
  const Request *request = messages[0]->request;
  void *stream = caller ? *caller : NULL;
  if (!caller) {
    TRY(own_stream(device, &first->order, &stream));
    TRY(await(request->posted, stream));
  }
  struct position end = {NULL, stream_id(device, stream, request->capture), request->capture};
  for (int k = 0; k < count; k++) {
    if (!k || messages[k]->channel != messages[k - 1]->channel)
      TRY(follow(&messages[k]->channel->order, stream, end.capture));
  }
  if (waits_for_sender(messages[0]) && messages[count - 1]->channel == first)
    TRY(arrive(first->arrivals, device, first->launched_end + 1, true,
               messages[0]->timed.label.call, stream));
  if (first->ring) TRY(launch_on_rings(messages, count, stream));
  for (int k = 0; k < count; k++) {
    const struct message *message = messages[k];
    if (!first->ring) TRY(launch_on_nccl(first->communicator, first->is_send, message, stream));
    TRY(launch_copies(device, message->copies, message->copy_count, stream));
  }
  int error = record(device, &end.event, stream);
  for (int k = 0; k < count && !error; k++) {
    Channel *channel = messages[k]->channel;
    messages[k]->end = retain(end.event);
    set_latest(&channel->order, end);
    channel->launched_end += lane_bytes(messages[k]->bytes);
    channel->was_captured |= !!end.capture, channel->queue->was_captured |= !!end.capture;
  }
  release(end.event);
  return error;
}

// Rings come first, and the messages of one channel stay in their order.
static int by_launch_order(const void *a, const void *b) {
  const struct message *x = *(struct message **)a, *y = *(struct message **)b;
  long long left = x->channel->rank_pair, right = y->channel->rank_pair;
  if (!x->channel->ring != !y->channel->ring) return x->channel->ring ? -1 : 1;
  return left != right ? (left > right) - (left < right) : (x > y) - (x < y);
}

// Directions that share a kernel start and end together. That must not make one wait for another's
// earlier message, or for another's share of a kernel that cannot hold them all.
static bool can_share_kernel(struct message **sorted, int count) {
  for (int k = MESSAGES_PER_LAUNCH; k < count; k++)
    if (sorted[k]->channel == sorted[k - MESSAGES_PER_LAUNCH]->channel) return false;
  return !sorted[0]->request->follows_pending;
}

static bool go_together(const struct message *a, const struct message *b, bool can_share) {
  return a->channel == b->channel || (can_share && a->channel->ring && b->channel->ring);
}

int launch_messages(struct message **messages, int count, void *const *caller) {
  if (count > 1) qsort(messages, count, sizeof *messages, by_launch_order);
  Request *request = messages[0]->request;
  bool can_share = can_share_kernel(messages, count);
  // Beside the caller's own work, such a recv needs a stream in which nothing else waits with it.
  for (int k = 0; k < count && !caller; k++) can_share &= !waits_for_sender(messages[k]);
  if (caller && !go_together(messages[0], messages[count - 1], can_share)) {
    TRY(record(request->queue->device, &request->posted, *caller));
    caller = NULL;
  }
  for (int begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && go_together(messages[begin], messages[end], can_share)) end++;
    TRY(launch_together(messages + begin, end - begin, caller));
  }
  return 0;
}

void add_pending(struct message *message) {
  Channel *channel = message->channel;
  *(channel->first_pending ? &channel->last_pending->next_pending : &channel->first_pending) =
      message;
  channel->last_pending = message;
  message->is_pending = true, message->request->unlaunched++;
  watch(channel);
}

static struct message *take_first_pending(Channel *channel) {
  struct message *message = channel->first_pending;
  channel->first_pending = message->next_pending, channel->stalled_number = 0;
  message->is_pending = false;
  return message;
}

void launch_first_pending(Channel *channel) {
  struct message *message = take_first_pending(channel);
  Request *request = message->request;
  if (is_usable(channel)) request->error = request->error ?: launch_messages(&message, 1, NULL);
  request->unlaunched--;
}

void launch_rest(Request *request) {
  pthread_mutex_t *lock = &request->queue->device->lock;
  struct message *due[Py_SIZE(request)];
  int taken = 0, count = 0;
  pthread_mutex_lock(lock);
  for (struct message *message = request->messages; message < request->messages + Py_SIZE(request);
       message++) {
    if (!message->is_pending) continue;
    Channel *channel = message->channel;
    request->follows_pending |= channel->first_pending != message;
    while (channel->first_pending != message) launch_first_pending(channel);
    take_first_pending(channel), taken++;
    if (is_usable(channel)) due[count++] = message;
  }
  if (count) request->error = request->error ?: launch_messages(due, count, NULL);
  request->unlaunched -= taken;
  pthread_mutex_unlock(lock);
}

static bool call_connect(Channel *channel, bool waits) {
  channel->is_connecting = true;
  PyObject *result = PyObject_CallOneArg(channel->connect, waits ? Py_True : Py_False);
  Py_XDECREF(result);
  return result;
}

bool start_connecting(Channel *channel) {
  return channel->is_connecting || call_connect(channel, false);
}

bool connect_all(Request *request) {
  for (int k = 0; k < Py_SIZE(request); k++) {
    Channel *channel = request->messages[k].channel;
    if (!channel->is_connected && !call_connect(channel, true)) return false;
  }
  return true;
}

static PyObject *channel_use_ring(Channel *self, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "O&O&O&O&O!O&", as_address, &self->ring, as_address,
                        &self->own_on_device, as_address, &self->own, as_address, &self->theirs,
                        &ArrivalsType, &self->arrivals, as_address, &self->lock))
    return NULL;
  Py_INCREF(self->arrivals);
  self->is_connected = true;
  Py_RETURN_NONE;
}

static PyObject *channel_use_nccl(Channel *self, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "O!", &CommunicatorType, &self->communicator)) return NULL;
  Py_INCREF(self->communicator);
  self->is_connected = true;
  Py_RETURN_NONE;
}

static void flush(Channel *self) {
  void *context = enter_context(self->queue->device);
  while (self->first_pending) launch_first_pending(self);
  leave_context(self->queue->device, context);
}

static PyObject *channel_flush(Channel *self, PyObject *Py_UNUSED(nothing)) {
  LOCKED(self->queue->device, flush(self));
  Py_RETURN_NONE;
}

static PyObject *channel_leave(Channel *self, PyObject *Py_UNUSED(nothing)) {
  LOCKED(self->queue->device, self->is_left = true; flush(self); unwatch(self));
  Py_RETURN_NONE;
}

static PyObject *channel_is_idle(Channel *self, PyObject *Py_UNUSED(nothing)) {
  bool has_pending;
  LOCKED(self->queue->device, has_pending = self->first_pending);
  return has_pending ? Py_NewRef(Py_False) : is_order_idle(self->queue->device, &self->order);
}

// It takes no lock and does not call CUDA, so that the watchdog may ask.
static PyObject *channel_stalled(Channel *self, PyObject *Py_UNUSED(nothing)) {
  if (!self->is_connected || !self->ring || self->is_left) Py_RETURN_NONE;
  uint64_t theirs = self->theirs->started, own = self->own->started, start = self->stalled_start;
  int64_t number = self->stalled_number;
  if (own > theirs + (self->is_send ? LANE_BYTES : 0))
    return Py_BuildValue("LK", (long long)self->own->number, (unsigned long long)own);
  // The peer has come if it has begun this message, or has made room for it.
  if (number && theirs <= start && !has_room(self, start, self->stalled_bytes))
    return Py_BuildValue("LK", (long long)number, (unsigned long long)start);
  Py_RETURN_NONE;
}

static PyObject *channel_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"queue", "peer", "is_send", "rank_pair", "connect", NULL};
  Channel given;
  if (!PyArg_ParseTupleAndKeywords(none, keywords, "$O!ipLO", names, &QueueType, &given.queue,
                                   &given.peer, &given.is_send, &given.rank_pair, &given.connect))
    return NULL;
  Channel *self = (Channel *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->queue = (Queue *)Py_NewRef(given.queue), self->connect = Py_NewRef(given.connect);
  self->peer = given.peer, self->is_send = given.is_send, self->rank_pair = given.rank_pair;
  return (PyObject *)self;
}

static int channel_traverse(Channel *self, visitproc visit, void *arg) {
  Py_VISIT(self->queue);
  Py_VISIT(self->connect);
  Py_VISIT(self->communicator);
  return 0;
}

static void channel_dealloc(Channel *self) {
  Device *device = self->queue->device;
  PyObject_GC_UnTrack(self);
  LOCKED(device, unwatch(self); forget(device, &self->order));
  Py_XDECREF(self->communicator);
  Py_XDECREF(self->arrivals);
  Py_DECREF(self->connect), Py_DECREF(self->queue);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Channel",
    .tp_basicsize = sizeof(Channel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = channel_new,
    .tp_traverse = (traverseproc)channel_traverse,
    .tp_dealloc = (destructor)channel_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"use_ring", (PyCFunction)channel_use_ring, METH_VARARGS,
             "The ring, our side as the GPU sees it, both as the host does, Arrivals, a lock."},
            {"use_nccl", (PyCFunction)channel_use_nccl, METH_VARARGS, "The sender is its rank 0."},
            {"flush", (PyCFunction)channel_flush, METH_NOARGS, "Launch all that is pending."},
            {"leave", (PyCFunction)channel_leave, METH_NOARGS, "Lose it, and all that follows."},
            {"is_idle", (PyCFunction)channel_is_idle, METH_NOARGS, "Outside graphs."},
            {"stalled", (PyCFunction)channel_stalled, METH_NOARGS,
             "The number and place of a message that waits for the peer's side of a ring."},
            {0}},
};
