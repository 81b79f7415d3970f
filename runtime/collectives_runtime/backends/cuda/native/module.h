// The module's functions. Each `for_` makes a launcher.
#pragma once

#include "driver.h"

#define ADDRESS(field) as_address, &self.field

// launchers.c
PyObject *for_kernel(PyObject *module, PyObject *none, PyObject *keywords);
PyObject *for_list(PyObject *module, PyObject *arguments);
PyObject *for_packing(PyObject *module, PyObject *arguments);
PyObject *for_tokens(PyObject *module, PyObject *arguments);
PyObject *for_adjoining(PyObject *module, PyObject *arguments);
PyObject *for_ragged(PyObject *module, PyObject *arguments);
// transfers.c
PyObject *for_transfers(PyObject *module, PyObject *arguments);
