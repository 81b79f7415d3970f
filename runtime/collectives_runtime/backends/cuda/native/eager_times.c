#include "eager_times.h"

void expect_call(struct eager_times *self, struct label label) {
  uint32_t added = self->added;
  // The parts of a list have the same marks, and so are timed as one.
  if (self->queued[(added - 1) % MOST_QUEUED].call == label.call) return;
  if (added - self->taken == MOST_QUEUED) return (void)self->times->lost++;
  self->queued[added % MOST_QUEUED] = label;
  atomic_store_explicit(&self->added, added + 1, memory_order_release);
}

static bool look(struct sampled *sampled, int64_t looked_at, int64_t now) {
  struct eager_times *self = (struct eager_times *)sampled;
  if (self->taken == self->added) return false;
  bool is_cut = *self->is_aborted || *self->has_ended;
  uint32_t word = *self->word, added = self->added;
  int64_t meanwhile = (looked_at + now) / 2;
  for (; self->taken != added; self->end = 0, self->taken++) {
    struct label label = self->queued[self->taken % MOST_QUEUED];
    // In halves of calls: 0 after this one, and 1 inside it.
    int32_t ahead = word - ((uint32_t)label.call << 1);
    if (ahead >= 0 && !self->watch.times) {
      self->watch = (struct stopwatch){self->times, label, meanwhile};
      note_begin(self->times, label, meanwhile);
    }
    bool was_over = self->end;
    self->end = ahead < 0 || ahead == 1 ? 0 : self->end ?: meanwhile;
    // It could be between two parts.
    if (!is_cut && (!self->end || (!ahead && !was_over))) break;
    stop_stopwatch(&self->watch, self->end && !*self->is_aborted, self->end);
  }
  return true;
}

struct eager_times *new_eager_times(struct times *times, const volatile uint32_t *word,
                                    const volatile int64_t *is_aborted,
                                    const volatile char *has_ended) {
  struct eager_times *self = PyMem_RawMalloc(sizeof *self);
  if (!self) return (void *)PyErr_NoMemory();
  *self = (struct eager_times){{.look = look}, times, word, is_aborted, .has_ended = has_ended};
  if (start_sampling(&self->sampled)) return self;
  free_eager_times(self);
  return NULL;
}

void free_eager_times(struct eager_times *self) {
  if (!self) return;
  stop_sampling(&self->sampled);
  PyMem_RawFree(self);
}
