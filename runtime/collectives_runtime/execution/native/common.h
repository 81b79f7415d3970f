// What the dispatcher's files share: NumPy's C interface, PyTorch's hooks, and attribute names.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stddef.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL dispatcher_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "dlpack.h"
#include "launcher.h"

// All NULL until `introduce_torch`. Subclasses of a tensor may mean anything, so only these two
// types are read.
extern struct torch {
  const struct dl_exchange_api *api;
  PyTypeObject *tensor_type, *parameter_type;
  PyObject *numpy_dtype, *empty_like, *empty_strided, *increment_version, *is_grad_enabled;
} torch;

#define FOR_EACH_NAME(X)                                                                          \
  X(_c_contiguous) X(buffer) X(data) X(device) X(device_id) X(dtype) X(extents) X(is_conj)        \
  X(is_neg) X(ptr) X(shape) X(starts) X(strides) X(refusal) X(check) X(interrupted) X(recorder)   \
  X(requires_grad) X(retract) X(tolist)

#define DECLARE_NAME(name) PyObject *name;
extern struct names {
  FOR_EACH_NAME(DECLARE_NAME)
} names;

// These take over `value`, which may be NULL after an error, and return whether to go on.
static inline bool is_same(PyObject *value, PyObject *expected) {
  Py_XDECREF(value);
  return value == expected;
}

static inline bool take_int(PyObject *value, int64_t *result) {
  if (!value) return false;
  *result = PyLong_AsLongLong(value);
  Py_DECREF(value);
  return *result != -1 || !PyErr_Occurred();
}
