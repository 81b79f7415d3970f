#define PY_SSIZE_T_CLEAN
#include "transfers.h"

#include <pthread.h>
#include <structmember.h>

#include "host_copies.h"
#include "links.h"
#include "waiting.h"

enum {
  // A reply often comes sooner than the GIL could be handed over and taken back.
  POLLS_WITH_GIL = 32,
  // A request that stays this long goes to the progress thread, which parks after many idle ticks.
  TICK_NANOSECONDS = 250 * 1000,
  IDLE_TICKS = 100,
};

typedef struct Request Request;

// One rank's end of a group's rings.
typedef struct {
  PyObject_HEAD
  struct links links;
  int size;
  Timer *timer;
  // Python's `wait(request)`, which raises unless the request finishes.
  PyObject *wait;
  // A list of what keeps the rings mapped, and a function to call before the first non-blocking
  // request. Both are NULL once they are not needed.
  PyObject *mappings, *start_thread;
  // The non-blocking requests that have not been seen to finish, with a reference to each.
  Request *oldest, *latest;
  // The progress thread reads the rest without the GIL. A serial is 0 for no request.
  _Atomic uint64_t oldest_serial, latest_serial;
  _Atomic uint32_t is_parked;
  // Other threads that are moving messages for as long as they wait.
  _Atomic int waiters;
} Links;

// The messages of one call. Their copies follow them.
struct Request {
  PyObject_VAR_HEAD
  struct batch batch;
  struct stopwatch watch;
  Links *links;
  // Of a non-blocking call; else NULL and 0.
  PyObject *owners[3], *entry;
  uint64_t serial;
  Request *older, *later;
  struct message messages[];
};

static PyTypeObject RequestType;

static void unpark(Links *links) {
  links->is_parked = false;
  wake_all(&links->is_parked);
}

static void hold(Links *links, Request *request) {
  request->older = links->latest, request->later = NULL;
  *(links->latest ? &links->latest->later : &links->oldest) = (Request *)Py_NewRef(request);
  links->latest = request, request->serial = links->latest_serial + 1;
  atomic_store_explicit(&links->latest_serial, request->serial, memory_order_relaxed);
  // No wake-up is lost: we store and then load `is_parked`, and a parking thread does the reverse.
  links->oldest_serial = links->oldest->serial;
  if (links->is_parked) unpark(links);
}

static void stop_timing(Request *request) {
  bool has_finished = !request->batch.left;
  stop_stopwatch(&request->watch, has_finished, request->batch.ended_at);
}

// Once no thread can touch its arrays.
static void let_go(Request *request) {
  Links *links = request->links;
  stop_timing(request);
  if (!request->serial) return;
  *(request->older ? &request->older->later : &links->oldest) = request->later;
  *(request->later ? &request->later->older : &links->latest) = request->older;
  uint64_t oldest = links->oldest ? links->oldest->serial : 0;
  atomic_store_explicit(&links->oldest_serial, oldest, memory_order_relaxed);
  request->serial = 0;
  for (int k = 0; k < 3; k++) Py_CLEAR(request->owners[k]);
  Py_DECREF(request);
}

// `envelopes` are those of the inputs, and then those of the outputs.
static Request *post(Links *links, const struct envelope *envelopes, const struct launch *call) {
  int count = call->x_count + call->out_count, copies = 0;
  if (call->is_async && links->start_thread) {
    PyObject *start = links->start_thread;
    links->start_thread = NULL;
    PyObject *none = PyObject_CallNoArgs(start);
    Py_DECREF(start);
    if (!none) return NULL;
    Py_DECREF(none);
  }
  for (int k = 0; k < call->out_count; k++) copies += call->out[k].copy_count;
  Request *self = PyObject_NewVar(Request, &RequestType,
                                  count * sizeof(struct message) + copies * sizeof(struct copy));
  if (!self) return NULL;
  atomic_init(&self->batch.left, count), atomic_init(&self->batch.differing_peer, -1);
  self->links = (Links *)Py_NewRef(links), self->serial = 0;
  self->entry = call->is_async ? Py_NewRef(call->entry) : NULL;
  for (int k = 0; k < 3; k++) self->owners[k] = call->is_async ? Py_NewRef(call->owners[k]) : NULL;
  struct copy *room = (struct copy *)(self->messages + count);
  for (int k = 0; k < count; k++) {
    bool is_send = k < call->x_count;
    const struct operand *operand = is_send ? &call->x[k] : &call->out[k - call->x_count];
    self->messages[k] = (struct message){envelopes[k], operand->address, .batch = &self->batch};
    if (!is_send && operand->copy_count)
      self->messages[k].spread = memcpy(room++, operand->copies, sizeof *room);
  }
  make_copies(call->x, call->x_count);
  self->watch = start_stopwatch(links->timer, take_label(links->timer, call->number));
  self->batch.is_timed = self->watch.times, atomic_init(&self->batch.ended_at, 0);
  post_messages(&links->links, self->messages, count);
  if (call->is_async && !is_stopped(&links->links)) hold(links, self);
  return self;
}

