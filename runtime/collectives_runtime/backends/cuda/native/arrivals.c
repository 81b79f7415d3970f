#include "arrivals.h"

#include <stddef.h>

enum { LONGEST_WAIT_NS = 75 * 1000 * 1000 };

// Of recent calls, until their stamps are collected. The sampler's lock guards them.
enum { WAITED = 4096 };
static struct waited {
  uint64_t call;
  int64_t ns;
} waited[WAITED];

int arrive(Arrivals *self, const Device *device, uint32_t value, bool waits, uint64_t call,
           void *stream) {
  struct memory_operation operations[MAX_RANKS] = {
      {WRITE_VALUE_32, self->words[0].on_device, .value = value}};
  int count = waits ? self->count : 1;
  for (int k = 1; k < count; k++)
    operations[k] = (struct memory_operation){WAIT_VALUE_32, self->words[k].on_device, value,
                                              .flags = AT_LEAST};
  if (waits) {
    typeof(*self->waits) *wait = &self->waits[self->wait_count % TIMED_WAITS];
    atomic_store_explicit(&wait->call, call, memory_order_relaxed);
    atomic_store_explicit(&wait->value, value, memory_order_relaxed);
    atomic_store_explicit(&self->wait_count, self->wait_count + 1, memory_order_release);
    self->awaited = value;
  }
  return device->driver.cuStreamBatchMemOp(stream, count, operations, 0);
}

static bool is_behind(uint32_t word, uint32_t value) { return (int32_t)(word - value) < 0; }

static struct waited *waited_by(uint64_t call) { return &waited[(call ^ call >> 32) % WAITED]; }

int64_t wait_before_kernel(uint64_t call) {
  struct waited *found = waited_by(call);
  return found->call == call ? found->ns : 0;
}

// A word that a peer's thread has written matches no wait.
static void note_wait(Arrivals *self) {
  for (uint32_t back = 1, count = self->wait_count; back <= TIMED_WAITS; back++) {
    typeof(*self->waits) *wait = &self->waits[(count - back) % TIMED_WAITS];
    if (wait->value != self->waited_for || !wait->call) continue;
    struct waited *found = waited_by(wait->call);
    found->ns = self->waited_ns;
    found->call = wait->call;
    return;
  }
}

static bool look(struct sampled *sampled, int64_t looked_at, int64_t now) {
  Arrivals *self = (Arrivals *)((char *)sampled - offsetof(Arrivals, sampled));
  uint32_t own = *self->words[0].on_host, awaited = self->awaited;
  // A peer that gave up on us has written our word, and our stream may be waiting all the same.
  if (is_behind(awaited, own)) own = awaited;
  int64_t waited_ns = (self->waited_for == own ? self->waited_ns : 0) + now - looked_at;
  bool has_moved = self->waited_for != own;
  self->waited_for = own, self->waited_ns = 0;
  for (int k = 1; k < self->count; k++) {
    uint32_t theirs = *self->words[k].on_host;
    if (!is_behind(theirs, own)) continue;
    if (!self->waited_ns) self->waited_ns = waited_ns, note_wait(self);
    // Also those that are queued behind it, or a failed group would take this long for each.
    if (waited_ns > LONGEST_WAIT_NS)
      atomic_compare_exchange_strong(self->words[k].on_host, &theirs, awaited + 1);
  }
  bool is_timed = self->waits[(self->wait_count - 1) % TIMED_WAITS].call;
  return is_timed && (self->waited_ns || own != awaited || has_moved);
}

static bool read_words(Arrivals *self, PyObject *words) {
  for (; self->count < PyList_GET_SIZE(words) && self->count < MAX_RANKS; self->count++) {
    typeof(*self->words) *word = &self->words[self->count];
    if (!PyArg_ParseTuple(PyList_GET_ITEM(words, self->count), "O&O&", as_address, &word->on_host,
                          as_address, &word->on_device))
      return false;
  }
  return true;
}

static PyObject *arrivals_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(none)) {
  PyObject *owner, *words;
  if (!PyArg_ParseTuple(arguments, "OO!", &owner, &PyList_Type, &words)) return NULL;
  Arrivals *self = (Arrivals *)type->tp_alloc(type, 0);
  if (!self || !read_words(self, words)) return Py_XDECREF(self), NULL;
  self->owner = Py_NewRef(owner);
  self->sampled.look = look;
  if (!start_sampling(&self->sampled)) Py_CLEAR(self);
  return (PyObject *)self;
}

static void arrivals_dealloc(Arrivals *self) {
  if (self->owner) {
    stop_sampling(&self->sampled);
    // Nobody could end a wait from now on.
    for (int k = 1; k < self->count; k++)
      if (is_behind(*self->words[k].on_host, self->awaited))
        *self->words[k].on_host = self->awaited;
    Py_DECREF(self->owner);
  }
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject ArrivalsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Arrivals",
    .tp_doc = "Takes the owner, and each word's address on the host and on the GPU.",
    .tp_basicsize = sizeof(Arrivals),
    .tp_new = arrivals_new,
    .tp_dealloc = (destructor)arrivals_dealloc,
};
