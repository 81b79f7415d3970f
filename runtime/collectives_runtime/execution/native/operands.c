#include "operands.h"

#include <string.h>

#include "stand_ins.h"

static bool is_dense(const struct array *array) {
  int64_t stride = array->dtype->elsize;
  for (int axis = array->shape.ndim; axis--; stride *= array->shape.lengths[axis])
    if (array->shape.lengths[axis] != 1 && array->strides[axis] != stride) return false;
  return true;
}

static void flatten(struct array *array) {
  int64_t count = 1;
  for (int axis = 0; axis < array->shape.ndim; axis++) count *= array->shape.lengths[axis];
  array->shape.ndim = 1, array->shape.lengths[0] = count, array->strides[0] = array->dtype->elsize;
}

static bool read_buffer(PyObject *object, const struct shape *shape,
                        const struct expectation *expected, struct array *array,
                        struct operand *operand, bool is_flat) {
  if (!read_array(object, expected->device, array)) return false;
  if (is_flat && is_dense(array)) flatten(array);
  if (!is_same_shape(&array->shape, shape) ||
      !(array->dtype == expected->dtype || PyArray_EquivTypes(array->dtype, expected->dtype)))
    return false;
  operand->tensor = array->is_tensor ? object : NULL;
  // A misaligned element would fault in NCCL.
  bool is_misaligned = array->is_on_device && (uintptr_t)array->data % expected->dtype->elsize;
  return array->is_on_device == !!expected->device && !is_misaligned &&
         !(expected->is_written ? array->is_read_only
                                : array->is_tensor && !is_flat && would_cut_gradient(object));
}

// Of a start that the host can read.
static uint64_t clamp(const struct shift *shift) {
  _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low bytes must come first");
  uint64_t value = 0;
  memcpy(&value, shift->start, shift->width);
  return value & shift->sign_bit ? 0 : value < shift->limit ? value : shift->limit;
}

// Moves `buffer` to the window's start on one axis; or, if only the GPU knows that, adds a shift.
static bool apply_start(PyObject *start, int axis, const struct expectation *expected,
                        struct array *buffer, struct operand *operand, struct findings *findings) {
  int64_t limit = buffer->shape.lengths[axis] - expected->shape.lengths[axis];
  int64_t stride = buffer->strides[axis];
  if (PyLong_CheckExact(start)) {
    int64_t value = PyLong_AsLongLong(start);
    buffer->data += stride * (value < 0 ? 0 : value < limit ? value : limit);
    return value != -1 || !PyErr_Occurred();
  }
  struct array array;
  if (!read_array(start, expected->device, &array) || array.shape.ndim ||
      !PyDataType_ISINTEGER(array.dtype) || !PyDataType_ISNOTSWAPPED(array.dtype))
    return false;
  struct shift shift = {array.data, limit, stride, array.dtype->elsize, 0};
  shift.sign_bit = (uint64_t)PyDataType_ISSIGNED(array.dtype) << (8 * shift.width - 1);
  if (!limit) return true;
  if (!array.is_on_device) {
    buffer->data += stride * (int64_t)clamp(&shift);
  } else {
    if (operand->shift_count == expected->most_shifts || stride < 0) return false;
    operand->shifts[operand->shift_count++] = shift;
    findings->has_arrays |= !array.is_tensor;
  }
  return true;
}

static bool read_window(PyObject *window, const struct expectation *expected, struct array *array,
                        struct operand *operand, struct findings *findings) {
  struct shape shape, extents;
  if (!take_shape(PyObject_GetAttr(window, names.shape), &shape) ||
      !is_same_shape(&shape, &expected->shape) ||
      !take_shape(PyObject_GetAttr(window, names.extents), &extents))
    return false;
  PyObject *buffer = PyObject_GetAttr(window, names.buffer);
  PyObject *starts = buffer ? PyObject_GetAttr(window, names.starts) : NULL;
  bool fits = starts && read_buffer(buffer, &extents, expected, array, operand, false);
  for (int axis = shape.ndim; fits && axis--;)
    fits = apply_start(PyTuple_GET_ITEM(starts, axis), axis, expected, array, operand, findings);
  array->shape = shape;
  Py_XDECREF(buffer);
  Py_XDECREF(starts);
  return fits;
}

