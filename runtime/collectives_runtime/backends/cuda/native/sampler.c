#include "sampler.h"

#include <sys/prctl.h>

// It looks less often once nothing has been under way for a while.
enum { NAP_NS = 100 * 1000, QUIET_NS = 2000 * 1000 * 1000, QUIET_NAP_NS = 2 * 1000 * 1000 };

pthread_mutex_t sampler_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sampled *all;
static bool has_thread;
static int64_t looked_at, busy_at;

static void look_at_all(void) {
  int64_t now = now_ns();
  for (struct sampled *each = all; each; each = each->next)
    if (each->look(each, looked_at, now)) busy_at = now;
  looked_at = now;
}

static void *keep_sampling(void *Py_UNUSED(nothing)) {
  prctl(PR_SET_NAME, "collectives-spl");
  prctl(PR_SET_TIMERSLACK, NAP_NS / 10);
  pthread_mutex_lock(&sampler_lock);
  while (all) {
    look_at_all();
    long nap = looked_at - busy_at < QUIET_NS ? NAP_NS : QUIET_NAP_NS;
    pthread_mutex_unlock(&sampler_lock);
    nanosleep(&(struct timespec){0, nap}, NULL);
    pthread_mutex_lock(&sampler_lock);
  }
  has_thread = false;
  pthread_mutex_unlock(&sampler_lock);
  return NULL;
}

// A forked child has no thread, and shares its parent's record.
static void forget_all(void) {
  pthread_mutex_init(&sampler_lock, NULL);
  all = NULL, has_thread = false;
}

__attribute__((constructor)) static void prepare_for_forks(void) {
  pthread_atfork(NULL, NULL, forget_all);
}

bool start_sampling(struct sampled *sampled) {
  pthread_mutex_lock(&sampler_lock);
  look_at_all();
  sampled->next = all, all = sampled;
  bool is_sampled = has_thread = has_thread || start_thread(keep_sampling, NULL);
  pthread_mutex_unlock(&sampler_lock);
  return is_sampled || PyErr_Format(PyExc_OSError, "a thread could not be started");
}

void stop_sampling(struct sampled *sampled) {
  sample_now();
  pthread_mutex_lock(&sampler_lock);
  struct sampled **link = &all;
  while (*link && *link != sampled) link = &(*link)->next;
  if (*link) *link = sampled->next;
  pthread_mutex_unlock(&sampler_lock);
}

void quiet_sampler(void) {
  sample_now();
  pthread_mutex_lock(&sampler_lock);
  busy_at = looked_at - QUIET_NS;
  pthread_mutex_unlock(&sampler_lock);
}

void sample_now(void) {
  pthread_mutex_lock(&sampler_lock);
  for (int look = 0; look < 2; look++) look_at_all();  // an end is believed at the second
  pthread_mutex_unlock(&sampler_lock);
}
