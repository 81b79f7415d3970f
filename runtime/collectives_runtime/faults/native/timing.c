// record.h's Timer, for the calls that Python records and runs.
#define PY_SSIZE_T_CLEAN
#include "launcher.h"
#include "callers.h"
#include "wrappers.h"
#include "record.h"

#include <structmember.h>

static PyObject *timer_attach(Timer *self, PyObject *arguments) {
  PyObject *owner;
  if (!PyArg_ParseTuple(arguments, "O&IO", as_address, &self->times, &self->group, &owner))
    return NULL;
  Py_XSETREF(self->owner, Py_NewRef(owner));
  Py_RETURN_NONE;
}

static PyObject *timer_issue(Timer *self, PyObject *const *given, Py_ssize_t count) {
  if (count != 6 || !PyList_Check(given[1]) || !PyFrame_Check(given[2]))
    return PyErr_Format(PyExc_TypeError, "expected 6 arguments, with a list and a frame");
  if (!self->times) Py_RETURN_NONE;
  PyFrameObject *caller = (PyFrameObject *)given[2];
  PyObject *code = (PyObject *)PyFrame_GetCode(caller);
  long site = find_site(given[0], given[1], code, PyFrame_GetLasti(caller));
  Py_DECREF(code);
  if (site < 0) return NULL;
  note_issue(self, PyLong_AsLongLong(given[3]), site, PyLong_AsLong(given[4]),
             PyLong_AsLongLong(given[5]));
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *timer_take_label(Timer *self, PyObject *number) {
  struct label label = take_label(self, PyLong_AsLongLong(number));
  return PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize((char *)&label, sizeof label);
}

static PyObject *timer_take_timed(Timer *self, PyObject *number) {
  struct timed timed = take_timed(self, PyLong_AsLongLong(number));
  return PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize((char *)&timed, sizeof timed);
}

static PyObject *timer_expect_no_end(Timer *self, PyObject *number) {
  expect_no_end(self, PyLong_AsLongLong(number));
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *timer_run(Timer *self, PyObject *const *given, Py_ssize_t count) {
  struct label label;
  if (count < 2) return PyErr_Format(PyExc_TypeError, "expected a label and a function");
  if (PyBytes_Check(given[0]) && PyBytes_GET_SIZE(given[0]) == sizeof label)
    memcpy(&label, PyBytes_AS_STRING(given[0]), sizeof label);
  else label = take_label(self, PyLong_AsLongLong(given[0]));
  if (PyErr_Occurred()) return NULL;
  struct stopwatch watch = start_stopwatch(self, label);
  PyObject *result = PyObject_Vectorcall(given[1], given + 2, count - 2, NULL);
  stop_stopwatch(&watch, result, 0);
  return result;
}

static void timer_dealloc(Timer *self) {
  Py_XDECREF(self->owner);
  Py_TYPE(self)->tp_free(self);
}

static PyTypeObject TimerType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "timing.Timer",
    .tp_basicsize = sizeof(Timer),
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)timer_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"attach", (PyCFunction)timer_attach, METH_VARARGS,
             "Once: the address of the times, the group's id, and what keeps the times mapped."},
            {"issue", (PyCFunction)(void *)timer_issue, METH_FASTCALL,
             "Take an activity, its sites, the caller, and the call's number, counter and bytes."},
            {"take_label", (PyCFunction)timer_take_label, METH_O, "Of a call's number, as bytes."},
            {"take_timed", (PyCFunction)timer_take_timed, METH_O, "The same, for a kernel."},
            {"expect_no_end", (PyCFunction)timer_expect_no_end, METH_O, "Of a call's number."},
            {"run", (PyCFunction)(void *)timer_run, METH_FASTCALL,
             "Take a call's label or number, a function and its arguments, and time that."},
            {0}},
    .tp_members = (PyMemberDef[]){{"stamps", T_ULONGLONG, offsetof(Timer, stamps), 0, NULL}, {0}},
};

PyMODINIT_FUNC PyInit_timing(void) {
  static PyMethodDef functions[] = {{"frame_finder", frame_finder, METH_O, NULL}, {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "timing", .m_size = -1,
                                   .m_methods = functions};
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &TimerType) < 0 ||
                 PyModule_AddFunctions(module, wrapper_functions) < 0))
    Py_CLEAR(module);
  return module;
}
