// The launcher of schedulers.py's InLane, which puts a collective on the host in its group's order.
#pragma once

#include "launcher.h"

// Takes a launcher, the address of a count of pending collectives, a function that waits for those,
// and one that submits a function to their lane and gives its request.
PyObject *in_lane(PyObject *module, PyObject *arguments);
