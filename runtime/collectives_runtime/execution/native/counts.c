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

int64_t read_rows(const struct counted_form *form, PyObject *given, int64_t *values) {
  int64_t total = 0, most = INT64_MAX / 2 / form->size / form->row_bytes;
  if (!read_values(given, form->size, values)) return -1;
  for (int k = 0; k < form->size; total += values[k++])
    if (values[k] < 0 || values[k] > most) return -1;
  return total;
}

// The pieces lie one after another on both sides.
static void slice_all_to_all(const struct counted_form *form, struct counts *counts) {
  const int64_t *sent = counts->values, *due = sent + form->size;
  struct slice slice = {0};
  for (int k = 0; k < form->size; counts->slices[k++] = slice) {
    slice.send_start += slice.send_bytes, slice.send_bytes = sent[k] * form->row_bytes;
    slice.recv_start += slice.recv_bytes, slice.recv_bytes = due[k] * form->row_bytes;
  }
}

// Goes on with zlib's CRC-32, over the text that `Counted.signature` has for one count.
static uint32_t add_to_fingerprint(uint32_t crc, int64_t count) {
  char text[24], *start = text + sizeof text;
  *--start = ',';
  do *--start = '0' + count % 10;
  while (count /= 10);
  for (crc = ~crc; start < text + sizeof text; start++) {
    crc ^= *start;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * UINT32_C(0xEDB88320);
  }
  return ~crc;
}

static void slice_whole(const struct counted_form *form, struct counts *counts) {
  int64_t start = 0, own_bytes = counts->values[form->position] * form->row_bytes;
  bool has_whole = form->root < 0 || form->root == form->position;
  struct shared_counts *shared = &counts->shared;
  *shared = (struct shared_counts){.fingerprint = form->fingerprint};
  for (int k = 0; k < form->size; k++) {
    int64_t bytes = counts->values[k] * form->row_bytes;
    int64_t ours = form->root < 0 || form->root == k ? own_bytes : 0;
    int64_t theirs = has_whole ? bytes : 0, at = theirs ? start : 0;
    counts->slices[k] = form->pattern == GATHER ? (struct slice){0, ours, at, theirs}
                                                : (struct slice){at, theirs, 0, ours};
    shared->fingerprint = add_to_fingerprint(shared->fingerprint, counts->values[k]);
    if (bytes > shared->longest) shared->longest = bytes;
    if (k == form->position) shared->own_start = start;
    start += bytes;
  }
}

bool read_counts(const struct counted_form *form, PyObject *given, PyObject *due,
                 struct counts *counts) {
  int64_t *values = counts->values, total = read_rows(form, given, values);
  if (total < 0) return false;
  int64_t own = values[form->position];
  if (form->pattern == ALL_TO_ALL) {
    counts->value_count = 2 * form->size;
    counts->x_rows = total, counts->out_rows = read_rows(form, due, values + form->size);
    if (counts->out_rows < 0 || own != values[form->size + form->position]) return false;
    slice_all_to_all(form, counts);
  } else {
    counts->value_count = form->size;
    counts->x_rows = form->pattern == GATHER ? own : total;
    counts->out_rows = form->pattern == GATHER ? total : own;
    slice_whole(form, counts);
  }
  return true;
}

struct expectation with_rows(const struct expectation *expected, int64_t rows, int64_t row_bytes) {
  struct expectation changed = *expected;
  changed.shape.lengths[0] = rows, changed.bytes = rows * row_bytes, changed.shape_tuple = NULL;
  return changed;
}