static void request_dealloc(Request *self) {
  if (self->batch.left) stop(&self->links->links);  // a blocking call was cut short
  stop_timing(self);
  for (int k = 0; k < 3; k++) Py_XDECREF(self->owners[k]);
  Py_XDECREF(self->entry);
  Py_DECREF(self->links);
  PyObject_Free(self);
}

// Our own reference to the mappings, in case another thread closes the group meanwhile.
#define WITHOUT_GIL(links, statement)                   \
  do {                                                  \
    PyObject *mappings = Py_XNewRef((links)->mappings); \
    PyThreadState *thread = PyEval_SaveThread();        \
    statement;                                          \
    PyEval_RestoreThread(thread);                       \
    Py_XDECREF(mappings);                               \
  } while (0)

static PyObject *request_wait(Request *self, PyObject *Py_UNUSED(nothing)) {
  Links *links = self->links;
  if (!move_briefly(&links->links, &self->batch, POLLS_WITH_GIL)) {
    links->waiters++;
    WITHOUT_GIL(links, move_while_awake(&links->links, &self->batch));
    links->waiters--;
  }
  if (self->batch.left) {
    PyObject *none = PyObject_CallOneArg(links->wait, (PyObject *)self);
    if (!none) return NULL;
    Py_DECREF(none);
  }
  let_go(self);
  Py_RETURN_NONE;
}

static PyObject *request_is_completed(Request *self, PyObject *Py_UNUSED(nothing)) {
  Links *links = self->links;
  bool is_over = move_briefly(&links->links, &self->batch, RING_SLOTS);
  if (!self->batch.left) let_go(self);
  if (!is_over) WITHOUT_GIL(links, (void)0);  // a loop that polls must let other threads have it
  return PyBool_FromLong(is_over);
}

static PyObject *request_move(Request *self, PyObject *may_sleep) {
  Links *links = self->links;
  bool is_over;
  links->waiters++;
  WITHOUT_GIL(links, is_over = move_or_doze(&links->links, &self->batch, may_sleep == Py_True));
  links->waiters--;
  return PyBool_FromLong(is_over);
}

static void sleep_for(int ticks) {
  nanosleep(&(struct timespec){0, ticks * TICK_NANOSECONDS}, NULL);
}

static PyObject *request_attend(Request *self, PyObject *Py_UNUSED(nothing)) {
  Links *links = self->links;
  WITHOUT_GIL(links, links->waiters ? sleep_for(4)
                                    : (void)move_or_doze(&links->links, &self->batch, true));
  return PyBool_FromLong(is_over(&links->links, &self->batch));
}

static PyMethodDef request_methods[] = {
    {"wait", (PyCFunction)request_wait, METH_NOARGS, NULL},
    {"is_completed", (PyCFunction)request_is_completed, METH_NOARGS, NULL},
    {"move", (PyCFunction)request_move, METH_O, "As move_or_doze."},
    {"attend", (PyCFunction)request_attend, METH_NOARGS, "The same, unless another thread does."},
    {0},
};

static PyMemberDef request_members[] = {
    {"entry", T_OBJECT, offsetof(Request, entry), READONLY, "None for a blocking call."},
    {"left", T_INT, offsetof(Request, batch.left), READONLY, NULL},
    {"differing_peer", T_INT, offsetof(Request, batch.differing_peer), READONLY, NULL},
    {0},
};

static PyTypeObject RequestType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shared_memory_kernels.Request",
    .tp_basicsize = sizeof(Request),
    .tp_itemsize = 1,
    .tp_dealloc = (destructor)request_dealloc,
    .tp_methods = request_methods,
    .tp_members = request_members,
};

