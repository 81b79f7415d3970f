// The functions of CUDA's driver that we call. Python finds them, so nothing here needs CUDA's
// headers, and the tests can put a driver of their own in their place.
#pragma once

#define PY_SSIZE_T_CLEAN
#include "launcher.h"
#include "record.h"

// CUstreamBatchMemOpParams.
struct memory_operation {
  int kind;
  void *address;
  uint64_t value;
  unsigned flags;
  uint64_t unused[2];
};
enum { WAIT_VALUE_32 = 1, WRITE_VALUE_32 = 2, AT_LEAST = 0 };

#define FOR_EACH_DRIVER_FUNCTION(X)                                                              \
  X(cuCtxGetCurrent, void **context)                                                             \
  X(cuCtxSetCurrent, void *context)                                                              \
  X(cuEventCreate, void **event, unsigned flags)                                                 \
  X(cuEventQuery, void *event)                                                                   \
  X(cuEventRecord, void *event, void *stream)                                                    \
  X(cuGraphKernelNodeGetParams, void *node, void *parameters)                                    \
  X(cuGraphKernelNodeSetParams, void *node, const void *parameters)                              \
  X(cuLaunchKernel, void *function, unsigned blocks, unsigned, unsigned, unsigned threads,       \
    unsigned, unsigned, unsigned shared_bytes, void *stream, void **parameters, void **extra)    \
  X(cuMemcpyDtoHAsync, void *to, const void *from, size_t bytes, void *stream)                   \
  X(cuMemsetD8Async, void *address, unsigned char value, size_t bytes, void *stream)             \
  X(cuStreamBatchMemOp, void *stream, unsigned count, struct memory_operation *, unsigned flags)  \
  X(cuStreamCreateWithPriority, void **stream, unsigned flags, int priority)                     \
  X(cuStreamDestroy, void *stream)                                                               \
  X(cuStreamGetCaptureInfo, void *stream, int *status, uint64_t *id, void *, void *, void *)     \
  X(cuStreamGetId, void *stream, uint64_t *id)                                                   \
  X(cuStreamQuery, void *stream)                                                                 \
  X(cuStreamWaitEvent, void *stream, void *event, unsigned flags)                                \
  X(cuStreamWriteValue32, void *stream, void *address, uint32_t value, unsigned flags)           \
  X(cuThreadExchangeStreamCaptureMode, int *mode)

#define DECLARE_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
struct driver {
  FOR_EACH_DRIVER_FUNCTION(DECLARE_FUNCTION)
};

// Sets the function `name` of `table` to the address that `find("name")` gives.
#define FIND_FUNCTION(name, ...)                                       \
  {                                                                    \
    PyObject *address = PyObject_CallFunction(find, "s", #name);       \
    bool is_found = address && as_address(address, &table->name);      \
    Py_XDECREF(address);                                               \
    if (!is_found) return false;                                       \
  }

enum { OUT_OF_MEMORY = 2, NOT_READY = 600 };
enum { EVENT_WITHOUT_TIMING = 2, NON_BLOCKING = 1, RELAXED_CAPTURE = 2 };

// A function that returns int gives 0, CUDA's error, or the negative of NCCL's. It needs no GIL,
// and is called without it: any call of CUDA's may block, and the watchdog must still run.
#define TRY(call)               \
  do {                          \
    int error_ = (call);        \
    if (error_) return error_;  \
  } while (0)

#define WITHOUT_GIL(statement) \
  do {                         \
    Py_BEGIN_ALLOW_THREADS     \
    statement;                 \
    Py_END_ALLOW_THREADS       \
  } while (0)
