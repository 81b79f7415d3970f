// Runs before and after each NCCL call in a graph, so that the watchdog can see one that does not
// end, without calling CUDA. It reads the words only after they have stood still for
// a long time, so their order does not matter.
#include "workspace.cuh"

// `counts` holds the marks and the started collectives, because reading host memory is slow.
KERNEL mark(Status* status, u64* counts, i64 number) {
  const u64 marks = ++counts[0];
  if (marks % 2 && number > 0) status->nccl_started = ++counts[1];
  status->nccl_number = number;
  status->nccl_marks = marks;
}
