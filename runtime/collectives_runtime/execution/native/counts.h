// The counts of an uneven call, which are arguments of its launch and no part of its plan.
#pragma once

#include "operands.h"

// Reads `size` rows from a list, a tuple, an array or a tensor. Gives their sum; or -1, perhaps
// with an exception set, unless each is an integer from 0 to `most`.
int64_t read_counts(PyObject *given, int size, int64_t most, int64_t *counts);

// Of an all-to-all, whose pieces lie one after another on both sides.
void fill_slices(const int64_t *sent, const int64_t *due, int size, int64_t row_bytes,
                 struct slice *slices);

// Like `expected`, with another length on axis 0.
struct expectation with_rows(const struct expectation *expected, int64_t rows, int64_t row_bytes);
