// A communicator of NCCL's. NCCL has no deadline, so each call lies between two marks.
// Nor does it compare calls, so each leaves a term for faults/comparison.py.
#pragma once

#include "eager_times.h"
#include "request.h"

#define FOR_EACH_NCCL_FUNCTION(X)                                                                  \
  X(ncclAllGather, void *x, void *out, size_t count, int type, void *comm, void *stream)           \
  X(ncclAllReduce, void *x, void *out, size_t count, int type, int op, void *comm, void *stream)   \
  X(ncclBroadcast, void *x, void *out, size_t count, int type, int root, void *comm, void *stream) \
  X(ncclGroupEnd, void)                                                                            \
  X(ncclGroupStart, void)                                                                          \
  X(ncclRecv, void *out, size_t count, int type, int peer, void *comm, void *stream)               \
  X(ncclReduce, void *x, void *out, size_t count, int type, int op, int root, void *comm,          \
    void *stream)                                                                                  \
  X(ncclReduceScatter, void *x, void *out, size_t count, int type, int op, void *comm,             \
    void *stream)                                                                                  \
  X(ncclSend, void *x, size_t count, int type, int peer, void *comm, void *stream)

struct nccl {
  FOR_EACH_NCCL_FUNCTION(DECLARE_FUNCTION)
};

// As in mark.cu.
struct marks {
  uint64_t count, started;
  int64_t number;
  uint64_t expected, heard;
  uint32_t eager;
};

struct counts {
  uint64_t count, started, fingerprint, replayed, digest;
  uint32_t eager;
};

struct mark {
  uint32_t fingerprint;
  uint16_t is_inside, is_message;
};

// What a call's term is made of.
struct term {
  int64_t number, fingerprint, balance;
};

typedef struct {
  PyObject_HEAD
  Queue *queue;
  struct nccl nccl;
  void *handle;
  int rank, size;
  // Bytearrays for the calls not yet taken, as in Terms, and how many there have been.
  PyObject *numbers, *terms;
  uint32_t call_count;
  // Of the latest collective that was captured.
  uint64_t capture;
  struct marks *marks;
  // On the device.
  struct counts *counts;
  // Of the collective that is being issued.
  struct timed timed;
  // NULL if nothing is recorded.
  struct eager_times *eager_times;
  // Set before it is aborted or destroyed, which frees `handle`.
  volatile char has_ended;
} Communicator;

extern PyTypeObject CommunicatorType;

// In a communicator of two, whose rank 0 is the sender. The receiver compares the fingerprints.
int launch_on_nccl(Communicator *pair, bool is_send, const struct message *message, void *stream);