struct transfers_launcher {
  struct launcher launcher;
  Links *links;
  const struct envelope *envelopes;
};

static enum launch_outcome launch(struct launcher *launcher, struct launch *call) {
  struct transfers_launcher *self = (struct transfers_launcher *)launcher;
  Request *request = post(self->links, self->envelopes, call);
  if (!request) return FAILED;
  if (call->is_async) return call->request = (PyObject *)request, LAUNCHED;
  PyObject *none = request_wait(request, NULL);
  if (!none) stop(&self->links->links), stop_timing(request);  // a traceback may keep it alive
  Py_DECREF(request);
  Py_XDECREF(none);
  return none ? LAUNCHED : FAILED;
}

static PyObject *links_launcher(Links *self, PyObject *envelopes) {
  struct transfers_launcher launcher = {{launch}, self, (void *)PyBytes_AsString(envelopes)};
  PyObject *owner = launcher.envelopes ? PyTuple_Pack(2, self, envelopes) : NULL;
  PyObject *capsule = owner ? capsule_of_copy(&launcher, sizeof launcher, owner) : NULL;
  Py_XDECREF(owner);
  return capsule;
}

static PyObject *links_post(Links *self, PyObject *arguments) {
  const struct envelope *envelopes;
  char *const *addresses;
  Py_ssize_t bytes;
  struct launch call = {.owners = {NULL, Py_None, Py_None}};
  if (!PyArg_ParseTuple(arguments, "y#y#OO", &envelopes, &bytes, &addresses, &bytes,
                        &call.owners[0], &call.entry))
    return NULL;
  int count = bytes / sizeof *addresses;
  struct operand *operands = PyMem_Calloc(count, sizeof *operands);
  if (!operands) return PyErr_NoMemory();
  for (int k = 0; k < count; k++)
    operands[k].address = addresses[k], call.x_count += envelopes[k].is_send;
  call.x = operands, call.out = operands + call.x_count, call.out_count = count - call.x_count;
  // ByDirection times a blocking call.
  if ((call.is_async = call.entry != Py_None))
    call.number = PyLong_AsLongLong(PyTuple_GET_ITEM(call.entry, 0));
  Request *request = post(self, envelopes, &call);
  PyMem_Free(operands);
  return (PyObject *)request;
}

static PyObject *links_connect(Links *self, PyObject *arguments) {
  int peer;
  struct end incoming = {0}, outgoing = {0};
  if (!PyArg_ParseTuple(arguments, "iO&O&O&O&O", &peer, as_address, &self->links.bell, as_address,
                        &incoming.ring, as_address, &incoming.peers_bell, as_address,
                        &outgoing.ring, &(PyObject *){NULL}) ||
      (self->mappings && PyList_Append(self->mappings, arguments)))
    return NULL;
  outgoing.peers_bell = incoming.peers_bell;
  self->links.ends[peer][false] = incoming, self->links.ends[peer][true] = outgoing;
  Py_RETURN_NONE;
}

static PyObject *links_pending(Links *self, PyObject *Py_UNUSED(nothing)) {
  // First a list of all, because letting go of an array can run any code.
  PyObject *all = PyList_New(0), *pending = all ? PyList_New(0) : NULL;
  for (Request *each = self->oldest; pending && each; each = each->later)
    if (PyList_Append(all, (PyObject *)each)) Py_CLEAR(pending);
  for (int k = 0; pending && k < PyList_GET_SIZE(all); k++) {
    Request *each = (Request *)PyList_GET_ITEM(all, k);
    if (!each->batch.left) let_go(each);
    else if (PyList_Append(pending, (PyObject *)each)) Py_CLEAR(pending);
  }
  Py_XDECREF(all);
  return pending;
}

static PyObject *links_firsts(Links *self, PyObject *Py_UNUSED(nothing)) {
  struct message *messages = PyMem_New(struct message, 2 * self->size);
  if (!messages) return PyErr_NoMemory();
  int count = first_messages(&self->links, messages);
#define REQUEST_OF(k) ((PyObject *)((char *)messages[k].batch - offsetof(Request, batch)))
  for (int k = 0; k < count; k++) Py_INCREF(REQUEST_OF(k));
  PyObject *firsts = PyList_New(count);
  for (int k = 0; k < count; k++) {
    struct envelope envelope = messages[k].envelope;
    PyObject *first = Py_BuildValue("NLL", REQUEST_OF(k), envelope.peer, envelope.is_send);
    if (!first) Py_CLEAR(firsts);
    if (firsts) PyList_SET_ITEM(firsts, k, first);
    else Py_XDECREF(first);
  }
  PyMem_Free(messages);
  return firsts;
}

