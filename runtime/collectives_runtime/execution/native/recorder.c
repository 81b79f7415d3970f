#include "recorder.h"

bool parse_recorder(PyObject *hooks, struct recorder *recorder) {
  return PyArg_ParseTuple(hooks, "OOO&O&Lp", &recorder->append, &recorder->activity, as_address,
                          &recorder->numbers, as_address, &recorder->tally, &recorder->bytes,
                          &recorder->is_transfer);
}

PyObject *record(const struct recorder *recorder, PyFrameObject *caller, PyObject *counts,
                 int64_t bytes, int64_t *number) {
  PyObject *entry = PyTuple_New(counts ? 5 : 4);
  if (!entry) return NULL;
  *number =
      recorder->is_transfer ? -++recorder->numbers->transfer_count : ++recorder->numbers->count;
  recorder->numbers->current = *number;
  recorder->tally->calls++, recorder->tally->bytes += bytes;
  PyTuple_SET_ITEM(entry, 0, PyLong_FromLongLong(*number));
  PyTuple_SET_ITEM(entry, 1, Py_NewRef(recorder->activity));
  PyTuple_SET_ITEM(entry, 2, (PyObject *)PyFrame_GetCode(caller));
  PyTuple_SET_ITEM(entry, 3, PyLong_FromLong(PyFrame_GetLasti(caller)));
  if (counts) PyTuple_SET_ITEM(entry, 4, Py_NewRef(counts));
  if (PyErr_Occurred() || !is_same(PyObject_CallOneArg(recorder->append, entry), Py_None))
    Py_CLEAR(entry);
  return entry;
}
