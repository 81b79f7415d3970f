#include "device.h"

#include <signal.h>
#include <structmember.h>
#include <time.h>

#include "holding.h"

struct event *retain(struct event *event) {
  if (event) atomic_fetch_add(&event->references, 1);
  return event;
}

void release(struct event *event) {
  if (!event || atomic_fetch_sub(&event->references, 1) > 1) return;
  Device *device = event->device;
  pthread_mutex_lock(&device->spare_lock);
  event->next_spare = device->spare_events, device->spare_events = event;
  pthread_mutex_unlock(&device->spare_lock);
}

static int take_event(Device *device, struct event **taken) {
  pthread_mutex_lock(&device->spare_lock);
  struct event *event = device->spare_events;
  if (event) device->spare_events = event->next_spare;
  pthread_mutex_unlock(&device->spare_lock);
  if (!event) {
    void *handle;
    TRY(device->driver.cuEventCreate(&handle, EVENT_WITHOUT_TIMING));
    if (!(event = malloc(sizeof *event))) return OUT_OF_MEMORY;
    event->handle = handle, event->device = device;
  }
  event->references = 1;
  *taken = event;
  return 0;
}

int record(Device *device, struct event **event, void *stream) {
  struct event *earlier = *event;
  if (!earlier || earlier->references > 1) {
    TRY(take_event(device, event));
    release(earlier);
  }
  return device->driver.cuEventRecord((*event)->handle, stream);
}

int await(const struct event *event, void *stream) {
  return event->device->driver.cuStreamWaitEvent(stream, event->handle, 0);
}

bool has_happened(const struct event *event) {
  const struct driver *driver = &event->device->driver;
  int mode = RELAXED_CAPTURE;  // or the question would spoil another thread's capture
  driver->cuThreadExchangeStreamCaptureMode(&mode);
  int status = driver->cuEventQuery(event->handle);
  driver->cuThreadExchangeStreamCaptureMode(&mode);
  return status != NOT_READY;
}

int find_capture(Device *device, void *stream, uint64_t *capture) {
  int status = 0;
  // The default stream cannot be captured, and asking can disturb a capture.
  if (stream) TRY(device->driver.cuStreamGetCaptureInfo(stream, &status, capture, 0, 0, 0));
  *capture = status ? *capture + 1 : 0;
  return 0;
}

uint64_t stream_id(Device *device, void *stream, uint64_t capture) {
  uint64_t id = (uintptr_t)stream;  // asking could spoil a capture
  if (!capture) device->driver.cuStreamGetId(stream, &id);
  return id;
}

int own_stream(Device *device, struct order *order, void **stream) {
  if (!order->own_stream)
    TRY(device->driver.cuStreamCreateWithPriority(&order->own_stream, NON_BLOCKING,
                                                  device->highest_priority));
  *stream = order->own_stream;
  return 0;
}

int follow(struct order *order, void *stream, uint64_t capture) {
  const struct position *latest = latest_of(order, capture);
  bool must_wait = latest->event && latest->capture == capture &&
                   latest->stream_id != stream_id(latest->event->device, stream, capture);
  return must_wait ? await(latest->event, stream) : 0;
}

void set_latest(struct order *order, struct position position) {
  struct position *latest = latest_of(order, position.capture);
  retain(position.event);
  release(latest->event);
  *latest = position;
}

void forget(Device *device, struct order *order) {
  release(order->eager.event), release(order->captured.event);
  if (order->own_stream) device->driver.cuStreamDestroy(order->own_stream);
  *order = (struct order){0};
}

int launch_copies(Device *device, const struct copy *copies, int count, void *stream) {
  enum { THREADS = 256, MOST_BLOCKS = 1 << 16 };
  for (const struct copy *copy = copies; copy < copies + count; copy++) {
    int64_t blocks = (copy->count + THREADS - 1) / THREADS;
    if (blocks)
      TRY(device->driver.cuLaunchKernel(device->copy, blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS,
                                        1, 1, THREADS, 1, 1, 0, stream, (void **)&copy, NULL));
  }
  return 0;
}

void *enter_context(Device *device) {
  void *previous = NULL;
  device->driver.cuCtxGetCurrent(&previous);
  if (previous != device->context) device->driver.cuCtxSetCurrent(device->context);
  return previous;
}

void leave_context(Device *device, void *previous) {
  if (previous != device->context) device->driver.cuCtxSetCurrent(previous);
}

bool start_thread(void *(*run)(void *), void *argument) {
  sigset_t all, previous;  // signals are for Python's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  bool has_started = !pthread_create(&thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  return has_started && !pthread_detach(thread);
}

static bool find_functions(PyObject *find, struct driver *table) {
  FOR_EACH_DRIVER_FUNCTION(FIND_FUNCTION)
  return true;
}

// A device is never freed, because a thread without the GIL may be using it.
static PyObject *device_new(PyTypeObject *type, PyObject *none, PyObject *keywords) {
  static char *names[] = {"find",           "context",     "highest_priority",
                          "current_stream", "wake_reaper", "most_held_bytes", NULL};
  Device *self = (Device *)type->tp_alloc(type, 0);
  PyObject *find;
  if (!self ||
      !PyArg_ParseTupleAndKeywords(none, keywords, "$OO&iOOL", names, &find, as_address,
                                   &self->context, &self->highest_priority, &self->current_stream,
                                   &self->wake_reaper, &self->most_held_bytes) ||
      !find_functions(find, &self->driver) || !(self->unlaunched = PySet_New(NULL)) ||
      !(self->parked = PyList_New(0)) || !(self->connecting = PyList_New(0)))
    return NULL;
  Py_INCREF(self->current_stream), Py_INCREF(self->wake_reaper);
  pthread_mutex_init(&self->spare_lock, NULL), pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->has_pending, NULL);
  return Py_NewRef(self);
}

static PyObject *device_use_kernels(Device *self, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "O&O&O&", as_address, &self->copy, as_address, &self->mark,
                        as_address, &self->transfer))
    return NULL;
  Py_RETURN_NONE;
}

PyTypeObject DeviceType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cuda_runtime.Device",
    .tp_basicsize = sizeof(Device),
    .tp_new = device_new,
    .tp_methods =
        (PyMethodDef[]){
            {"use_kernels", (PyCFunction)device_use_kernels, METH_VARARGS, "copy, mark, transfer"},
            {"take_finished", (PyCFunction)take_finished, METH_NOARGS, "What need not be held."},
            {"let_reaper_sleep", (PyCFunction)let_reaper_sleep, METH_NOARGS, "If nothing is held."},
            {0}},
    .tp_members =
        (PyMemberDef[]){{"own_capture", T_ULONGLONG, offsetof(Device, own_capture), 0, NULL},
                        {"parked", T_OBJECT, offsetof(Device, parked), READONLY, NULL},
                        {"connecting", T_OBJECT, offsetof(Device, connecting), READONLY, NULL},
                        {"most_held_bytes", T_LONGLONG, offsetof(Device, most_held_bytes), 0, NULL},
                        {0}},
};
