// One call, as one thread of one rank sees it: its sequence number, its waits, and its failure.
//
// Sequence: it lives on the device, so a replayed graph counts on. Each block adds a share to the
// counter's low bits after all its threads have read it. The shares add up to one whole, so the
// sequence number changes only when the last block adds, and no racing read can see it move.
//
// Headers: in every call, of every protocol, each rank sends each peer its sequence number and
// fingerprint, and does not finish before it has theirs. So a peer is at most one call ahead, and
// once it has started call k, it has finished k - 1, and that kernel's writes are visible. The
// reuse of memory between calls rests on this: what call k wrote is rewritten only in call k + 2,
// or in k + 1 after the handshake. Only flagged.cuh has an argument of its own.
//
// Graphs: all this needs a rank's calls to run one after another. So a graph's first kernel takes
// the workspace's lock, and its last one gives it back; those between pay nothing. Once a group has
// a graph, an eager kernel does both. A graph also has a name, which is part of its fingerprints,
// so that ranks which replay different ones have a mismatch.
//
// Failure: a thread whose wait fails sends nothing more, and later kernels do nothing, so a peer
// never takes garbage for data. It fails in its turn.
#pragma once
#include "workspace.cuh"

// Where each rank's arrays are, in this rank's address space.
struct Addresses {
  char* inputs[RANKS];
  char* outputs[RANKS];
};

// What all ranks know after the handshake, so that they all take the same path.
struct Handshake {
  bool agreed;
  bool all_mapped;
  bool whole;  // every piece is whole, aligned packets; only this rank's speed depends on it
};

// Above all, this has the peers' arguments cached by the time that a call waits for them.
inline void warm_up_peers(const Arguments& args) {
  if (threadIdx.x < RANKS) prefetch(args.peers[threadIdx.x].workspace->flags[blockIdx.x]);
}

// In a handshake, thread t deals with position t % RANKS, about the input or else the output. No
// kernel writes what this reads, so it is made before the Sync, while the previous kernel drains.
struct Translation {
  bool is_mapped = false;
  u64 offset = 0;

  explicit Translation(const Arguments& args) {
    warm_up_peers(args);
    if (blockIdx.x || threadIdx.x >= 2 * RANKS) return;
    const i64* table = threadIdx.x < RANKS ? args.input_translation : args.output_translation;
    is_mapped = table;
    if (table) offset = load_relaxed(reinterpret_cast<const u64*>(table) + threadIdx.x % RANKS);
  }

  u64 of(char* array) const { return is_mapped ? (u64)array + offset : 0; }
};

class Sync {
 public:
  const Arguments& args;

  // A word at `origin`, which an earlier kernel may have written, is part of the fingerprint.
  explicit Sync(const Arguments& args, const i32* origin = nullptr) : args(args) {
    if (keeps_time()) ticket_ = args.timed.take_ticket();
    // Apart, so that the compiler prepares all else before the wait. A refusal sets FAILED.
    if (__builtin_expect(args.locking & LOCKS, false)) {
      await_previous_kernel();
      if (!args.own->lock.take(args.number)) refuse(SIDE_BY_SIDE, {});
    }
    await_previous_kernel();
    counter_ = load_for_warp(&args.own->counter);  // lanes that vote must agree on a failure
    origin_ = origin ? *origin : 0;
    if (keeps_time()) args.timed.begin(ticket_, nanoseconds(), IN_KERNELS);
  }

  // Every thread's last step. One that has failed leaves without meeting any other, because the
  // rest of its warp may be waiting for it elsewhere, as in `give_back`.
  void end(bool is_done) const {
    if (!is_done) {
      fail();
      if (keeps_time()) args.timed.end(ticket_, 0, sequence());
      return;
    }
    if (__builtin_expect(args.locking & UNLOCKS, false)) args.own->lock.give_back(gridDim.x);
    if (!is_last_warp() || !args.timed.label.call) return;
    // Even with no data of its own, this warp has heard from every peer. A lane that left gives 0.
    is_done = __ballot_sync(~0u, true) == ~0u;
    if (keeps_time()) args.timed.end(ticket_, is_done ? nanoseconds() : 0, sequence());
  }

  bool failed_before() const { return counter_ & FAILED; }
  u64 sequence() const { return counter_ >> SHARE_BITS; }
  u32 parity() const { return sequence() & 1; }
  u64 step_word(u32 step) const { return sequence() << STEP_BITS | step % (1 << STEP_BITS); }

  // For the push protocols, where one warp compares headers while the others move data.
  void send_header(u64 note = 0) const {
    if (checks_headers() && !failed_before()) {
      store_relaxed(header(args.peers[lane_id()].workspace, 0, args.me()), {call_word(), note});
    }
  }

