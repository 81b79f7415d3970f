// Holds a recv's stream until the sender has filled its block. One thread.
//
// Visibility: the sender's stream writes `filled` after its copy, behind a system-wide fence. This
// acquires it, and the stream orders our copy after this kernel.
#include "workspace.cuh"

KERNEL await_block(const u64* filled, u64 use, Status* status, u64 timeout_ns, i64 number,
                   u64 peer) {
  const u64 began = nanoseconds();
  while (load_acquire(filled) != use) {
    relax();
    if (static_cast<i64>(nanoseconds() - began) <= static_cast<i64>(timeout_ns) &&
        !load_relaxed(&status->abort)) continue;
    if (!load_relaxed(&status->fault)) status->report(DEADLINE, number, 1ull << peer);
    return;
  }
}
