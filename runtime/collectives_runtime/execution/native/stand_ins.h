// Dense arrays that stand in for operands with gaps, and the copies between the two.
#pragma once

#include "operands.h"

struct stand_in {
  struct stand_in *next;
  struct operand *operand;
  const struct expectation *expected;
  struct copy copy;
};

// Adds one to `list`. False if one copy cannot reach the elements, or an output's overlap.
bool want_stand_in(const struct array *array, const struct expectation *expected,
                   struct operand *operand, struct stand_in **list);

// A message that has arrived is spread at once, while others of its call may still be leaving.
// So each input that it could reach gets a stand-in too.
bool shield_inputs(struct operand *inputs, const struct expectation *expected, int count,
                   struct stand_in **list);

// Whether an output with gaps starts where another output does. Otherwise they may interleave, as
// a grid's columns do, and are written in turn.
bool repeats_an_output(const struct stand_in *list, const struct operand *outputs, int count);

// Points each operand at a new array of its own library. Gives those, as a tuple, and adds their
// bytes.
PyObject *allocate_stand_ins(struct stand_in *list, int64_t *bytes);

void free_stand_ins(struct stand_in *list);
