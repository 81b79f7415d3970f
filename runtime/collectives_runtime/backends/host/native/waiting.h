// How a rank waits: it spins, then yields its core, and then sleeps.
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(ATOMIC_INT_LOCK_FREE == 2, "atomics with locks do not work between processes");

enum {
  SPIN_NANOSECONDS = 20 * 1000,
  // Well above the time that waking takes, or ranks would take turns to fall asleep.
  AWAKE_NANOSECONDS = 1000 * 1000,
  DOZE_NANOSECONDS = 5 * 1000 * 1000,
  POLLS_PER_CLOCK_READING = 16,
};

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Between polls. `start` is 0 at first. Returns false when it is time to sleep.
static inline bool stay_awake(int64_t *start, bool peer_needs_this_core) {
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  int64_t now = clock.tv_sec * INT64_C(1000000000) + clock.tv_nsec;
  if (!*start) *start = now;
  if (now - *start > AWAKE_NANOSECONDS) return false;
  // Ranks that only yield to each other stay on one core, but one that wakes gets an idle core.
  static _Thread_local int64_t next_nap;
  if (peer_needs_this_core && now > next_nap) {
    next_nap = now + DOZE_NANOSECONDS;
    nanosleep(&(struct timespec){0, 1}, NULL);
  } else if (now - *start > SPIN_NANOSECONDS || peer_needs_this_core) {
    sched_yield();
  }
  return true;
}

// Where a rank last ran is only a hint, on which no result depends.
static inline void note_core(_Atomic int *noted) {
  int core = sched_getcpu();
  if (atomic_load_explicit(noted, memory_order_relaxed) != core)
    atomic_store_explicit(noted, core, memory_order_relaxed);
}

static inline bool is_this_core(_Atomic int *noted) {
  return atomic_load_explicit(noted, memory_order_relaxed) == sched_getcpu();
}

// For no more than a moment, and only while `word` holds `seen`.
static inline void sleep_on(_Atomic uint32_t *word, uint32_t seen) {
  syscall(SYS_futex, word, FUTEX_WAIT, seen, &(struct timespec){0, DOZE_NANOSECONDS}, NULL, 0);
}

static inline void wake_all(_Atomic uint32_t *word) {
  syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
