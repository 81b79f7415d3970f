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
  u32 eager, padding;  // an eager collective is marked by its stream: see nccl/watch.py
};

// A group's also tell which graphs its GPU has run. Each slot has the low half of its step's
// number, from 1, above a digest of all steps so far. So it needs no fence, and can be missed.
struct GroupMarks : Marks {
  u64 replayed;
  u64 replays[REPLAY_SLOTS];
};

// The same on the device, because reading host memory is slow. NCCL sends `fingerprint`.
struct Counts {
  u64 count, started, fingerprint, replayed, digest;
  u32 eager;  // once there is a graph: the mark at the end of the latest eager collective
  Stopwatch watch;
};

struct Mark {
  // A message's. In a graph's first collective it is a name for the graph, and else 0.
  u32 fingerprint;
  u16 is_inside, is_message;
};

KERNEL mark(Marks* marks, Counts* counts, i64 number, Mark mark, Status* status, Timed timed) {
  const Counts before = *counts;  // all in one trip
  // If two starts race and count as one, the second end finds the wrong parity.
  const u64 count = counts->count = before.count + 1;
  u64 fault = count % 2 == mark.is_inside ? 0 : SIDE_BY_SIDE;
  if (mark.is_inside) {
    if (number > 0) marks->started = counts->started = before.started + 1;
    marks->number = number;
    if (mark.is_message) marks->expected = marks->heard = counts->fingerprint = mark.fingerprint;
  } else if (mark.is_message && load_relaxed(&marks->heard) != mark.fingerprint) {
    fault = fault ? fault : MISMATCH;
  }
  // A graph is logged at its start, because another than the peers' may never end. The eager call
  // that came before it is known only afterwards, when NCCL has put the two in order.
  if (!mark.is_message && mark.fingerprint) {
    const u64 mixed =
        (before.digest ^ (mark.is_inside ? mark.fingerprint : before.eager)) * 0x9e3779b97f4a7c15;
    const u64 step = counts->replayed = before.replayed + 1;
    counts->digest = mixed ^ mixed >> 29;
    auto* log = static_cast<GroupMarks*>(marks);
    store_relaxed(&log->replays[step % REPLAY_SLOTS], step << 32 | mixed >> 32);
    store_relaxed(&log->replayed, step);
  }
  if (fault && !load_relaxed(&status->fault)) status->report(fault, number, 0);
  marks->count = count;
  if (mark.is_inside) counts->watch.start(timed);
  else counts->watch.stop(timed, &status->abort);
}
