#include "arrivals.h"

#include <time.h>

// A wait is ended after one to two of these.
enum { NAP_NS = 50 * 1000 * 1000 };

// The thread must run whatever is blocked, so it takes no other lock, and never calls CUDA.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Arrivals *all;
static bool has_thread;

int arrive(Arrivals *self, const Device *device, uint32_t value, bool waits, void *stream) {
  struct memory_operation operations[MAX_RANKS] = {
      {WRITE_VALUE_32, self->words[0].on_device, .value = value}};
  int count = waits ? self->count : 1;
  for (int k = 1; k < count; k++)
    operations[k] = (struct memory_operation){WAIT_VALUE_32, self->words[k].on_device, value,
                                              .flags = AT_LEAST};
  if (waits) self->awaited = value;
  return device->driver.cuStreamBatchMemOp(stream, count, operations, 0);
}

static bool is_behind(uint32_t word, uint32_t value) { return (int32_t)(word - value) < 0; }

static void end_long_wait(Arrivals *self) {
  uint32_t own = *self->words[0].on_host, awaited = self->awaited;
  bool is_long = self->was_waiting && self->waited_for == own;
  self->was_waiting = false, self->waited_for = own;
  if (is_behind(awaited, own)) return;
  for (int k = 1; k < self->count; k++) {
    uint32_t theirs = *self->words[k].on_host;
    if (!is_behind(theirs, own)) continue;
    self->was_waiting = true;
    // Also those that are queued behind it, or a failed group would take a nap for each.
    if (is_long) atomic_compare_exchange_strong(self->words[k].on_host, &theirs, awaited);
  }
}

static void *keep_ending_long_waits(void *Py_UNUSED(nothing)) {
  pthread_mutex_lock(&lock);
  while (all) {
    for (Arrivals *each = all; each; each = each->next) end_long_wait(each);
    pthread_mutex_unlock(&lock);
    nanosleep(&(struct timespec){0, NAP_NS}, NULL);
    pthread_mutex_lock(&lock);
  }
  has_thread = false;
  pthread_mutex_unlock(&lock);
  return NULL;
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
  pthread_mutex_lock(&lock);
  self->next = all, all = self;
  bool is_watched = has_thread = has_thread || start_thread(keep_ending_long_waits, NULL);
  pthread_mutex_unlock(&lock);
  if (is_watched) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_Format(PyExc_OSError, "a thread could not be started");
}

static void arrivals_dealloc(Arrivals *self) {
  if (self->owner) {
    pthread_mutex_lock(&lock);
    Arrivals **link = &all;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    pthread_mutex_unlock(&lock);
    // Nobody could end a wait from now on.
    for (int k = 1; k < self->count; k++)
      if (is_behind(*self->words[k].on_host, self->awaited)) *self->words[k].on_host = self->awaited;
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
