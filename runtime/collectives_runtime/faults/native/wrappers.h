// Wrappers that add no Python frame. Inside a training step the caches are cold, and one that
// passed its arguments on in Python would cost each call 5 µs. collectives/torch has the rest.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

extern PyMethodDef wrapper_functions[];
