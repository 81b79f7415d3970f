#include "operands.h"

#include <stdlib.h>
#include <string.h>

// A dense array of any library.
struct array {
  char *data;
  bool is_on_device, is_tensor, is_read_only;
  // A strong reference, or NULL.
  PyArray_Descr *dtype;
};

static int64_t entry(PyObject *tuple, int axis) {
  return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, axis));
}

// A NULL `shape` stands for that of a scalar.
static int axis_count(PyObject *shape) { return shape ? PyTuple_GET_SIZE(shape) : 0; }

static bool has_shape(int ndim, const int64_t *lengths, PyObject *shape) {
  if (ndim != axis_count(shape)) return false;
  for (int axis = 0; axis < ndim; axis++)
    if (lengths[axis] != entry(shape, axis)) return false;
  return true;
}

// Takes over `found`.
static bool is_shape(PyObject *found, PyObject *shape) {
  bool equal = found && PyTuple_Check(found) && PyTuple_GET_SIZE(found) == axis_count(shape);
  for (int axis = 0; equal && axis < axis_count(shape); axis++)
    equal = entry(found, axis) == entry(shape, axis);
  Py_XDECREF(found);
  return equal;
}

static bool take_dtype(PyObject *dtype, struct array *array) {
  if (dtype && !PyArray_DescrCheck(dtype)) Py_CLEAR(dtype);
  return (array->dtype = (PyArray_Descr *)dtype);
}

static bool read_numpy(PyArrayObject *object, PyObject *shape, struct array *array) {
  array->data = PyArray_BYTES(object), array->is_read_only = !PyArray_ISWRITEABLE(object);
  return PyArray_IS_C_CONTIGUOUS(object) &&
         has_shape(PyArray_NDIM(object), (const int64_t *)PyArray_DIMS(object), shape) &&
         take_dtype(Py_NewRef(PyArray_DESCR(object)), array);
}

static bool find_cupy(PyObject *object, const struct device *device, char **data) {
  PyObject *pointer = PyObject_GetAttr(object, names.data);
  int64_t index = -1, address = 0;
  bool found = pointer && take_int(PyObject_GetAttr(pointer, names.device_id), &index) &&
               take_int(PyObject_GetAttr(pointer, names.ptr), &address);
  Py_XDECREF(pointer);
  *data = (char *)address;
  return found && index == device->index;
}

static bool read_cupy(PyObject *object, const struct device *device, PyObject *shape,
                      struct array *array) {
  array->is_on_device = true;
  return is_same(PyObject_GetAttr(object, names._c_contiguous), Py_True) &&
         find_cupy(object, device, &array->data) &&
         is_shape(PyObject_GetAttr(object, names.shape), shape) &&
         take_dtype(PyObject_GetAttr(object, names.dtype), array);
}

// NumPy's type for a tensor whose DLPack type is `code`.
static PyObject *dtype_of(PyObject *tensor, uint32_t code) {
  enum { MOST = 32 };
  static uint32_t codes[MOST];
  static PyObject *dtypes[MOST];
  static int count;
  for (int k = 0; k < count; k++)
    if (codes[k] == code) return Py_NewRef(dtypes[k]);
  PyObject *theirs = PyObject_GetAttr(tensor, names.dtype);
  PyObject *dtype = theirs ? PyObject_CallOneArg(torch.numpy_dtype, theirs) : NULL;
  Py_XDECREF(theirs);
  if (dtype && count < MOST) codes[count] = code, dtypes[count++] = Py_NewRef(dtype);
  return dtype;
}

static bool read_tensor(PyObject *object, const struct device *device, PyObject *shape,
                        struct array *array) {
  struct dl_tensor tensor;
  if (torch.api->describe(object, &tensor) || !tensor.data) return false;
  array->data = (char *)tensor.data + tensor.byte_offset, array->is_tensor = true;
  array->is_on_device =
      device && tensor.device_kind == device->kind && tensor.device_index == device->index;
  if (!array->is_on_device && tensor.device_kind != DLPACK_CPU) return false;
  if (!has_shape(tensor.ndim, tensor.shape, shape)) return false;
  int64_t stride = 1;
  for (int axis = tensor.ndim; axis--; stride *= tensor.shape[axis])
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;

  if (!take_dtype(dtype_of(object, tensor.dtype), array)) return false;
  // DLPack does not tell of the two flags by which a tensor's values differ from its memory.
  return is_same(PyObject_CallMethodNoArgs(object, names.is_neg), Py_False) &&
         (array->dtype->kind != 'c' ||
          is_same(PyObject_CallMethodNoArgs(object, names.is_conj), Py_False));
}

