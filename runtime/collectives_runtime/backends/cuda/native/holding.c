#include "holding.h"

#include <time.h>

#include "request.h"

// Asking about an event costs a quarter of a launch, so calls share one until they hold this much,
// or this long has passed, because a small view can keep a large array alive.
enum { BATCH_BYTES = 32 << 20, BATCH_NS = 2 * 1000 * 1000 };

struct batch {
  const void *order;
  struct event *event;
  PyObject *arrays;
  int64_t bytes;
  bool is_sealed, has_finished;
  struct batch *next;
};

static bool wake_reaper(Device *device) {
  if (device->is_reaper_awake) return true;
  device->is_reaper_awake = true;
  PyObject *result = PyObject_CallNoArgs(device->wake_reaper);
  Py_XDECREF(result);
  return result;
}

bool hold(Device *device, const void *order, struct event *event, PyObject *arrays, int64_t bytes) {
  struct batch *batch = device->newest;
  if (!batch || batch->is_sealed || !order || batch->order != order) {
    PyObject *list = PyList_New(0);
    if (!list) return false;
    if (!(batch = PyMem_Malloc(sizeof *batch))) return Py_DECREF(list), PyErr_NoMemory();
    *batch = (struct batch){order, .arrays = list};
    *(device->newest ? &device->newest->next : &device->oldest) = batch;
    device->newest = batch;
  }
  release(batch->event), batch->event = retain(event);
  batch->bytes += bytes, device->held_bytes += bytes, device->room_bytes -= bytes;
  return !PyList_Append(batch->arrays, arrays) && wake_reaper(device);
}

bool hold_unlaunched(Device *device, PyObject *request) {
  return !PySet_Add(device->unlaunched, request) && wake_reaper(device);
}

static bool drop_launched_requests(Device *device) {
  if (!PySet_GET_SIZE(device->unlaunched)) return true;
  PyObject *requests = PySequence_List(device->unlaunched);
  for (Py_ssize_t k = 0; requests && k < PyList_GET_SIZE(requests); k++) {
    PyObject *request = PyList_GET_ITEM(requests, k);
    if (!((Request *)request)->unlaunched) PySet_Discard(device->unlaunched, request);
  }
  Py_XDECREF(requests);
  return requests;
}

static void find_finished(Device *device, struct batch *batches) {
  void *context = enter_context(device);
  const void *stalled = NULL;
  for (struct batch *batch = batches; batch; batch = batch->next) {
    batch->is_sealed = true;
    if (batch->order && batch->order == stalled) continue;
    if (!(batch->has_finished = has_happened(batch->event))) stalled = batch->order;
  }
  leave_context(device, context);
}

PyObject *take_finished(Device *device, PyObject *Py_UNUSED(nothing)) {
  PyObject *finished = drop_launched_requests(device) ? PyList_New(0) : NULL;
  if (!finished) return NULL;
  // Other threads may add batches while we ask about these.
  struct batch *batches = device->oldest, *kept = NULL, *last_kept = NULL;
  device->oldest = device->newest = NULL;
  device->askers++;
  if (batches) WITHOUT_GIL(find_finished(device, batches));
  device->askers--;
  for (struct batch *batch = batches, *next; batch; batch = next) {
    next = batch->next;
    if (batch->has_finished && !PyList_Append(finished, batch->arrays)) {
      device->held_bytes -= batch->bytes;
      Py_DECREF(batch->arrays), release(batch->event), PyMem_Free(batch);
    } else {
      *(last_kept ? &last_kept->next : &kept) = batch, last_kept = batch;
    }
  }
  if (kept) {
    last_kept->next = device->oldest, device->oldest = kept;
    if (!device->newest) device->newest = last_kept;
  }
  if (PyErr_Occurred()) Py_CLEAR(finished);
  return finished;
}

// Whether `order` may hold more than its latest batch.
static bool is_ahead(const Device *device, const void *order) {
  int batches = 0;
  for (const struct batch *batch = device->oldest; batch; batch = batch->next)
    batches += batch->order == order;
  return batches > 1 || device->askers;
}

bool free_finished(Device *device, const void *order) {
  if (PyList_GET_SIZE(device->parked) && PyList_SetSlice(device->parked, 0, PY_SSIZE_T_MAX, NULL))
    return false;
  if (!device->held_bytes || (device->room_bytes > 0 && now_ns() < device->due_ns)) return true;
  device->room_bytes = BATCH_BYTES, device->due_ns = now_ns() + BATCH_NS;
  for (;;) {  // each call has its own deadline
    PyObject *finished = take_finished(device, NULL);
    Py_XDECREF(finished);
    if (!finished || PyErr_CheckSignals()) return false;
    if (device->held_bytes <= device->most_held_bytes || !is_ahead(device, order)) return true;
    WITHOUT_GIL(nanosleep(&(struct timespec){0, 50 * 1000}, NULL));
  }
}

PyObject *let_reaper_sleep(Device *device, PyObject *Py_UNUSED(nothing)) {
  device->is_reaper_awake =
      device->oldest || device->held_bytes || PySet_GET_SIZE(device->unlaunched);
  return PyBool_FromLong(!device->is_reaper_awake);
}
