// We do not see a graph's launch, so the GPU has to find out when one runs beside another, or
// beside an eager call, or is not the one that its peers run. sync.cuh has that side.
#pragma once

#include "device.h"

// As LaunchAddresses: cuLaunchKernelEx, its arguments, and the stream within `config`.
struct kernel {
  int (*launch)(void *config, void *function, void *parameters, void *extra);
  void *config, **stream, *function, **parameters;
  // Of the group whose workspace it uses, or NULL.
  struct Queue *queue;
};

// Those that hold one group's kernels.
struct graphs {
  // How many the user has captured, which all ranks do together.
  uint32_t count;
  // The latest capture, and its last kernel.
  uint64_t capture;
  void *node;
  // The end of the calls from before the first, which took no lock. It is kept for good.
  struct event *unlocked;
};

// For PyArg_Parse's "O&".
int as_kernel(PyObject *addresses, void *kernel);
int start_kernel(const struct kernel *kernel, void *stream);

// The functions of the module.
PyObject *launch_kernel(PyObject *module, PyObject *arguments);
PyObject *for_graphs(PyObject *module, PyObject *arguments);
