#include "recorder.h"

bool parse_recorder(PyObject *hooks, struct recorder *recorder) {
  return PyArg_ParseTuple(hooks, "OOO!OO&O&Lp", &recorder->append, &recorder->activity,
                          &PyList_Type, &recorder->sites, &recorder->timer, as_address,
                          &recorder->numbers, as_address, &recorder->tally, &recorder->bytes,
                          &recorder->is_transfer);
}

PyObject *record(const struct recorder *recorder, PyFrameObject *caller, PyObject *counts,
                 int64_t bytes, int64_t *number) {
  PyObject *code = (PyObject *)PyFrame_GetCode(caller);
  int instruction = PyFrame_GetLasti(caller);
  bool is_timed = recorder->timer->times;
  long site = is_timed ? find_site(recorder->activity, recorder->sites, code, instruction) : 0;
  PyObject *entry = site < 0 ? NULL : PyTuple_New(counts ? 5 : 4);
  if (!entry) return Py_DECREF(code), NULL;
  *number =
      recorder->is_transfer ? -++recorder->numbers->transfer_count : ++recorder->numbers->count;
  recorder->numbers->current = *number;
  recorder->tally->calls++, recorder->tally->bytes += bytes;
  if (is_timed) note_issue(recorder->timer, *number, site, recorder->tally->counter, bytes);
  PyTuple_SET_ITEM(entry, 0, PyLong_FromLongLong(*number));
  PyTuple_SET_ITEM(entry, 1, Py_NewRef(recorder->activity));
  PyTuple_SET_ITEM(entry, 2, code);
  PyTuple_SET_ITEM(entry, 3, PyLong_FromLong(instruction));
  if (counts) PyTuple_SET_ITEM(entry, 4, Py_NewRef(counts));
  if (PyErr_Occurred() || !is_same(PyObject_CallOneArg(recorder->append, entry), Py_None))
    Py_CLEAR(entry);
  return entry;
}
