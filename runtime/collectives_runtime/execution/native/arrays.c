#include "arrays.h"

#include "tensor_state.h"

// Takes over `tuple`. Gives its length, or -1.
static int take_ints(PyObject *tuple, int64_t *values) {
  bool fits = tuple && PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) <= MOST_AXES;
  int count = fits ? PyTuple_GET_SIZE(tuple) : -1;
  for (int k = 0; k < count; k++) values[k] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, k));
  Py_XDECREF(tuple);
  return PyErr_Occurred() ? -1 : count;
}

static PyObject *tuple_of(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int k = 0; tuple && k < count; k++) {
    PyObject *value = PyLong_FromLongLong(values[k]);
    if (value) PyTuple_SET_ITEM(tuple, k, value);
    else Py_CLEAR(tuple);
  }
  return tuple;
}

bool take_shape(PyObject *tuple, struct shape *shape) {
  return (shape->ndim = take_ints(tuple, shape->lengths)) >= 0;
}

static void dense_strides(const struct shape *shape, int64_t stride, int64_t *strides) {
  for (int axis = shape->ndim; axis--; stride *= shape->lengths[axis]) strides[axis] = stride;
}

static bool is_empty(const struct shape *shape) {
  for (int axis = 0; axis < shape->ndim; axis++)
    if (!shape->lengths[axis]) return true;
  return false;
}

static bool read_numpy(PyArrayObject *object, struct array *array) {
  array->data = PyArray_BYTES(object), array->is_read_only = !PyArray_ISWRITEABLE(object);
  array->dtype = PyArray_DESCR(object);
  if ((array->shape.ndim = PyArray_NDIM(object)) > MOST_AXES) return false;
  for (int axis = 0; axis < array->shape.ndim; axis++) {
    array->shape.lengths[axis] = PyArray_DIM(object, axis);
    array->strides[axis] = PyArray_STRIDE(object, axis);
  }
  return true;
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

static bool read_cupy(PyObject *object, const struct device *device, struct array *array) {
  PyObject *dtype = PyObject_GetAttr(object, names.dtype);
  bool is_borrowed = dtype && PyArray_DescrCheck(dtype) && Py_REFCNT(dtype) > 1;
  Py_XDECREF(dtype);
  array->is_on_device = true, array->dtype = (PyArray_Descr *)dtype;
  if (!is_borrowed || !find_cupy(object, device, &array->data) ||
      !take_shape(PyObject_GetAttr(object, names.shape), &array->shape))
    return false;
  if (!is_same(PyObject_GetAttr(object, names._c_contiguous), Py_True))
    return !PyErr_Occurred() &&
           take_ints(PyObject_GetAttr(object, names.strides), array->strides) == array->shape.ndim;
  dense_strides(&array->shape, array->dtype->elsize, array->strides);
  return true;
}

// NumPy's type for a tensor whose DLPack type is `code`.
static PyArray_Descr *dtype_of(PyObject *tensor, uint32_t code) {
  enum { MOST = 32 };
  static uint32_t codes[MOST];
  static PyArray_Descr *dtypes[MOST];
  static int count;
  for (int k = 0; k < count; k++)
    if (codes[k] == code) return dtypes[k];
  PyObject *theirs = PyObject_GetAttr(tensor, names.dtype);
  PyObject *dtype = theirs ? PyObject_CallOneArg(torch.numpy_dtype, theirs) : NULL;
  Py_XDECREF(theirs);
  if (!dtype || count == MOST) return Py_XDECREF(dtype), NULL;
  codes[count] = code;
  return dtypes[count++] = (PyArray_Descr *)dtype;
}

static bool read_tensor(PyObject *object, const struct device *device, struct array *array) {
  struct dl_tensor tensor;
  if (torch.api->describe(object, &tensor) || tensor.ndim > MOST_AXES) return false;
  array->data = (char *)tensor.data + tensor.byte_offset, array->is_tensor = true;
  array->is_on_device =
      device && tensor.device_kind == device->kind && tensor.device_index == device->index;
  if (!array->is_on_device && tensor.device_kind != DLPACK_CPU) return false;
  array->shape.ndim = tensor.ndim;
  for (int axis = 0; axis < tensor.ndim; axis++)
    array->shape.lengths[axis] = tensor.shape[axis], array->strides[axis] = tensor.strides[axis];
  if (!(tensor.data || is_empty(&array->shape)) || !(array->dtype = dtype_of(object, tensor.dtype)))
    return false;
  int64_t reach = 1;
  for (int axis = 0; axis < tensor.ndim; axis++) {
    reach += (tensor.shape[axis] - 1) * tensor.strides[axis];
    array->strides[axis] *= array->dtype->elsize;
  }
  if (!is_safe_to_launch(object, is_empty(&array->shape) ? 0 : reach, array->dtype->elsize))
    return false;
  // DLPack does not tell of the two flags by which a tensor's values differ from its memory.
  return is_same(PyObject_CallMethodNoArgs(object, names.is_neg), Py_False) &&
         (array->dtype->kind != 'c' ||
          is_same(PyObject_CallMethodNoArgs(object, names.is_conj), Py_False));
}

bool read_array(PyObject *object, const struct device *device, struct array *array) {
  PyTypeObject *type = Py_TYPE(object);
  array->is_on_device = array->is_tensor = array->is_read_only = false;
  if (type == &PyArray_Type) return read_numpy((PyArrayObject *)object, array);
  if (device && type == device->array_type) return read_cupy(object, device, array);
  if (type == torch.tensor_type || type == torch.parameter_type)
    return read_tensor(object, device, array);
  return false;
}

bool would_cut_gradient(PyObject *tensor) {
  return !is_same(PyObject_GetAttr(tensor, names.requires_grad), Py_False) &&
         (PyErr_Occurred() || !is_same(PyObject_CallNoArgs(torch.is_grad_enabled), Py_False));
}

PyObject *new_array(const struct shape *shape, PyArray_Descr *dtype, const struct device *device,
                    char **data) {
  if (!device) {
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype),
                                           shape->ndim, shape->lengths, NULL, NULL, 0, NULL);
    if (array) *data = PyArray_BYTES((PyArrayObject *)array);
    return array;
  }
  PyObject *lengths = tuple_of(shape->lengths, shape->ndim), *type = (PyObject *)device->array_type;
  PyObject *array = lengths ? PyObject_CallFunctionObjArgs(type, lengths, dtype, NULL) : NULL;
  Py_XDECREF(lengths);
  if (array && !find_cupy(array, device, data)) Py_CLEAR(array);
  return array;
}

