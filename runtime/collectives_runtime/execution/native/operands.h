// Where an array or a window lies, and whether a call's operands get in each other's way.
#pragma once

#include "arrays.h"

// What an operand must be.
struct expectation {
  // NULL on the host.
  const struct device *device;
  PyTypeObject *window_type;
  PyArray_Descr *dtype;
  // The shape as a tuple; NULL if it is one call's own.
  PyObject *shape_tuple;
  int64_t bytes;
  int most_shifts;
  bool is_written;
  // Of an input: the bytes to the output of the same index, if the two may overlap in that way.
  int64_t in_place_offset;
  // Where `new_tensor` keeps its options.
  PyObject **tensor_options;
  struct shape shape;
};

// What reading finds out about all operands of a call.
struct findings {
  // Given: whether a dense tensor is the run of its elements, of which autograd learns nothing.
  bool is_flat;
  int tensors;
  // Whether some of the GPU's memory that the call reads is not a tensor's.
  bool has_arrays;
  struct stand_in *stand_ins;
};

// False unless it is as expected, and an exception may then be set. One with gaps joins the
// `stand_ins`, and until they are allocated it covers its gaps too.
bool read_operand(PyObject *object, const struct expectation *expected, struct operand *operand,
                  struct findings *findings);

// An array, or a tensor if `x` is one.
PyObject *new_result(const struct expectation *expected, const struct operand *x,
                     struct operand *operand);

// Whether writing the outputs leaves each other, the inputs, and all offsets intact until they have
// been read. AddressComputationThunk has the same rule, and stages what breaks it.
bool can_write(const struct operand *inputs, const struct expectation *expected, int input_count,
               const struct operand *outputs, int output_count);
