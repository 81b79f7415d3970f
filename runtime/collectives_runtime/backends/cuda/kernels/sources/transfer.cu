// Sends and recvs between the GPUs of one host. Each direction has a ring in the sender's memory,
// which the receiver maps. Its lanes are independent queues, and a long message has a slice in
// each. A lane's two cursors count bytes and only rise. They live on the device, so graphs replay.
//
// Visibility: a block's stores precede its sync, and one thread then releases `written`. The
// receiver's thread acquires that before the sync that precedes its block's loads.
// Reuse: the same with `taken`, which the sender acquires before it overwrites.
// Progress: a block serves its lanes by message and then by lane, and so does the peer's, whatever
// its grid. So both always work on the first that is unfinished. A direction has one kernel at a
// time on each side, which a lock sees to where nothing else does.
#include "workspace.cuh"

constexpr u32 HEADER = CACHE_LINE, CHUNK = LANE_BYTES / 4;

struct Ring {
  struct {
    alignas(CACHE_LINE) u64 written;
    alignas(CACHE_LINE) u64 taken;
  } cursors[RING_LANES];
  Packet lanes[RING_LANES][LANE_BYTES / PACKET];
};
static_assert(sizeof(Ring) <= RING_BYTES);

// The next four are as in native/ring.h. A Side is in host memory, and only tells hosts and streams
// when a launch would not have to wait. No result depends on it.
struct Side {
  u64 started;
  i64 number;
  u64 offered, arrived;
};

struct Message {
  char* data;
  u64 bytes, slice_bytes;
  i64 number;
  u32 fingerprint, lanes;
};

struct Direction {
  Ring* ring;
  Side* side;
  Lock* lock;  // this end's, once a graph holds one of its messages
  u32 is_send, peer, blocks, count;
  Timed timed;
  Message messages[MESSAGES_PER_LAUNCH];
};

struct Transfers {
  Status* status;
  Direction directions[2 * (MAX_RANKS - 1)];
};

// One block's part of one message.
class Slice {
 public:
  Slice(const Transfers& args, const Direction& direction, const Message& message, u32 lane)
      : args_(args), direction_(direction), message_(message), lane_(lane),
        packets_(direction.ring->lanes[lane]) {
    const u64 begin = lane * message.slice_bytes, left = message.bytes - begin;
    data_ = message.data + begin;
    bytes_ = left < message.slice_bytes ? left : message.slice_bytes;
  }

  // `start` is shared. Thread 0 sets it before the first sync, and all have read it by the last.
  template <bool SENDS>
  bool move(u64& start) const {
    auto& cursors = direction_.ring->cursors[lane_];
    u64 *ours = SENDS ? &cursors.written : &cursors.taken,
        *theirs = SENDS ? &cursors.taken : &cursors.written;
    const Packet header = {message_.bytes, message_.fingerprint};
    u64 end = 0, fault = 0;
    if (threadIdx.x == 0) {
      // After a failure our input may be garbage, which the peer must not take for data.
      if (SENDS) fault = load_relaxed(&args_.status->fault);
      start = load_relaxed(ours);
      if (!lane_) announce(start + HEADER + padded(bytes_));
    }
    for (u64 done = 0; !done || done < bytes_; done += CHUNK) {
      const u32 length = bytes_ - done < CHUNK ? bytes_ - done : CHUNK;
      bool goes_on = true;
      if (threadIdx.x == 0) {
        end = start + HEADER + done + padded(length);
        // A chunk is released whole, and a shorter message than ours would never reach `end`.
        const u64 due = SENDS || done ? end : start + HEADER;
        goes_on = wait([&] { return load_acquire(theirs) + (SENDS ? LANE_BYTES : 0) >= due; });
        if (goes_on && !done) {
          if (SENDS) store<false>(at(start), header);
          else goes_on = load<false>(at(start)) == header || fail(MISMATCH);
        }
      }
      if (__syncthreads_or(!goes_on)) return false;
      if (aligned(data_, length)) copy<SENDS, true, 8>(start + HEADER + done, done, length);
      else copy<SENDS, false, 1>(start + HEADER + done, done, length);
      if (__syncthreads_or(fault != 0)) return false;
      if (threadIdx.x == 0) store_release(ours, end);
    }
    return true;
  }

