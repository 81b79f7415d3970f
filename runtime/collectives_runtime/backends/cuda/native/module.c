#include "module.h"

#include "arrivals.h"
#include "channel.h"
#include "stamps.h"

int as_launch(PyObject *description, void *pointer) {
  struct launch *call = pointer;
  int of_torch, are_all_tensors, is_async;
  *call = (struct launch){.owners = {NULL, Py_None, Py_None}};
  if (!PyArg_ParseTuple(description, "O&LOLppp", as_address, &call->stream, &call->number,
                        &call->owners[0], &call->owned_bytes, &of_torch, &are_all_tensors,
                        &is_async))
    return 0;
  call->of_torch = of_torch, call->are_all_tensors = are_all_tensors, call->is_async = is_async;
  return 1;
}

// Each is an address, and the bytes of its copies.
static bool read_operands(PyObject *given, struct operand *operands) {
  operands[0] = (struct operand){0};
  for (int k = 0; k < PyList_GET_SIZE(given); k++) {
    struct operand *operand = &operands[k];
    Py_ssize_t bytes = 0;
    *operand = (struct operand){0};
    if (!PyArg_ParseTuple(PyList_GET_ITEM(given, k), "O&|y#", as_address, &operand->address,
                          &operand->copies, &bytes))
      return false;
    operand->copy_count = bytes / sizeof(struct copy);
  }
  return true;
}

static PyObject *launch_operands(struct launcher *launcher, struct launch *call, PyObject *inputs,
                                 PyObject *outputs, struct operand *operands) {
  struct operand *targets = operands + call->x_count + 1;
  if (!read_operands(inputs, operands) || !read_operands(outputs, targets)) return NULL;
  call->x = operands, call->out = targets;
  if (launcher->launch(launcher, call) == LAUNCHED) return call->request ?: Py_NewRef(Py_None);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
}

// How the slow path reaches a launcher. Gives None, a request, or NotImplemented.
static PyObject *launch(PyObject *Py_UNUSED(module), PyObject *arguments) {
  struct launcher *launcher;
  struct launch call;
  PyObject *inputs, *outputs;
  const struct slice *slices = NULL;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(arguments, "O&O&O!O!|z#", as_launcher, &launcher, as_launch, &call,
                        &PyList_Type, &inputs, &PyList_Type, &outputs, &slices, &bytes))
    return NULL;
  call.x_count = PyList_GET_SIZE(inputs), call.out_count = PyList_GET_SIZE(outputs);
  call.slices = slices;
  struct operand *operands = PyMem_New(struct operand, call.x_count + call.out_count + 2);
  if (!operands) return PyErr_NoMemory();
  PyObject *result = launch_operands(launcher, &call, inputs, outputs, operands);
  PyMem_Free(operands);
  return result;
}

PyMODINIT_FUNC PyInit_cuda_runtime(void) {
  static PyMethodDef functions[] = {
      {"launch", launch, METH_VARARGS, NULL},
      {"for_kernel", (PyCFunction)(void *)for_kernel, METH_VARARGS | METH_KEYWORDS, NULL},
      {"launch_kernel", launch_kernel, METH_VARARGS, "Gives CUDA's error."},
      {"for_graphs", for_graphs, METH_VARARGS, NULL},
      {"for_list", for_list, METH_VARARGS, NULL},
      {"for_packing", for_packing, METH_VARARGS, NULL},
      {"for_tokens", for_tokens, METH_VARARGS, NULL},
      {"for_adjoining", for_adjoining, METH_VARARGS, NULL},
      {"for_ragged", for_ragged, METH_VARARGS, NULL},
      {"for_transfers", for_transfers, METH_VARARGS, NULL},
      {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cuda_runtime", .m_size = -1,
                                   .m_methods = functions};
  PyTypeObject *types[] = {&DeviceType, &QueueType, &RequestType, &ChannelType,
                           &CommunicatorType, &ArrivalsType, &CollectorType};
  PyObject *module = PyModule_Create(&definition);
  for (size_t k = 0; module && k < sizeof types / sizeof *types; k++)
    if (PyModule_AddType(module, types[k]) < 0) Py_CLEAR(module);
  if (module && PyModule_AddIntMacro(module, LARGE_CALL_BYTES) < 0) Py_CLEAR(module);
  return module;
}
