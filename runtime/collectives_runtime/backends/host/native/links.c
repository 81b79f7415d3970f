#include "links.h"

#include "host_copies.h"
#include "waiting.h"

unsigned generation;

struct doorbell {
  _Alignas(LINE_BYTES) _Atomic uint32_t rings;
  // This rank's threads that are asleep on it.
  _Atomic uint32_t sleepers;
  _Atomic int core;
};

// Its slots follow it.
struct ring {
  _Alignas(LINE_BYTES) _Atomic uint32_t taken;
};

struct parcel {
  _Atomic uint32_t number;
  uint32_t fingerprint;
  _Alignas(16) char data[];
};

// In turn, so that a thread that polls starves no other. Its holder never needs the GIL.
static void lock(struct links *links) {
  uint32_t ticket = atomic_fetch_add(&links->tickets, 1);
  for (int polls = 0; atomic_load(&links->served) != ticket; polls++)
    polls < POLLS_PER_CLOCK_READING ? relax() : (void)sched_yield();
}

static void unlock(struct links *links) {
  atomic_store_explicit(&links->served, links->served + 1, memory_order_release);
}

static struct parcel *parcel_of(const struct links *links, struct ring *ring, uint32_t number) {
  return (struct parcel *)((char *)(ring + 1) + number % RING_SLOTS * links->slot_bytes);
}

static void ring_bell(struct doorbell *bell) {
  if (!atomic_load(&bell->sleepers)) return;
  atomic_fetch_add(&bell->rings, 1);
  wake_all(&bell->rings);
}

// No wake-up is lost: we store and then load `sleepers`, and a sleeper does the reverse.
static void publish(struct end *end, _Atomic uint32_t *word) {
  atomic_store(word, ++end->number);
  ring_bell(end->peers_bell);
}

enum step { STALLED, MOVED, DONE_WITH_IT };

// Takes one step with an end's first message, if it can.
static enum step advance(const struct links *links, struct end *end) {
  struct message *message = end->first;
  struct envelope envelope = message->envelope;
  struct ring *ring = end->ring;
  struct parcel *parcel = parcel_of(links, ring, end->number + 1);
  int64_t room = links->slot_bytes - sizeof *parcel, start = message->parcels * room;
  int64_t left = envelope.bytes - start, bytes = left < room ? left : room;

  if (!envelope.is_send) {
    if (atomic_load(&parcel->number) != end->number + 1) return STALLED;
    if (parcel->fingerprint != envelope.fingerprint) {
      message->batch->differing_peer = envelope.peer;
      return STALLED;
    }
    if (bytes) memcpy(message->data + start, parcel->data, bytes);
    publish(end, &ring->taken);
    if (left <= room) return DONE_WITH_IT;
  } else if (message->parcels && left <= 0) {
    return atomic_load(&ring->taken) == end->number ? DONE_WITH_IT : STALLED;
  } else {
    if (end->number - atomic_load(&ring->taken) == RING_SLOTS) return STALLED;
    parcel->fingerprint = envelope.fingerprint;
    if (bytes) memcpy(parcel->data, message->data + start, bytes);
    publish(end, &parcel->number);
  }
  message->parcels++;
  return MOVED;
}

// Under the lock. Returns whether anything moved.
static bool advance_all(struct links *links) {
  bool has_moved = false;
  for (struct end **place = &links->busy, *end; (end = *place);) {
    enum step step = advance(links, end);
    has_moved |= step != STALLED;
    if (step == DONE_WITH_IT) {
      struct message *message = end->first;
      end->first = message->next;
      if (message->spread) make_copy(message->spread);
      struct batch *batch = message->batch;
      if (batch->is_timed && batch->left == 1)
        atomic_store_explicit(&batch->ended_at, now_ns(), memory_order_relaxed);
      atomic_fetch_sub(&batch->left, 1);
    }
    if (end->first) place = &end->next_busy;
    else *place = end->next_busy;
  }
  return has_moved;
}

static bool move(struct links *links) {
  lock(links);
  bool has_moved = advance_all(links);
  unlock(links);
  return has_moved;
}

void post_messages(struct links *links, struct message *messages, int count) {
  if (is_stopped(links)) return;
  lock(links);
  for (struct message *message = messages; message < messages + count; message++) {
    struct end *end = &links->ends[message->envelope.peer][message->envelope.is_send];
    message->parcels = 0, message->next = NULL;
    if (end->first) end->last->next = message;
    else end->first = message, end->next_busy = links->busy, links->busy = end;
    end->last = message;
  }
  advance_all(links);
  unlock(links);
  note_core(&links->bell->core);
}

int first_messages(struct links *links, struct message *copies) {
  int count = 0;
  if (is_stopped(links)) return 0;
  lock(links);
  for (struct end *end = links->busy; end; end = end->next_busy) copies[count++] = *end->first;
  unlock(links);
  return count;
}

// Both this and `post_messages` run under the GIL, so no message is queued after it.
void stop(struct links *links) {
  if (is_stopped(links)) return;
  lock(links);
  links->busy = NULL, links->is_stopped = true;
  unlock(links);
  if (links->bell) ring_bell(links->bell);
}

static bool peer_needs_this_core(struct links *links) {
  bool needs = false;
  lock(links);
  for (struct end *end = links->busy; end; end = end->next_busy)
    needs |= is_this_core(&end->peers_bell->core);
  unlock(links);
  return needs;
}

bool move_briefly(struct links *links, const struct batch *batch, int polls) {
  for (int poll = 0; poll < polls && !is_over(links, batch); poll++) {
    if (move(links)) continue;
    if (poll == 1 && peer_needs_this_core(links)) break;
    relax();
  }
  return is_over(links, batch);
}

bool move_while_awake(struct links *links, const struct batch *batch) {
  for (int64_t start = 0; !is_over(links, batch);) {
    if (!stay_awake(&start, peer_needs_this_core(links))) return false;
    for (int poll = 0; poll < POLLS_PER_CLOCK_READING && !is_over(links, batch); poll++) {
      if (move(links)) start = 0, poll = 0;
      else relax();
    }
  }
  return true;
}

bool move_or_doze(struct links *links, const struct batch *batch, bool may_sleep) {
  if (is_over(links, batch)) return true;
  struct doorbell *bell = links->bell;
  atomic_fetch_add(&bell->sleepers, 1);
  uint32_t seen = atomic_load(&bell->rings);
  bool has_moved = move(links);
  if (!has_moved && may_sleep && !is_over(links, batch)) sleep_on(&bell->rings, seen);
  atomic_fetch_sub(&bell->sleepers, 1);
  return has_moved || move(links) ? move_while_awake(links, batch) : is_over(links, batch);
}
