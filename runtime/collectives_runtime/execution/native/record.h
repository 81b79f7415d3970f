// The times of a rank's calls, in the part of its record that record_layout.py calls TIMES.
//
// Writers hold the GIL, or the sampler's lock for work on a GPU. Readers in other processes
// take no lock, so of a running rank they may see the latest call half counted.
#pragma once

#include <Python.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum { SITES = 512, SAMPLES = 32, RECENT = 2048, COUNTERS = 2048 };

// What goes with a call to where it is timed, which may be a kernel in a graph.
struct label {
  uint64_t site : 9, counter : 11, is_transfer : 1;
  // A call that runs in several parts, such as kernels, is counted with its first.
  uint64_t is_later_part : 1, bytes : 42;
  // The group's id, above the low half of the call's number. 0 if it is not timed.
  uint64_t call;
};

// One line's calls of one kind.
struct site {
  // Of those that have finished.
  uint64_t calls, bytes, parts, ns;
  // The latest that the host has issued, that call's place among all, and the latest to end.
  uint64_t issued, issued_as, ended;
  // How many parts are under way, and the latest to begin.
  int64_t running;
  uint64_t begun;
  int64_t begun_at;
  // Each place keeps the greatest id that falls on it. So all ranks keep the same calls, evenly
  // from the whole run, and need not talk about it.
  struct sample {
    uint64_t id, ns;
  } samples[SAMPLES];
  // It often connects or compiles, and so is no guide to the others.
  struct sample first;
};

struct times {
  uint64_t issued;
  _Atomic uint64_t finished;
  // Parts that a GPU timed faster than they were collected.
  uint64_t lost;
  struct site sites[SITES];
  struct finished_part {
    uint64_t id;
    struct label label;
    int64_t start, ns;
  } recent[RECENT];
  struct {
    uint64_t calls, ns;
  } counters[COUNTERS];
};

// One group's. faults/native/timing.c has its methods.
typedef struct {
  PyObject_HEAD
  // NULL if nothing is recorded.
  struct times *times;
  PyObject *owner;
  uint32_t group;
  // Where the group's kernels leave their times, on its GPU; or NULL.
  void *stamps;
  // Of the latest collectives and transfers, by number.
  struct label labels[2][64];
} Timer;

// What a part's sequence number counts. All ranks of a group count alike.
enum counted { ON_HOST, LATER_ON_HOST, IN_KERNELS, IN_NCCL };

static inline int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline struct label *label_at(Timer *timer, int64_t number) {
  return &timer->labels[number < 0][number & 63];
}

static inline uint64_t call_of(const Timer *timer, int64_t number) {
  return (uint64_t)timer->group << 32 | (uint32_t)number;
}

// For the next part of a call that has just been issued.
static inline struct label take_label(Timer *timer, int64_t number) {
  struct label *kept = label_at(timer, number), label = *kept;
  if (!number || label.call != call_of(timer, number)) return (struct label){0};
  kept->is_later_part = true;
  return label;
}

// What a kernel needs to time its part of a call, as in stamps.cuh.
struct timed {
  void *stamps;
  struct label label;
};

static inline struct timed take_timed(Timer *timer, int64_t number) {
  return (struct timed){timer->stamps, take_label(timer, timer->stamps ? number : 0)};
}

// Of a call that will not run now: it was refused, or a graph has captured it.
static inline void expect_no_end(Timer *timer, int64_t number) {
  const struct label *label = label_at(timer, number);
  if (timer->times && label->call == call_of(timer, number))
    timer->times->sites[label->site].ended = label->call;
}

// `sites` is an activity's list of (code, instruction, site), to which its `site_at` adds.
static inline long find_site(PyObject *activity, PyObject *sites, PyObject *code, int instruction) {
  for (Py_ssize_t k = 0; k < PyList_GET_SIZE(sites); k++) {
    PyObject **known = ((PyTupleObject *)PyList_GET_ITEM(sites, k))->ob_item;
    if (known[0] == code && PyLong_AsLong(known[1]) == instruction) return PyLong_AsLong(known[2]);
  }
  PyObject *found = PyObject_CallMethod(activity, "site_at", "Oi", code, instruction);
  long site = found ? PyLong_AsLong(found) : -1;
  Py_XDECREF(found);
  return site;
}

static inline void note_issue(Timer *timer, int64_t number, long site, long counter,
                              int64_t bytes) {
  struct label label = {site, counter, number < 0, false, bytes, call_of(timer, number)};
  struct site *line = &timer->times->sites[label.site];
  *label_at(timer, number) = label;
  line->issued = label.call, line->issued_as = ++timer->times->issued;
}

static inline void note_begin(struct times *times, struct label label, int64_t start) {
  struct site *site = &times->sites[label.site];
  site->running++, site->begun = label.call, site->begun_at = start;
}

static inline void note_failure(struct times *times, struct label label) {
  times->sites[label.site].running--;
}

// Equal on all ranks, and spread evenly.
static inline uint64_t id_of(struct label label, enum counted among, uint32_t sequence) {
  const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15);
  uint64_t id = ((label.call >> 32 << 32 | sequence) * odd + among) * odd;
  id = (id ^ id >> 32) * odd;
  return label.is_transfer ? 0 : id ^ id >> 32;
}

static inline void note_end(struct times *times, struct label label, enum counted among,
                            uint32_t sequence, int64_t start, int64_t end) {
  struct site *site = &times->sites[label.site];
  uint64_t id = id_of(label, among, sequence);
  int64_t ns = end > start ? end - start : 0;
  if (!label.is_later_part)
    site->calls++, site->bytes += label.bytes, times->counters[label.counter].calls++;
  if (!site->parts) site->first = (struct sample){id, ns};
  site->parts++, site->ns += ns, times->counters[label.counter].ns += ns;
  if (id > site->samples[id % SAMPLES].id) site->samples[id % SAMPLES] = (struct sample){id, ns};
  if (site->issued == label.call) site->ended = label.call;
  site->running--;
  uint64_t place = atomic_fetch_add_explicit(&times->finished, 1, memory_order_relaxed);
  times->recent[place % RECENT] = (struct finished_part){id, label, start, ns};
}

// A part that the host's clock times.
struct stopwatch {
  // NULL once it has stopped, and if it never ran.
  struct times *times;
  struct label label;
  int64_t start;
};

static inline struct stopwatch start_stopwatch(const Timer *timer, struct label label) {
  if (!label.call) return (struct stopwatch){0};
  struct stopwatch watch = {timer->times, label, now_ns()};
  note_begin(watch.times, label, watch.start);
  return watch;
}

// `end` is 0 for now.
static inline void stop_stopwatch(struct stopwatch *watch, bool has_finished, int64_t end) {
  if (!watch->times) return;
  enum counted among = watch->label.is_later_part ? LATER_ON_HOST : ON_HOST;
  if (has_finished)
    note_end(watch->times, watch->label, among, watch->label.call, watch->start, end ?: now_ns());
  else note_failure(watch->times, watch->label);
  watch->times = NULL;
}