static bool await_stale(Links *self) {
  for (int idle = 0; !is_stopped(&self->links);) {
    uint64_t oldest = self->oldest_serial, latest = self->latest_serial;
    sleep_for(1);
    if (oldest && oldest == self->oldest_serial) return true;
    idle = oldest || latest != self->latest_serial ? 0 : idle + 1;
    if (idle < IDLE_TICKS) continue;
    self->is_parked = true;
    if (!self->oldest_serial && !is_stopped(&self->links))
      syscall(SYS_futex, &self->is_parked, FUTEX_WAIT, true, NULL, NULL, 0);
    self->is_parked = false;
    idle = 0;
  }
  return false;
}

static PyObject *links_await_stale(Links *self, PyObject *Py_UNUSED(nothing)) {
  bool is_stale;
  Py_BEGIN_ALLOW_THREADS
  is_stale = await_stale(self);
  Py_END_ALLOW_THREADS
  return PyBool_FromLong(is_stale);
}

static PyObject *links_close(Links *self, PyObject *Py_UNUSED(nothing)) {
  stop(&self->links);
  unpark(self);
  while (self->oldest) let_go(self->oldest);
  Py_CLEAR(self->mappings);
  Py_CLEAR(self->start_thread);
  Py_RETURN_NONE;
}

static PyObject *links_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {"size", "slot_bytes", "wait", "start_thread", "timer", NULL};
  int size;
  Py_ssize_t slot_bytes;
  PyObject *wait, *start_thread, *timer;
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "$inOOO", names, &size, &slot_bytes, &wait,
                                   &start_thread, &timer))
    return NULL;
  Links *self = (Links *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->size = size, self->wait = Py_NewRef(wait), self->start_thread = Py_NewRef(start_thread);
  self->timer = (Timer *)Py_NewRef(timer);
  self->links.slot_bytes = slot_bytes, self->links.generation = generation;
  if ((self->links.ends = PyMem_Calloc(size, sizeof *self->links.ends)) &&
      (self->mappings = PyList_New(0)))
    return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static int links_traverse(Links *self, visitproc visit, void *arg) {
  Py_VISIT(self->wait);
  Py_VISIT(self->start_thread);
  return 0;
}

static void links_dealloc(Links *self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->mappings);
  Py_XDECREF(self->start_thread);
  Py_DECREF(self->wait), Py_DECREF(self->timer);
  PyMem_Free(self->links.ends);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef links_methods[] = {
    {"connect", (PyCFunction)links_connect, METH_VARARGS,
     "Take a peer, the addresses of our bell and ring and of its own, and their owner."},
    {"launcher", (PyCFunction)links_launcher, METH_O, "For the dispatcher, given the envelopes."},
    {"post", (PyCFunction)links_post, METH_VARARGS,
     "Take envelopes, addresses, their owner, and the entry of a non-blocking call or None."},
    {"pending", (PyCFunction)links_pending, METH_NOARGS, "Non-blocking requests, oldest first."},
    {"firsts", (PyCFunction)links_firsts, METH_NOARGS,
     "(request, peer, is_send) for the first message of each direction."},
    {"await_stale", (PyCFunction)links_await_stale, METH_NOARGS,
     "Block until a request has stayed for a while. False once the links have stopped."},
    {"close", (PyCFunction)links_close, METH_NOARGS, "Drop all messages, and unmap the rings."},
    {0},
};

static PyTypeObject LinksType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shared_memory_kernels.Links",
    .tp_basicsize = sizeof(Links),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = links_new,
    .tp_traverse = (traverseproc)links_traverse,
    .tp_dealloc = (destructor)links_dealloc,
    .tp_methods = links_methods,
};

static void count_fork(void) { generation++; }

int add_transfer_types(PyObject *module) {
  pthread_atfork(NULL, NULL, count_fork);
  return PyType_Ready(&RequestType) ?: PyModule_AddType(module, &LinksType);
}
