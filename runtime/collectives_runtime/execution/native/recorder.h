// One kind of call in the flight recorder, as flight_recorder.py's RecorderHooks describes it.
#pragma once

#include "common.h"
#include "record.h"

struct recorder {
  PyObject *append, *activity, *sites;
  Timer *timer;
  struct {
    int64_t count, transfer_count, current;
  } *numbers;
  struct {
    int64_t calls, bytes, counter;
  } *tally;
  long long bytes;
  int is_transfer;
};

// The recorder borrows from `hooks`.
bool parse_recorder(PyObject *hooks, struct recorder *recorder);

// As FlightRecorder.record, but gives the entry, or NULL after an error. `counts` is NULL, or the
// bytes of those that replace the activity's own.
PyObject *record(const struct recorder *recorder, PyFrameObject *caller, PyObject *counts,
                 int64_t bytes, int64_t *number);
