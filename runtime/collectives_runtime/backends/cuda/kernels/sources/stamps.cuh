// When each call began and ended on this GPU. native/stamps.c collects that for the rank's record.
//
// The stamps are in device memory: a kernel that writes to the host's ends a microsecond later. No
// result depends on them, so nothing orders them. Each packet of times names its ticket.
#pragma once
#include "primitives.cuh"

// record.h's. Only the host reads it.
struct Label {
  u64 what, call;
};

struct Stamps {
  alignas(128) u32 tickets;
  struct {
    Packet label, begin, end;
  } ring[STAMPS];
};

// As in record.h.
constexpr u32 IN_KERNELS = 2, IN_NCCL = 3;

// What a kernel needs to time a call. `label.call` is 0 if it is not to.
struct Timed {
  Stamps* stamps;
  Label label;

  u32 take_ticket() const {
    const u32 ticket = atomicInc(&stamps->tickets, ~0u);
    store<false>(&stamps->ring[ticket % STAMPS].label, {label.what, label.call});
    return ticket;
  }

  // The ticket is inverted, because a new ring is all zeros.
  void begin(u32 ticket, u64 now, u32 route) const {
    store<false>(&stamps->ring[ticket % STAMPS].begin, {now, u64{route} << 32 | ~ticket});
  }

  // `now` is 0 after a failure. All ranks give the same `sequence`.
  void end(u32 ticket, u64 now, u32 sequence) const {
    store<false>(&stamps->ring[ticket % STAMPS].end, {now, u64{sequence} << 32 | ~ticket});
  }
};

// For a call that lies between two kernels of one thread, as NCCL's do. It is in device memory.
struct Stopwatch {
  u32 ticket, sequence;
  u64 began;

  void start(const Timed& timed) {
    if (!timed.label.call) return;
    began = nanoseconds();
    timed.begin(ticket = timed.take_ticket(), began, IN_NCCL);
  }

  // An aborted call ends as if it had succeeded. Only a long one is worth asking the host about.
  void stop(const Timed& timed, const u64* is_aborted) {
    constexpr u64 LONG_NS = 1000 * 1000;
    if (!timed.label.call) return;
    const u64 now = nanoseconds();
    timed.end(ticket, now - began > LONG_NS && load_relaxed(is_aborted) ? 0 : now, ++sequence);
  }
};
