#include "wrappers.h"

#include "callers.h"

// The calls of `call_deferring` that this thread is in. Only the main one runs signal handlers.
static _Thread_local int depth;

// The entries of signals.py's _HOOKS.
enum { GET_HANDLER, SIGNALS, HANDLERS, WRAP_HANDLERS, DUE, RUN_DUE };

static bool wrap_new_handlers(PyObject *const *hooks) {
  bool is_known = PyList_GET_SIZE(hooks[HANDLERS]) == PyTuple_GET_SIZE(hooks[SIGNALS]);
  for (Py_ssize_t k = 0; is_known && k < PyTuple_GET_SIZE(hooks[SIGNALS]); k++) {
    PyObject *number = PyTuple_GET_ITEM(hooks[SIGNALS], k);
    PyObject *handler = PyObject_CallOneArg(hooks[GET_HANDLER], number);
    if (!handler) return false;
    is_known = handler == PyList_GET_ITEM(hooks[HANDLERS], k);
    Py_DECREF(handler);
  }
  if (is_known) return true;
  PyObject *result = PyObject_CallNoArgs(hooks[WRAP_HANDLERS]);
  Py_XDECREF(result);
  return result;
}

// Takes over `result`. Without one, the handlers' runner gets the pending error, and raises it.
static PyObject *after_due_handlers(PyObject *const *hooks, PyObject *result) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  PyObject *ran = PyObject_CallOneArg(hooks[RUN_DUE], error ?: Py_None);
  if (!ran) Py_CLEAR(result);
  Py_XDECREF(ran), Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
  return result;
}

static PyObject *call_deferring(PyObject *Py_UNUSED(module), PyObject *const *given,
                                Py_ssize_t count, PyObject *keywords) {
  if (depth || !is_main_thread())
    return PyObject_Vectorcall(given[1], given + 2, count - 2, keywords);
  PyObject *const *hooks = PySequence_Fast_ITEMS(given[0]);
  if (!wrap_new_handlers(hooks)) return NULL;
  depth++;
  PyObject *result = PyObject_Vectorcall(given[1], given + 2, count - 2, keywords);
  depth--;
  return PyDict_GET_SIZE(hooks[DUE]) ? after_due_handlers(hooks, result) : result;
}

static PyObject *is_deferring(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
  return PyBool_FromLong(depth);
}

static PyObject *call_by_last_type(PyObject *Py_UNUSED(module), PyObject *const *given,
                                   Py_ssize_t count, PyObject *keywords) {
  bool fits = !keywords && (PyObject *)Py_TYPE(given[count - 1]) == given[0];
  return PyObject_Vectorcall(given[fits ? 1 : 2], given + 3, count - 3, keywords);
}

static PyObject *as_method(PyObject *Py_UNUSED(module), PyObject *callable) {
  return PyInstanceMethod_New(callable);
}

PyMethodDef wrapper_functions[] = {
    {"call_deferring", (PyCFunction)(void *)call_deferring, METH_FASTCALL | METH_KEYWORDS,
     "Takes the hooks, a function and its arguments."},
    {"is_deferring", is_deferring, METH_NOARGS, "Whether this thread is in such a call."},
    {"call_by_last_type", (PyCFunction)(void *)call_by_last_type, METH_FASTCALL | METH_KEYWORDS,
     "Takes a type, the function for arguments that end with one, another, and the arguments."},
    {"as_method", as_method, METH_O, "A callable that binds to an instance, as a function does."},
    {0}};
