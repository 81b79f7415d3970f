#include "stamps.h"

#include "arrivals.h"

enum { LONG_NAP_NS = 40 * 1000 * 1000, SHORT_NAP_NS = 10 * 1000 * 1000 };
enum { LONGEST_POLL_NS = 500 * 1000 * 1000, PATIENCE_SECONDS = 1 };

static int fetch(Collector *self, const void *on_device, size_t bytes) {
  char *to = (char *)self->copy + ((char *)on_device - (char *)self->stamps);
  return self->device->driver.cuMemcpyDtoHAsync(to, on_device, bytes, self->stream);
}

static int fetch_stamps(Collector *self, uint32_t first, uint32_t count) {
  uint32_t at = first % STAMPS, straight = count < STAMPS - at ? count : STAMPS - at;
  if (straight) TRY(fetch(self, &self->stamps->ring[at], straight * sizeof(struct stamp)));
  if (count == straight) return 0;
  return fetch(self, self->stamps->ring, (count - straight) * sizeof(struct stamp));
}

// Polls, because a wait in the driver would spin, and could not be given up.
static int await_copies(Collector *self) {
  int status = NOT_READY;
  for (long nap = 20 * 1000; status == NOT_READY && nap < LONGEST_POLL_NS; nap *= 2) {
    nanosleep(&(struct timespec){0, nap}, NULL);
    status = self->device->driver.cuStreamQuery(self->stream);
  }
  return status;
}

// The two clocks drift apart, but a kernel must have begun between two of the host's times.
static int64_t on_host(Collector *self, int64_t time, int64_t earliest, int64_t latest) {
  if (time + self->clock_offset < earliest) self->clock_offset = earliest - time;
  if (time + self->clock_offset > latest) self->clock_offset = latest - time;
  return time + self->clock_offset;
}

// Returns whether there is nothing more to learn of it.
static bool read_stamp(Collector *self, struct unfinished *part, int64_t now) {
  const struct stamp *stamp = &self->copy->ring[part->ticket % STAMPS];
  if (stamp->begin.inverted_ticket != ~part->ticket) return false;
  if (!part->label.call) {
    int64_t waited = stamp->label.is_later_part ? 0 : wait_before_kernel(stamp->label.call);
    part->start = on_host(self, stamp->begin.time, self->looked_at, now) - waited;
    part->start_on_gpu = stamp->begin.time - waited;
    note_begin(self->times, part->label = stamp->label, part->start);
  }
  if (stamp->end.inverted_ticket != ~part->ticket) return false;
  if (!stamp->end.time) note_failure(self->times, part->label);
  else
    note_end(self->times, part->label, stamp->begin.detail, stamp->end.detail, part->start,
             part->start + stamp->end.time - part->start_on_gpu);
  return true;
}

static void lose(Collector *self, const struct unfinished *part) {
  if (part->label.call) note_failure(self->times, part->label);
  self->times->lost++;
}

// Under the lock. Gives how many stamps were new.
static int collect(Collector *self, uint32_t *count) {
  int64_t looked_at = now_ns();
  TRY(fetch(self, &self->stamps->tickets, sizeof self->stamps->tickets));
  TRY(await_copies(self));
  uint32_t end = self->copy->tickets;
  if ((*count = end - self->next_ticket) > STAMPS)
    self->times->lost += *count - STAMPS, *count = STAMPS, self->next_ticket = end - STAMPS;
  if (!*count && !self->unfinished_count) return self->looked_at = looked_at, 0;
  for (int k = 0; k < self->unfinished_count; k++)
    TRY(fetch_stamps(self, self->unfinished[k].ticket, 1));
  TRY(fetch_stamps(self, self->next_ticket, *count));
  TRY(await_copies(self));
  pthread_mutex_lock(&sampler_lock);
  int kept = 0;
  int64_t now = now_ns();
  for (int k = 0; k < self->unfinished_count; k++) {
    struct unfinished part = self->unfinished[k];
    if (end - part.ticket > STAMPS) lose(self, &part);
    else if (!read_stamp(self, &part, now)) self->unfinished[kept++] = part;
  }
  for (; self->next_ticket != end; self->next_ticket++) {
    struct unfinished part = {.ticket = self->next_ticket};
    if (read_stamp(self, &part, now)) continue;
    if (kept < MOST_UNFINISHED) self->unfinished[kept++] = part;
    else lose(self, &part);
  }
  self->unfinished_count = kept, self->looked_at = looked_at;
  pthread_mutex_unlock(&sampler_lock);
  return 0;
}

// Gives how many stamps were new. It gives up on a thread that the driver keeps waiting. An error
// is the context's, and so the rank's next call reports it.
static uint32_t collect_now(Collector *self, bool is_last) {
  const struct driver *driver = &self->device->driver;
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += PATIENCE_SECONDS;
  uint32_t count = 0;
  bool has_lock = !self->is_stopped && !pthread_mutex_timedlock(&self->lock, &deadline);
  if (has_lock && !self->is_stopped) {
    int mode = RELAXED_CAPTURE;  // or the copies would spoil a capture
    void *context = enter_context(self->device);
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    int error = collect(self, &count);
    is_last |= error && error != NOT_READY;
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    leave_context(self->device, context);
  }
  if (is_last) self->is_stopped = true;
  if (has_lock) pthread_mutex_unlock(&self->lock);
  return count;
}

static void *keep_collecting(void *collector) {
  Collector *self = collector;
  for (uint32_t count = 0; !self->is_stopped;) {
    nanosleep(&(struct timespec){0, count > STAMPS / 32 ? SHORT_NAP_NS : LONG_NAP_NS}, NULL);
    count = self->is_paused ? 0 : collect_now(self, false);
  }
  return NULL;
}

static PyObject *collector_collect(Collector *self, PyObject *Py_UNUSED(nothing)) {
  WITHOUT_GIL(sample_now(); collect_now(self, false));
  Py_RETURN_NONE;
}

static PyObject *collector_pause(Collector *self, PyObject *is_paused) {
  if ((self->is_paused = is_paused == Py_True)) WITHOUT_GIL(quiet_sampler());
  Py_RETURN_NONE;
}

static PyObject *collector_stop(Collector *self, PyObject *Py_UNUSED(nothing)) {
  WITHOUT_GIL(sample_now(); collect_now(self, true));
  Py_RETURN_NONE;
}

static PyObject *collector_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"device", "times", "stamps", "copy", "stream", "clock_offset", "owner",
                          NULL};
  Collector *self = (Collector *)type->tp_alloc(type, 0);
  if (!self || !PyArg_ParseTupleAndKeywords(none, keywords, "$O!O&O&O&O&LO", names, &DeviceType,
                                            &self->device, as_address, &self->times, as_address,
                                            &self->stamps, as_address, &self->copy, as_address,
                                            &self->stream, &self->clock_offset, &self->owner))
    return Py_XDECREF(self), NULL;
  pthread_mutex_init(&self->lock, NULL);
  Py_INCREF(self->owner);
  if (!start_thread(keep_collecting, Py_NewRef(self)))
    return PyErr_Format(PyExc_OSError, "a thread could not be started");
  return (PyObject *)self;
}

PyTypeObject CollectorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Collector",
    .tp_basicsize = sizeof(Collector),
    .tp_new = collector_new,
    .tp_methods =
        (PyMethodDef[]){
            {"collect", (PyCFunction)collector_collect, METH_NOARGS, "Now, as its thread does."},
            {"pause", (PyCFunction)collector_pause, METH_O, "True rests both threads."},
            {"stop", (PyCFunction)collector_stop, METH_NOARGS, "Collect for the last time."},
            {0}},
};
