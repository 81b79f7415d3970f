#include "callers.h"

#include <pthread.h>

static PyObject *name_key;
// NULL until that thread has run.
static PyThreadState *main_thread;

static int note_main_thread(void *Py_UNUSED(nothing)) {
  main_thread = PyThreadState_Get();
  return 0;
}

static void note_forking_thread(void) { main_thread = PyGILState_GetThisThreadState(); }

bool is_main_thread(void) { return PyThreadState_Get() == main_thread; }

static int is_in_library(PyFrameObject *frame, PyObject *is_library) {
  PyObject *globals = PyFrame_GetGlobals(frame), *name = PyDict_GetItem(globals, name_key);
  PyObject *answer = name ? PyObject_CallOneArg(is_library, name) : Py_NewRef(Py_True);
  int is_in = answer ? answer == Py_True : -1;
  Py_DECREF(globals);
  Py_XDECREF(answer);
  return is_in;
}

// Takes over `frame`. NULL if there is none, or after an error.
static PyFrameObject *outside_libraries(PyFrameObject *frame, PyObject *is_library) {
  for (int is_in; frame && (is_in = is_in_library(frame, is_library));)
    Py_SETREF(frame, is_in < 0 ? NULL : PyFrame_GetBack(frame));
  return frame;
}

static PyObject *user_frame(PyObject *is_library, PyObject *const *Py_UNUSED(depth),
                            Py_ssize_t Py_UNUSED(count)) {
  PyFrameObject *own = PyThreadState_GetFrame(PyThreadState_Get());
  PyFrameObject *found = outside_libraries((PyFrameObject *)Py_XNewRef(own), is_library);
  if (!found && main_thread && !PyErr_Occurred()) {
    // A collection could let that thread run, and end a frame while its object is being made.
    int collected = PyGC_Disable();
    found = outside_libraries(PyThreadState_GetFrame(main_thread), is_library);
    if (collected) PyGC_Enable();
  }
  if (!found && !PyErr_Occurred())
    return (PyObject *)own ?: PyErr_Format(PyExc_ValueError, "no Python code has called");
  Py_XDECREF(own);
  return (PyObject *)found;
}

PyObject *frame_finder(PyObject *Py_UNUSED(module), PyObject *is_library) {
  static PyMethodDef definition = {"user_frame", (PyCFunction)(void *)user_frame, METH_FASTCALL, 0};
  if (!(name_key = PyUnicode_InternFromString("__name__"))) return NULL;
  Py_AddPendingCall(note_main_thread, NULL);
  pthread_atfork(NULL, NULL, note_forking_thread);
  return PyCFunction_New(&definition, is_library);
}