  // Every thread of the block calls this, after its first sends, and says if it has `failed`.
  bool compare_headers(bool failed = false) const {
    if (!count_block(failed)) return false;
    u64 note;
    return !checks_headers() || hear_header(lane_id(), note);
  }

  // The start of a push: `deliver` sends what `fetch` gives for each of this thread's offsets. Then
  // the ranks compare their calls. The caller fetches the `first`, beside the load of the counter.
  template <class Fetched, class Fetch, class Deliver>
  bool scatter(Fetched first, Fetch fetch, Deliver deliver) const {
    send_header();
    for_each_fetched(failed_before() ? 0 : args.span, first, fetch,
                     [&](u32 at, const Fetched& fetched) { return deliver(at, fetched), true; });
    return compare_headers();
  }

  // Returns whether the peer has come, with the same call.
  bool hear_header(u32 peer, u64& note) const {
    Packet theirs;
    const bool came = wait([&] {
      theirs = load_relaxed(header(args.own, 0, peer));
      return is_current(theirs.low);
    });
    note = theirs.high;
    return came && theirs.low == call_word();
  }

  // Adds this block's share, and returns whether all its threads may go on.
  bool count_block(bool failed = false) const {
    if (__syncthreads_or(failed || failed_before())) return false;
    if (threadIdx.x == 0) {
      atomicAdd(&args.own->counter, blockIdx.x ? 1 : (1ull << SHARE_BITS) - (gridDim.x - 1));
    }
    return true;
  }

  // For the barrier protocols: every block waits for every rank's header, and learns where the
  // first ARRAYS of its input and output are. A header follows the end of the sender's earlier
  // kernels, and is acquired, so all that they wrote is visible with it. It needs no fence even
  // after an early launch, since all that a peer then reads lies in the sender's own memory, as in
  // lock.cuh. Nor does any earlier call still use a rank's staging area or flags.
  template <u32 ARRAYS>
  Handshake shake_hands(Translation translation, Arrays own, Addresses& addresses) const {
    const u32 peer = threadIdx.x % RANKS, array = threadIdx.x / RANKS;
    // The output's header is not rewritten in every call, so it carries the whole sequence number.
    const auto word = [&] { return array ? sequence() : call_word(); };
    if (array < ARRAYS && blockIdx.x == 0) {
      const u64 address = translation.of(array ? own.output : own.input);
      Packet* ours = header(args.peers[peer].workspace, array, args.me());
      if (!failed_before()) publish(ours, {word(), address});
    }
    bool agreed = true;
    if (array < ARRAYS && !failed_before()) {
      // One loop for both headers: a peer in another call may never send the second.
      const Packet* theirs = header(args.own, array, peer);
      Packet seen;
      u64 first;
      const bool came = wait([&] {
        first = call_word_of(peer);
        seen = PEER_ATOMICS ? load_acquire(theirs) : Packet{load_acquire(&theirs->low)};
        return is_current(first) && (first != call_word() || seen.low == word());
      });
      agreed = came && first == call_word();
      const u64 address = PEER_ATOMICS ? seen.high : load_relaxed(&theirs->high);
      (array ? addresses.outputs : addresses.inputs)[peer] = (char*)address;
    }
    if (!count_block(!agreed)) return {};
    // Step 0 says only that this block runs.
    if (signals()) store_relaxed(flag_at(threadIdx.x), step_word(0));
    bool mapped = true, whole = true;
    FOR_EACH_RANK(r) {
      char* last = (ARRAYS == 2 ? addresses.outputs : addresses.inputs)[r];
      mapped &= addresses.inputs[r] && last;
      whole &= aligned(addresses.inputs[r], last);
    }
    return {true, mapped, whole && aligned(own.input, own.output, args.alignment)};
  }

  // Meets the same block of every rank. The block's earlier accesses precede its first sync, so
  // the release publishes them all; the acquire precedes the second, so all later ones see the
  // peers'. A peer may already have posted the next step, but no later one.
  bool barrier(u32 step, bool is_last = false) const {
    return !__syncthreads_or(!meet<true>(step, is_last, [] {}));
  }

  // A kernel's only barrier, after which it does nothing. Its end stands for the second sync. A
  // block that has only read the peers' memory, and has stored what it read, releases nothing.
  template <bool RELEASES = true>
  bool finish() const {
    return meet<RELEASES>(1, true, [] {});
  }

  // The same, with work that no peer needs to see done `meanwhile`.
  template <class Work>
  bool finish(Work meanwhile) const {
    return meet<true>(1, true, meanwhile);
  }

