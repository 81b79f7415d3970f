#include "device.h"

bool parse_device(PyObject *hooks, struct device *device) {
  return PyArg_ParseTuple(hooks, "iiO!OO&O&", &device->kind, &device->index, &PyType_Type,
                          &device->array_type, &device->current_stream, as_address,
                          &device->context, as_address, &device->get_context);
}

static bool cupy_stream(const struct device *device, void **stream) {
  PyObject *index = PyLong_FromLong(device->index);
  PyObject *current = index ? PyObject_CallOneArg(device->current_stream, index) : NULL;
  int64_t handle = 0;
  bool found = current && take_int(PyObject_GetAttr(current, names.ptr), &handle);
  Py_XDECREF(index);
  Py_XDECREF(current);
  *stream = (void *)handle;
  return found;
}

bool find_stream(const struct device *device, bool of_torch, void **stream) {
  void *context;
  if (device->get_context(&context) || context != device->context) return false;
  return of_torch ? !torch.api->current_stream(device->kind, device->index, stream)
                  : cupy_stream(device, stream);
}