// The caller releases `array->dtype`, whatever the outcome.
static bool read_array(PyObject *object, const struct device *device, PyObject *shape,
                       struct array *array) {
  PyTypeObject *type = Py_TYPE(object);
  *array = (struct array){0};
  if (type == &PyArray_Type) return read_numpy((PyArrayObject *)object, shape, array);
  if (device && type == device->array_type) return read_cupy(object, device, shape, array);
  if (type == torch.tensor_type || type == torch.parameter_type)
    return read_tensor(object, device, shape, array);
  return false;
}

// The slow path warns of that.
static bool would_cut_gradient(PyObject *tensor) {
  return !is_same(PyObject_GetAttr(tensor, names.requires_grad), Py_False) &&
         (PyErr_Occurred() || !is_same(PyObject_CallNoArgs(torch.is_grad_enabled), Py_False));
}

static bool read_buffer(PyObject *object, PyObject *shape, const struct expectation *expected,
                        struct operand *operand) {
  struct array array;
  bool fits = read_array(object, expected->device, shape, &array) &&
              (array.dtype == expected->dtype || PyArray_EquivTypes(array.dtype, expected->dtype));
  Py_XDECREF(array.dtype);
  operand->address = array.data, operand->tensor = array.is_tensor ? object : NULL;
  // A misaligned element would fault in NCCL.
  bool is_misaligned = array.is_on_device && (uintptr_t)array.data % expected->dtype->elsize;
  return fits && array.is_on_device == !!expected->device && !is_misaligned &&
         !(expected->is_written ? array.is_read_only
                                : array.is_tensor && would_cut_gradient(object));
}

// Of a start that the host can read.
static uint64_t clamp(const struct shift *shift) {
  _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the low bytes must come first");
  uint64_t value = 0;
  memcpy(&value, shift->start, shift->width);
  return value & shift->sign_bit ? 0 : value < shift->limit ? value : shift->limit;
}

// Moves the operand by `start` steps of `stride` bytes; or, if only the GPU knows it, adds a shift.
static bool apply_start(PyObject *start, int64_t limit, int64_t stride,
                        const struct expectation *expected, struct operand *operand) {
  if (PyLong_CheckExact(start)) {
    int64_t value = PyLong_AsLongLong(start);
    operand->address += stride * (value < 0 ? 0 : value < limit ? value : limit);
    return value != -1 || !PyErr_Occurred();
  }
  struct array array;
  bool fits = read_array(start, expected->device, NULL, &array) &&
              PyDataType_ISINTEGER(array.dtype) && PyDataType_ISNOTSWAPPED(array.dtype);
  struct shift shift = {array.data, limit, stride, 0, 0};
  if (fits) {
    shift.width = array.dtype->elsize;
    shift.sign_bit = (uint64_t)PyDataType_ISSIGNED(array.dtype) << (8 * shift.width - 1);
  }
  Py_XDECREF(array.dtype);
  if (!fits || !limit) return fits;
  if (!array.is_on_device) {
    operand->address += stride * clamp(&shift);
  } else {
    if (operand->shift_count == expected->most_shifts) return false;
    operand->shifts[operand->shift_count++] = shift;
  }
  return true;
}

static bool place_window(PyObject *extents, PyObject *starts, const struct expectation *expected,
                         struct operand *operand) {
  int64_t stride = expected->dtype->elsize;
  bool is_cut = false;
  for (int axis = axis_count(extents); axis--;) {
    int64_t extent = entry(extents, axis), size = entry(expected->shape, axis);
    // In one run of memory, every axis outside a cut one has a single entry.
    if (is_cut && size > 1) return false;
    if (!apply_start(PyTuple_GET_ITEM(starts, axis), extent - size, stride, expected, operand))
      return false;
    is_cut |= size < extent;
    stride *= extent;
  }
  return true;
}

static bool read_window(PyObject *window, const struct expectation *expected,
                        struct operand *operand) {
  if (!is_shape(PyObject_GetAttr(window, names.shape), expected->shape)) return false;
  PyObject *buffer = PyObject_GetAttr(window, names.buffer);
  PyObject *extents = buffer ? PyObject_GetAttr(window, names.extents) : NULL;
  PyObject *starts = extents ? PyObject_GetAttr(window, names.starts) : NULL;
  bool fits = starts && read_buffer(buffer, extents, expected, operand) &&
              place_window(extents, starts, expected, operand);
  Py_XDECREF(buffer);
  Py_XDECREF(extents);
  Py_XDECREF(starts);
  return fits;
}

