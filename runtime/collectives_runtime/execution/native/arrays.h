// Reading and allocating NumPy arrays, CuPy arrays and tensors.
#pragma once

#include "common.h"
#include "device.h"

// Arrays with more take the slow path.
enum { MOST_AXES = 16 };

struct shape {
  int ndim;
  int64_t lengths[MOST_AXES];
};

// An array of any library.
struct array {
  char *data;
  bool is_on_device, is_tensor, is_read_only;
  // Borrowed from the array, or kept for good.
  PyArray_Descr *dtype;
  struct shape shape;
  // In bytes.
  int64_t strides[MOST_AXES];
};

static inline bool is_same_shape(const struct shape *a, const struct shape *b) {
  if (a->ndim != b->ndim) return false;
  for (int axis = 0; axis < a->ndim; axis++)
    if (a->lengths[axis] != b->lengths[axis]) return false;
  return true;
}

// Each of these may leave an exception set when it gives false or NULL.

// Takes over `tuple`, which may be NULL.
bool take_shape(PyObject *tuple, struct shape *shape);

// `device` is NULL on the host.
bool read_array(PyObject *object, const struct device *device, struct array *array);

// Whether using the tensor would cut its gradient, of which the slow path warns.
bool would_cut_gradient(PyObject *tensor);

// Dense arrays. NULL also if there is no memory behind one, as under a mode of PyTorch's that only
// traces. A tensor gets the type and device of `like`; `*options` caches them, with the strides.
PyObject *new_array(const struct shape *shape, PyArray_Descr *dtype, const struct device *device,
                    char **data);
PyObject *new_tensor(const struct shape *shape, PyObject *like, PyObject **options, char **data);
PyObject *new_tensor_like(PyObject *dense, char **data);
