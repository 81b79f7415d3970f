// The counts of an uneven call, which are arguments of its launch and no part of its plan.
#pragma once

#include "operands.h"

// As uneven.py's CountedForm. `row_bytes` is 0 for a call that has no such counts.
struct counted_form {
  long long row_bytes;
  enum { ALL_TO_ALL, GATHER, SCATTER } pattern;
  // Or -1, where every rank has the whole array.
  int root;
  // Of the call's signature, up to its counts.
  unsigned fingerprint;
  int position, size;
};

// One call's. The caller gives room for twice `size` counts, and for `size` slices.
struct counts {
  int64_t *values;
  struct slice *slices;
  int value_count;
  int64_t x_rows, out_rows;
  struct shared_counts shared;
};

// Reads `size` of them from a list, a tuple, an array or a tensor. Gives their sum; or -1, perhaps
// with an exception set, unless each is an integer that a number of rows can be.
int64_t read_rows(const struct counted_form *form, PyObject *given, int64_t *values);

// `due` is read only in an all-to-all. False, likewise, if the counts cannot be right.
bool read_counts(const struct counted_form *form, PyObject *given, PyObject *due,
                 struct counts *counts);

// Like `expected`, with another length on axis 0.
struct expectation with_rows(const struct expectation *expected, int64_t rows, int64_t row_bytes);