bool read_operand(PyObject *object, const struct expectation *expected, struct operand *operand) {
  bool is_window = Py_TYPE(object) == expected->window_type;
  operand->shift_count = operand->copy_count = 0;
  operand->whole_shape = is_window ? NULL : expected->shape;
  if (is_window ? !read_window(object, expected, operand)
                : !read_buffer(object, expected->shape, expected, operand))
    return false;
  operand->end = operand->address + expected->bytes;
  for (int k = 0; k < operand->shift_count; k++)
    operand->end += operand->shifts[k].limit * operand->shifts[k].stride;
  return true;
}

static PyObject *dense_strides(PyObject *shape) {
  PyObject *strides = PyTuple_New(axis_count(shape));
  int64_t stride = 1;
  for (int axis = axis_count(shape); strides && axis--; stride *= entry(shape, axis)) {
    PyObject *step = PyLong_FromLongLong(stride);
    if (step) PyTuple_SET_ITEM(strides, axis, step);
    else Py_CLEAR(strides);
  }
  return strides;
}

// The quickest of PyTorch's ways to allocate any shape.
static PyObject *empty_strided(struct expectation *expected, PyObject *like) {
  if (!expected->tensor_options) {
    expected->tensor_options = Py_BuildValue(
        "NNN(OO)", dense_strides(expected->shape), PyObject_GetAttr(like, names.dtype),
        PyObject_GetAttr(like, names.device), names.dtype, names.device);
    if (!expected->tensor_options) return NULL;
  }
  PyObject **options = PySequence_Fast_ITEMS(expected->tensor_options);
  PyObject *arguments[] = {expected->shape, options[0], options[1], options[2]};
  return PyObject_Vectorcall(torch.empty_strided, arguments, 2, options[3]);
}

static PyObject *new_tensor(struct expectation *expected, const struct operand *x, char **data) {
  bool is_alike = x->whole_shape && is_shape(Py_NewRef(x->whole_shape), expected->shape);
  PyObject *result = is_alike ? PyObject_CallOneArg(torch.empty_like, x->tensor)
                              : empty_strided(expected, x->tensor);
  struct dl_tensor tensor;
  if (result && Py_TYPE(result) == torch.tensor_type && !torch.api->describe(result, &tensor))
    *data = tensor.data;
  return result;
}

PyObject *new_result(struct expectation *expected, const struct operand *x,
                     struct operand *operand) {
  PyObject *shape = expected->shape, *dtype = (PyObject *)expected->dtype, *result;
  operand->address = NULL, operand->shift_count = operand->copy_count = 0;
  if (x->tensor) {
    result = new_tensor(expected, x, &operand->address);
  } else if (expected->device) {
    PyObject *type = (PyObject *)expected->device->array_type;
    result = PyObject_CallFunctionObjArgs(type, shape, dtype, NULL);
    if (result && !find_cupy(result, expected->device, &operand->address)) Py_CLEAR(result);
  } else {
    npy_intp lengths[NPY_MAXDIMS];
    for (int axis = 0; axis < axis_count(shape); axis++) lengths[axis] = entry(shape, axis);
    result = PyArray_Empty(axis_count(shape), lengths, (PyArray_Descr *)Py_NewRef(dtype), false);
    if (result) operand->address = PyArray_BYTES((PyArrayObject *)result);
  }
  if (!operand->address) Py_CLEAR(result);
  return result;
}

// Outputs in the order of their addresses.
struct written {
  const struct operand **sorted;
  int count;
};

static int by_address(const void *a, const void *b) {
  char *first = (*(struct operand **)a)->address, *second = (*(struct operand **)b)->address;
  return (first > second) - (first < second);
}

// How many of them overlap [start, end), given that they are apart.
static int count_overlaps(struct written written, const char *start, const char *end) {
  int low = 0, high = written.count, found = 0;
  while (low < high) {
    int middle = (low + high) / 2;
    if (written.sorted[middle]->end <= start) low = middle + 1;
    else high = middle;
  }
  while (low + found < written.count && written.sorted[low + found]->address < end) found++;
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
  const struct operand *sorted[output_count + 1];
  struct written written = {sorted, output_count};
  for (int k = 0; k < output_count; k++) sorted[k] = &outputs[k];
  if (output_count > 1) qsort(sorted, output_count, sizeof *sorted, by_address);
  for (int k = 1; k < output_count; k++)
    if (sorted[k]->address < sorted[k - 1]->end) return false;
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