 private:
  const Transfers& args_;
  const Direction& direction_;
  const Message& message_;
  const u32 lane_;
  Packet* const packets_;
  char* data_;
  u64 bytes_;

  static u64 padded(u64 bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

  Packet* at(u64 cursor) const { return packets_ + u32(cursor) % LANE_BYTES / PACKET; }

  void announce(u64 end) const {
    store_relaxed(reinterpret_cast<u64*>(&direction_.side->number), message_.number);
    store_relaxed(&direction_.side->started, end);
    if (direction_.is_send) store_relaxed(&direction_.side->arrived, end);
  }

  template <bool SENDS, bool WHOLE, u32 BATCH>
  void copy(u64 cursor, u64 done, u32 length) const {
    const Piece<WHOLE> array = {data_ + done, length};
    const u32 stride = blockDim.x * PACKET;
#pragma unroll 1
    for (u32 first = threadIdx.x * PACKET; first < length; first += BATCH * stride) {
      Packet packets[BATCH];
      FOR_EACH(k, BATCH) {
        const u32 offset = first + k * stride;
        if (offset < length)
          packets[k] = SENDS ? array.get(offset) : load<false>(at(cursor + offset));
      }
      FOR_EACH(k, BATCH) {
        const u32 offset = first + k * stride;
        if (offset >= length) break;
        if (SENDS) store<false>(at(cursor + offset), packets[k]);
        else array.set(offset, packets[k]);
      }
    }
  }

  template <class Condition>
  bool wait(Condition holds) const {
    if (holds()) return true;
    const u64 began = nanoseconds();
    for (u32 polls = 1; !holds(); ++polls) {
      relax();
      if (polls % 256) continue;  // reading the host's memory is slow
      if (args_.status->ends_wait(nanoseconds() - began)) return fail(DEADLINE);
    }
    return true;
  }

  bool fail(u64 cause) const {
    if (!load_relaxed(&args_.status->fault))
      args_.status->report(cause, message_.number, 1ull << direction_.peer);
    return false;
  }
};

inline bool run(const Transfers& args, const Direction& direction, u32 block) {
  __shared__ u64 start;
  const i64 number = direction.messages[0].number;
  if (direction.lock && !direction.lock->take(number)) {
    if (!threadIdx.x && !load_relaxed(&args.status->fault))
      args.status->report(SIDE_BY_SIDE, number, 0);
    return false;
  }
#pragma unroll 1
  for (u32 k = 0; k < direction.count; ++k) {
    const Message& message = direction.messages[k];
#pragma unroll 1
    for (u32 lane = block; lane < message.lanes; lane += direction.blocks) {
      const Slice slice(args, direction, message, lane);
      if (!(direction.is_send ? slice.move<true>(start) : slice.move<false>(start))) return false;
    }
  }
  if (direction.lock) direction.lock->give_back(direction.blocks);
  return true;
}

KERNEL transfer(const __grid_constant__ Transfers args) {
  u32 block = blockIdx.x, index = 0;
  while (block >= args.directions[index].blocks) block -= args.directions[index++].blocks;
  const Timed& timed = args.directions[index].timed;
  // This thread is idle while the first one waits for the peer.
  const bool keeps_time = !block && threadIdx.x + 1 == blockDim.x && timed.label.call;
  u32 ticket = 0;
  if (keeps_time) {
    const u64 now = nanoseconds();
    timed.begin(ticket = timed.take_ticket(), now, IN_KERNELS);
  }
  const bool is_done = run(args, args.directions[index], block);
  if (keeps_time) timed.end(ticket, is_done ? nanoseconds() : 0, 0);
}
