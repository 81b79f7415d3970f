#include "stand_ins.h"

#include <stdlib.h>

enum { LARGEST_UNIT = 16 };

// Until the stand-in is allocated, a copy has the operand as its source, and its first dimension
// is a run of bytes.
static struct copy *add(const struct expectation *expected, struct operand *operand,
                        int64_t run_bytes, struct stand_in **list) {
  struct stand_in *added = operand->shift_count ? NULL : PyMem_New(struct stand_in, 1);
  if (!added) return NULL;
  added->next = *list, added->operand = operand, added->expected = expected, *list = added;
  struct copy *copy = &added->copy;
  copy->source = operand->address, copy->dimensions = 1, copy->shift_count = 0;
  copy->innermost_first[0].extent = run_bytes, copy->innermost_first[0].source_stride = 1;
  operand->copies = copy, operand->copy_count = 1, operand->whole_shape = NULL;
  return copy;
}

// Whether each stride clears all that the smaller ones reach, as in any slice or transpose.
static bool is_nested(const struct copy *copy) {
  for (uint32_t d = 1; d < copy->dimensions; d++) {
    int64_t stride = llabs(copy->innermost_first[d].source_stride);
    int64_t reach = copy->innermost_first[0].extent;
    for (uint32_t other = 1; other < copy->dimensions; other++) {
      int64_t step = llabs(copy->innermost_first[other].source_stride);
      if (other != d && step <= stride) reach += step * (copy->innermost_first[other].extent - 1);
    }
    if (stride < reach) return false;
  }
  return true;
}

bool want_stand_in(const struct array *array, const struct expectation *expected,
                   struct operand *operand, struct stand_in **list) {
  struct copy *copy = add(expected, operand, array->dtype->elsize, list);
  if (!copy) return false;
  operand->end = operand->address + array->dtype->elsize;
  for (int axis = array->shape.ndim; axis--;) {
    int64_t extent = array->shape.lengths[axis], stride = array->strides[axis];
    typeof(*copy->innermost_first) *inner = &copy->innermost_first[copy->dimensions - 1];
    *(stride < 0 ? &operand->address : &operand->end) += (extent - 1) * stride;
    if (stride == inner->extent * inner->source_stride) {
      inner->extent *= extent;
    } else if (extent > 1) {
      if (copy->dimensions++ == MAX_COPY_DIMENSIONS) return false;
      inner[1].extent = extent, inner[1].source_stride = stride;
    }
  }
  return !expected->is_written || is_nested(copy);
}

bool shield_inputs(struct operand *inputs, const struct expectation *expected, int count,
                   struct stand_in **list) {
  for (const struct stand_in *output = *list; output; output = output->next) {
    for (int k = 0; output->expected->is_written && k < count; k++) {
      struct operand *x = &inputs[k];
      bool is_reached = x->address < output->operand->end && output->operand->address < x->end;
      if (is_reached && !x->copy_count && !add(&expected[k], x, expected[k].bytes, list))
        return false;
    }
  }
  return true;
}

bool repeats_an_output(const struct stand_in *list, const struct operand *outputs, int count) {
  for (; list; list = list->next)
    for (int k = 0; list->expected->is_written && k < count; k++)
      if (&outputs[k] != list->operand && outputs[k].address == list->operand->address) return true;
  return false;
}

static void complete(struct copy *copy, char *dense, int64_t bytes, bool spreads) {
  typeof(*copy->innermost_first) *dimensions = copy->innermost_first;
  uintptr_t all = LARGEST_UNIT | (uintptr_t)dense | (uintptr_t)copy->source | dimensions->extent;
  for (uint32_t d = 1; d < copy->dimensions; d++) all |= dimensions[d].source_stride;
  copy->unit = all & -all, copy->count = bytes / copy->unit;
  dimensions->extent /= copy->unit, dimensions->source_stride = copy->unit;
  if (dimensions->extent == 1 && copy->dimensions > 1)
    memmove(dimensions, dimensions + 1, --copy->dimensions * sizeof *dimensions);

  int64_t dense_stride = copy->unit;
  for (uint32_t d = 0; d < copy->dimensions; dense_stride *= dimensions[d++].extent) {
    dimensions[d].target_stride = spreads ? dimensions[d].source_stride : dense_stride;
    if (spreads) dimensions[d].source_stride = dense_stride;
  }
  copy->target = spreads ? copy->source : dense;
  if (spreads) copy->source = dense;
}

PyObject *allocate_stand_ins(struct stand_in *list, int64_t *bytes) {
  int count = 0;
  for (const struct stand_in *each = list; each; each = each->next) count++;
  PyObject *arrays = PyTuple_New(count);
  for (int k = 0; arrays && list; list = list->next, k++) {
    const struct expectation *expected = list->expected;
    struct operand *operand = list->operand;
    // On the host nothing depends on the library, and NumPy is the quicker.
    PyObject *array =
        operand->tensor && expected->device
            ? new_tensor(&expected->shape, operand->tensor, expected->tensor_options,
                         &operand->address)
            : new_array(&expected->shape, expected->dtype, expected->device, &operand->address);
    if (!array) return Py_DECREF(arrays), NULL;
    PyTuple_SET_ITEM(arrays, k, array);
    operand->end = operand->address + expected->bytes, *bytes += expected->bytes;
    complete(&list->copy, operand->address, expected->bytes, expected->is_written);
  }
  return arrays;
}

void free_stand_ins(struct stand_in *list) {
  for (struct stand_in *next; list; list = next) {
    next = list->next;
    PyMem_Free(list);
  }
}
