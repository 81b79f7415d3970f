// What a back end gives the dispatcher, so that a call reaches it with no interpreter in between.
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// As in windows.py.
enum { MAX_SHIFTS = 4 };

// A displacement of clamp(*start, 0, limit) * stride bytes, laid out as the kernels read it.
struct shift {
  const void *start;
  uint64_t limit;
  int64_t stride;
  uint64_t width, sign_bit;
};

// As in abi.py.
enum { MAX_COPY_DIMENSIONS = 8, MAX_COPY_SHIFTS = 16 };

// A copy between strided arrays, laid out as copy.cu reads it.
struct copy {
  char *source, *target;
  // Of units, whose bytes are a power of two up to 16 that divides every address and stride.
  int64_t count;
  uint32_t unit;
  uint32_t dimensions, shift_count;
  struct {
    int64_t extent, target_stride, source_stride;
  } innermost_first[MAX_COPY_DIMENSIONS];
  // Of the source, and of the target.
  struct shift shifts[MAX_COPY_SHIFTS][2];
};

// One run of bytes, displaced by the sum of its shifts. The address is NULL where there is none.
struct operand {
  char *address;
  // Of all that the operand may cover, whatever its shifts turn out to be.
  char *end;
  // The tensor that the operand is, or is a window on; else NULL. Borrowed.
  PyObject *tensor;
  // That tensor's shape, as a tuple, if the operand is all of it. Borrowed.
  PyObject *whole_shape;
  int shift_count;
  struct shift shifts[MAX_SHIFTS];
  // Where the bytes only stand for an array with gaps: the copies that fill an input's or spread
  // an output's. The launcher that orders the call makes them, on a GPU on the stream that it
  // chooses. They are valid until it returns.
  const struct copy *copies;
  int copy_count;
};

// What goes to one position in an uneven call, and what comes from it. In bytes.
struct slice {
  int64_t send_start, send_bytes, recv_start, recv_bytes;
};

// What follows from counts that all ranks share, as those of a gather or a scatter.
struct shared_counts {
  uint32_t fingerprint;
  // In bytes: the longest piece, and where this rank's starts in the whole array.
  int64_t longest, own_start;
};

// One call, on operands that are apart or in place.
struct launch {
  // A side that has no array still has one operand.
  const struct operand *x, *out;
  int x_count, out_count;
  // In the flight recorder.
  int64_t number;
  PyObject *entry;
  // By position, in place of the counts with which the launcher was made; or NULL. They are valid
  // until it returns. An operand that they leave empty has the address NULL.
  const struct slice *slices;
  int slice_count;
  // With slices, in place of the launcher's own; or NULL if ranks know only their own counts.
  const struct shared_counts *shared_counts;

  // The current stream, and whether it is PyTorch's.
  void *stream;
  bool of_torch;

  // What owns the operands' memory: `x`, `out`, and a tuple of stand-ins. Borrowed, and each may be
  // None. A new result is left out of a blocking call, because it comes from the pool of the stream
  // that writes it.
  PyObject *owners[3];
  int64_t owned_bytes;
  bool are_all_tensors;

  // Set only for a launcher whose scheduler `starts_natively`. It then gives a new `request`.
  bool is_async;
  PyObject *request;
};

enum launch_outcome {
  LAUNCHED,
  // Nothing was done, and no exception is set.
  DECLINED,
  // An exception is set, or else only a part was launched.
  FAILED,
};

// The first member of a back end's own struct. `launch` is called with the GIL held.
struct launcher {
  enum launch_outcome (*launch)(struct launcher *self, struct launch *call);
};

// For PyArg_Parse's "O&": an int into any kind of pointer.
static inline int as_address(PyObject *number, void *pointer) {
  void *address = PyLong_AsVoidPtr(number);
  memcpy(pointer, &address, sizeof address);
  return !PyErr_Occurred();
}

#define LAUNCHER_CAPSULE "collectives.launcher"

static inline void release_launcher(PyObject *capsule) {
  Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

// For PyArg_Parse's "O&".
static inline int as_launcher(PyObject *capsule, void *pointer) {
  return !!(*(struct launcher **)pointer = PyCapsule_GetPointer(capsule, LAUNCHER_CAPSULE));
}

// `owner` keeps the launcher, and all that it points to, valid.
static inline PyObject *launcher_capsule(struct launcher *launcher, PyObject *owner) {
  PyObject *capsule = PyCapsule_New(launcher, LAUNCHER_CAPSULE, release_launcher);
  if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(owner));
  return capsule;
}

// The capsule owns a copy of the launcher, and the `arguments` from which that borrows.
static inline PyObject *capsule_of_copy(const void *launcher, size_t bytes, PyObject *arguments) {
  PyObject *owner = Py_BuildValue("NO", PyByteArray_FromStringAndSize(launcher, bytes), arguments);
  if (!owner) return NULL;
  void *copy = PyByteArray_AS_STRING(PyTuple_GET_ITEM(owner, 0));
  PyObject *capsule = launcher_capsule(copy, owner);
  Py_DECREF(owner);
  return capsule;
}
