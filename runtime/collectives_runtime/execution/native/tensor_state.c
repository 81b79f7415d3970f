#include "tensor_state.h"

#include <dlfcn.h>

// Those under which `torch.jit.trace`, `make_fx` and `torch.export` record.
static const char *const TRACING_KEYS[] = {"Tracer", "Python", "PreDispatch"};
enum { KEYS = sizeof TRACING_KEYS / sizeof *TRACING_KEYS };

static struct {
  // Of PyTorch's stable C interface. A handle points to an at::Tensor, which is one pointer.
  int32_t (*storage_size)(void *handle, int64_t *bytes);
  int32_t (*storage_offset)(void *handle, int64_t *elements);
  void *library;
  // A DispatchKeySet.
  uint64_t tracing;
} found;

// A thread's own variable, which starts with the keys that it adds to the default ones.
static const uint64_t *keys_of_this_thread(void) {
  static _Thread_local const uint64_t *keys;
  return keys ?: (keys = dlsym(found.library, "_ZN3c104impl26raw_local_dispatch_key_setE"));
}

static void **handle_of(PyObject *tensor) { return (void **)(tensor + 1); }

static bool look_up(PyObject *tensor) {
  PyObject *module = PyImport_ImportModule("torch._C");
  PyObject *path = module ? PyModule_GetFilenameObject(module) : NULL;
  PyObject *bytes = path ? PyUnicode_EncodeFSDefault(path) : NULL;
  void *library = bytes ? dlopen(PyBytes_AS_STRING(bytes), RTLD_LAZY | RTLD_NOLOAD) : NULL;
  found.library = library;
  int64_t address;
  bool is_whole =
      library && (found.storage_size = dlsym(library, "aoti_torch_get_storage_size")) &&
      (found.storage_offset = dlsym(library, "aoti_torch_get_storage_offset")) &&
      keys_of_this_thread() && take_int(PyObject_GetAttrString(tensor, "_cdata"), &address) &&
      *handle_of(tensor) == (void *)address;
  for (int k = 0; is_whole && k < KEYS; k++) {
    PyObject *key = PyObject_CallMethod(module, "_parse_dispatch_key", "s", TRACING_KEYS[k]);
    PyObject *set = key ? PyObject_CallMethod(module, "DispatchKeySet", "N", key) : NULL;
    int64_t bits = 0;
    is_whole = set && take_int(PyObject_CallMethod(set, "raw_repr", NULL), &bits);
    found.tracing |= bits;
    Py_XDECREF(set);
  }
  Py_XDECREF(bytes), Py_XDECREF(path), Py_XDECREF(module);
  return is_whole;
}

bool is_safe_to_launch(PyObject *tensor, int64_t elements, int64_t element_bytes) {
  static enum { UNKNOWN, FOUND, MISSING } state;
  if (state == UNKNOWN) {
    bool is_found = look_up(tensor);
    if (!PyErr_Occurred()) state = is_found ? FOUND : MISSING;
  }
  if (state != FOUND || *keys_of_this_thread() & found.tracing) return false;
  int64_t bytes, offset;
  return !elements || (!found.storage_size(handle_of(tensor), &bytes) &&
                       !found.storage_offset(handle_of(tensor), &offset) &&
                       (offset + elements) * element_bytes <= bytes);
}
