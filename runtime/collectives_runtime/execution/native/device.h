// A GPU, as memory/streams.py's DeviceHooks describes it.
#pragma once

#include "common.h"

struct device {
  int kind, index;
  PyTypeObject *array_type;
  PyObject *current_stream;
  void *context;
  int (*get_context)(void **context);
};

// The device borrows from `hooks`.
bool parse_device(PyObject *hooks, struct device *device);

// Finds PyTorch's or CuPy's current stream. False also if the thread uses another device.
bool find_stream(const struct device *device, bool of_torch, void **stream);