  // Polls until `ready`, and returns false if the deadline, a failure or the host comes first.
  template <class Ready>
  bool wait(Ready ready) const {
    u64 began = 0;
#pragma unroll 1
    for (u32 polls = 1; !ready(); ++polls) {
      relax();
      if (polls % POLLS_PER_LOOK) continue;
      const u64 now = nanoseconds();
      if (!began) began = now;
      if (load_relaxed(&args.own->counter) & FAILED) return false;
      if (args.status->ends_wait(now - began)) return false;
    }
    return true;
  }

  // The first thread to fail tells the host why, from the headers.
  void fail() const {
    if (atomicOr(&args.own->counter, FAILED) & FAILED) return;
    u64 absent = 0, fault = DEADLINE;
#pragma unroll 1
    for (u32 peer = 0; peer < RANKS; ++peer) {
      if (peer == args.me()) continue;
      const u64 theirs = call_word_of(peer);
      if (!is_current(theirs)) absent |= 1 << peer;
      else if (theirs != call_word()) fault = MISMATCH;
    }
    // The output goes back to the user, so a peer that comes late must not learn where it is. After
    // a mismatch no peer passes the handshake, and this would only make it wait.
    FOR_EACH_RANK(r) if (fault == DEADLINE && r != args.me()) {
      store_relaxed(&header(args.peers[r].workspace, 1, args.me())->low, 0);
    }
    args.status->report(fault, args.number, absent);
  }

  // Fails the call for a reason of this rank's own, such as one of its slices, and returns false.
  bool refuse(u64 fault, Refused slice) const {
    if (atomicOr(&args.own->counter, FAILED) & FAILED) return false;
    args.status->refused = slice;
    args.status->report(fault, args.number, 0);
    return false;
  }

 private:
  static constexpr u64 FAILED = 1ull << 63;
  static constexpr u32 STEP_BITS = 22;
  // A look at the host's word crosses PCIe, so only waits of about a millisecond take one.
  static constexpr u32 POLLS_PER_LOOK = 2048;

  u64 counter_;
  u32 ticket_, origin_;

  static bool is_last_warp() { return thread_index() + WARP >= thread_count(); }
  bool keeps_time() const { return thread_index() + 1 == thread_count() && args.timed.label.call; }

  // The grid's last warp, which has no data unless the grid is full.
  bool checks_headers() const {
    return CHECKED && is_last_warp() && lane_id() < RANKS && lane_id() != args.me();
  }

  u64 call_word() const { return u64{args.fingerprint ^ origin_} << 32 | (u32)sequence(); }
  bool is_current(u64 word) const { return (u32)word == (u32)sequence(); }

  Packet* header(Workspace* workspace, u32 array, u32 sender) const {
    return &workspace->headers[parity()][array][sender];
  }

  // Without PEER_ATOMICS, no access to a header is wider than 8 bytes. Its first word then releases
  // its second.
  static void publish(Packet* to, Packet header) {
    if (PEER_ATOMICS) return store_relaxed(to, header);
    store_relaxed(&to->high, header.high);
    store_release(&to->low, header.low);
  }

  u64 call_word_of(u32 peer) const {
    const Packet* theirs = header(args.own, 0, peer);
    return PEER_ATOMICS ? load_relaxed(theirs).low : load_relaxed(&theirs->low);
  }

  // In a barrier, thread r signals position r.
  bool signals() const { return threadIdx.x < RANKS && threadIdx.x != args.me(); }
  u64* flag_at(u32 peer) const { return &args.peers[peer].workspace->flags[blockIdx.x][args.me()]; }
  const u64* flag_of(u32 peer) const { return &args.own->flags[blockIdx.x][peer]; }

  template <bool RELEASES, class Work>
  bool meet(u32 step, bool is_last, Work meanwhile) const {
    const u64 reached = step_word(step);
    bool came = true;
    __syncthreads();
    if (is_last && threadIdx.x + WARP >= blockDim.x) admit_if_peers_run();
    if (signals()) {
      if (RELEASES) store_release(flag_at(threadIdx.x), reached);
      else store_relaxed(flag_at(threadIdx.x), reached);
    }
    meanwhile();
    if (signals()) {
      const u64* flag = flag_of(threadIdx.x);
      came = wait([&] { return load_acquire(flag) - reached < 2; });
    }
    return came;
  }

  // A whole warp calls this. It never waits: the end of the kernel admits the next one anyway.
  void admit_if_peers_run() const {
    const bool is_peer = lane_id() < RANKS && lane_id() != args.me();
    const u64 step = is_peer ? load_relaxed(flag_of(lane_id())) - step_word(0) : 0;
    if (__all_sync(~0u, step < 1 << STEP_BITS)) admit_next_kernel();
  }
};
