#include "counts.h"

static bool read_values(PyObject *given, int size, int64_t *counts) {
  if (PyList_CheckExact(given) || PyTuple_CheckExact(given)) {
    if (PySequence_Fast_GET_SIZE(given) != size) return false;
    for (int k = 0; k < size; k++) {
      PyObject *count = PySequence_Fast_GET_ITEM(given, k);
      if (!PyLong_CheckExact(count) && !PyArray_IsScalar(count, Integer)) return false;
      if ((counts[k] = PyLong_AsLongLong(count)) < 0) return false;
    }
    return true;
  }
  PyArrayObject *array = (PyArrayObject *)given;
  if (PyArray_CheckExact(given) && PyArray_TYPE(array) == NPY_INT64 && PyArray_NDIM(array) == 1 &&
      PyArray_DIM(array, 0) == size && PyArray_ISBEHAVED_RO(array)) {
    for (int k = 0; k < size; k++) counts[k] = *(int64_t *)PyArray_GETPTR1(array, k);
    return true;
  }
  PyObject *list = PyObject_CallMethodNoArgs(given, names.tolist);
  bool fits = list && PyList_CheckExact(list) && read_values(list, size, counts);
  Py_XDECREF(list);
  return fits;
}

int64_t read_counts(PyObject *given, int size, int64_t most, int64_t *counts) {
  int64_t total = 0;
  if (!read_values(given, size, counts)) return -1;
  for (int k = 0; k < size; total += counts[k++])
    if (counts[k] < 0 || counts[k] > most) return -1;
  return total;
}

void fill_slices(const int64_t *sent, const int64_t *due, int size, int64_t row_bytes,
                 struct slice *slices) {
  struct slice slice = {0};
  for (int k = 0; k < size; slices[k++] = slice) {
    slice.send_start += slice.send_bytes, slice.send_bytes = sent[k] * row_bytes;
    slice.recv_start += slice.recv_bytes, slice.recv_bytes = due[k] * row_bytes;
  }
}

struct expectation with_rows(const struct expectation *expected, int64_t rows, int64_t row_bytes) {
  struct expectation changed = *expected;
  changed.shape.lengths[0] = rows, changed.bytes = rows * row_bytes, changed.shape_tuple = NULL;
  return changed;
}
