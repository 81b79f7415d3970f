// Runs before and after a call of NCCL's, so that the watchdog can see one that does not end
// without calling CUDA. It reads the words only once they have stood still for long, so their order
// does not matter.
#include "workspace.cuh"

// One communicator's, in pinned host memory.
struct Marks {
  u64 count;  // odd inside a call
  u64 started;  // collectives
  i64 number;
  // A message's fingerprint on this rank, and the one that NCCL has brought from its sender.
  u64 expected, heard;
  u32 eager;  // an eager collective is marked by its stream: see nccl/watch.py
};

// The same on the device, because reading host memory is slow. NCCL sends `fingerprint`.
struct Counts {
  u64 count, started, fingerprint;
};

KERNEL mark(Marks* marks, Counts* counts, i64 number, u64 fingerprint, Status* status) {
  const u64 count = ++counts->count;
  if (count % 2) {
    if (number > 0) marks->started = ++counts->started;
    marks->number = number;
    marks->expected = marks->heard = counts->fingerprint = fingerprint;
  } else if (status && load_relaxed(&marks->heard) != fingerprint) {
    if (!load_relaxed(&status->fault)) status->report(MISMATCH, number, 0);
  }
  marks->count = count;
}