bool read_operand(PyObject *object, const struct expectation *expected, struct operand *operand,
                  struct findings *findings) {
  struct array array;
  bool is_window = Py_TYPE(object) == expected->window_type;
  operand->shift_count = operand->copy_count = 0;
  operand->whole_shape = is_window || findings->is_flat ? NULL : expected->shape_tuple;
  if (is_window ? !read_window(object, expected, &array, operand, findings)
                : !read_buffer(object, &expected->shape, expected, &array, operand,
                               findings->is_flat))
    return false;
  findings->tensors += array.is_tensor, findings->has_arrays |= !array.is_tensor;
  operand->address = expected->bytes ? array.data : NULL;
  operand->end = operand->address + expected->bytes;
  if (!expected->bytes) return operand->shift_count = 0, true;
  if (!is_dense(&array)) return want_stand_in(&array, expected, operand, &findings->stand_ins);
  for (int k = 0; k < operand->shift_count; k++)
    operand->end += operand->shifts[k].limit * operand->shifts[k].stride;
  return true;
}

static bool has_shape_of(const struct operand *x, const struct expectation *expected) {
  return x->whole_shape && expected->shape_tuple &&
         PyObject_RichCompareBool(x->whole_shape, expected->shape_tuple, Py_EQ) == 1;
}

PyObject *new_result(const struct expectation *expected, const struct operand *x,
                     struct operand *operand) {
  char *data = NULL;
  PyObject *result =
      !x->tensor ? new_array(&expected->shape, expected->dtype, expected->device, &data)
      : has_shape_of(x, expected)
          ? new_tensor_like(x->tensor, &data)
          : new_tensor(&expected->shape, x->tensor, expected->tensor_options, &data);
  operand->address = expected->bytes ? data : NULL;
  operand->end = operand->address + expected->bytes;
  operand->tensor = x->tensor ? result : NULL, operand->whole_shape = expected->shape_tuple;
  operand->shift_count = operand->copy_count = 0;
  return result;
}

struct span {
  const char *address, *end;
};

// Outputs in the order of their addresses.
struct written {
  struct span *sorted;
  int count;
};

// Shell's, because calls through qsort's pointer would be a tenth of a call on a long list.
static void sort(struct written written) {
  for (int gap = written.count; gap > 1;) {
    gap = gap / 3 + 1;
    for (int k = gap; k < written.count; k++) {
      struct span span = written.sorted[k];
      int at = k;
      for (; at >= gap && written.sorted[at - gap].address > span.address; at -= gap)
        written.sorted[at] = written.sorted[at - gap];
      written.sorted[at] = span;
    }
  }
}

// How many of them overlap [start, end), given that they are apart.
static int count_overlaps(struct written written, const char *start, const char *end) {
  int low = 0, high = written.count, found = 0;
  while (low < high) {
    int middle = (low + high) / 2;
    if (written.sorted[middle].end <= start) low = middle + 1;
    else high = middle;
  }
  while (low + found < written.count && written.sorted[low + found].address < end) found++;
  return found;
}

static bool has_start_in(const struct operand *operand, struct written written) {
  for (int k = 0; k < operand->shift_count; k++) {
    const char *start = operand->shifts[k].start;
    if (count_overlaps(written, start, start + 1)) return true;
  }
  return false;
}

static bool is_in_place(const struct operand *x, const struct operand *out, int64_t offset) {
  return out->address - x->address == offset && x->shift_count == out->shift_count &&
         !memcmp(x->shifts, out->shifts, x->shift_count * sizeof(struct shift));
}

bool can_write(const struct operand *inputs, const struct expectation *expected, int input_count,
               const struct operand *outputs, int output_count) {
  struct span sorted[output_count + 1];
  struct written written = {sorted, output_count};
  for (int k = 0; k < output_count; k++)
    sorted[k] = (struct span){outputs[k].address, outputs[k].end};
  sort(written);
  for (int k = 1; k < output_count; k++)
    if (sorted[k].address < sorted[k - 1].end) return false;
  for (int k = 0; k < output_count; k++)
    if (has_start_in(&outputs[k], written)) return false;
  for (int k = 0; k < input_count; k++) {
    const struct operand *x = &inputs[k];
    int overlaps = count_overlaps(written, x->address, x->end);
    if (has_start_in(x, written) || overlaps > 1) return false;
    if (overlaps && !(k < output_count && is_in_place(x, &outputs[k], expected[k].in_place_offset)))
      return false;
  }
  return true;
}
