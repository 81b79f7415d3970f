// Finding the user's frame, which every call through PyTorch does. callers.py has the rest.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

// Takes a function that tells a library's module by its name. Gives callers.py's `user_frame`.
PyObject *frame_finder(PyObject *module, PyObject *is_library);

bool is_main_thread(void);