// Takes over `result`.
static PyObject *with_memory(PyObject *result, bool may_have_none, char **data) {
  struct dl_tensor tensor;
  if (result && Py_TYPE(result) == torch.tensor_type && !torch.api->describe(result, &tensor) &&
      ((*data = tensor.data) || may_have_none))
    return result;
  return Py_XDECREF(result), NULL;
}

// `empty_strided` is the quickest of PyTorch's ways to allocate any shape.
PyObject *new_tensor(const struct shape *shape, PyObject *like, PyObject **options, char **data) {
  if (!*options) {
    int64_t strides[MOST_AXES];
    dense_strides(shape, 1, strides);
    *options = Py_BuildValue("NNN(OO)", tuple_of(strides, shape->ndim),
                             PyObject_GetAttr(like, names.dtype),
                             PyObject_GetAttr(like, names.device), names.dtype, names.device);
    if (!*options) return NULL;
  }
  PyObject **known = PySequence_Fast_ITEMS(*options);
  PyObject *arguments[] = {tuple_of(shape->lengths, shape->ndim), known[0], known[1], known[2]};
  if (!arguments[0]) return NULL;
  PyObject *result = PyObject_Vectorcall(torch.empty_strided, arguments, 2, known[3]);
  Py_DECREF(arguments[0]);
  return with_memory(result, is_empty(shape), data);
}

PyObject *new_tensor_like(PyObject *dense, char **data) {
  return with_memory(PyObject_CallOneArg(torch.empty_like, dense), false, data);
}
