// The rings of links.h for Python and for the dispatcher. links.py and progress.py use them.
#pragma once

#include <Python.h>

// Gives 0, or -1 with an exception set.
int add_transfer_types(PyObject *module);
