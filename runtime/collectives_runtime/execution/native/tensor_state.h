// What DLPack does not tell of a tensor. Python would, but in more time than a small call takes.
#pragma once

#include "common.h"

// Whether the tensor's storage holds its `elements` past its offset, and no tracer may be recording
// this thread. False too if this release of PyTorch cannot say, so the slow path asks in Python.
bool is_safe_to_launch(PyObject *tensor, int64_t elements, int64_t element_bytes);
