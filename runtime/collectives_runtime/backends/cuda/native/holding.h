// Keeps arrays alive until the GPU has finished the calls that use them.
//
// CuPy reuses memory in the order of the stream that it was allocated on, and JAX at once. Neither
// knows of a call that still waits for a peer. All of this needs the GIL, and false means that an
// exception is set.
#pragma once

#include "device.h"

// Holds `arrays` until `event`. Events that are given with one `order`, unless that is NULL, happen
// one after another. It frees nothing, so it may be called during a capture.
bool hold(Device *device, const void *order, struct event *event, PyObject *arrays, int64_t bytes);

// Holds a request until all its messages have been launched.
bool hold_unlaunched(Device *device, PyObject *request);

// After a call outside any capture: from time to time, frees what has finished. A host that runs
// far ahead of `order` would fill the GPU's memory, and so has to wait.
bool free_finished(Device *device, const void *order);

// Device's methods, for device/reaper.py.
PyObject *take_finished(Device *device, PyObject *nothing);
PyObject *let_reaper_sleep(Device *device, PyObject *nothing);
