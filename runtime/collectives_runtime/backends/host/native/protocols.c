#include "protocols.h"

#include <string.h>

#include "streaming.h"

// Up to here, copying the whole input costs less than a second meeting.
enum { SMALL_BYTES = 4096 };

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// How much of `length` lies in the `most` bytes from `start`.
static size_t portion(size_t length, size_t start, size_t most) {
  return start < length ? smaller(length - start, most) : 0;
}

static struct place place_of(const struct group *group, const char *array, size_t bytes) {
  for (size_t segment = 1; segment < group->segment_count; segment++) {
    const uintptr_t *row = segment_row(group, segment);
    size_t offset = (uintptr_t)array - row[1 + group->position];
    if (offset < row[0] && bytes <= row[0] - offset) return (struct place){segment, offset};
  }
  return (struct place){UNMAPPED, 0};
}

static char *mapped_or_null(const struct group *group, int rank, struct place place) {
  return place.segment == UNMAPPED ? NULL : address_of(group, rank, place);
}

// Every rank stages its whole input, and folds what it wants of all of them. One meeting.
static enum outcome reduce_in_one_shot(struct group *group, const struct call *call, char *x,
                                       char *out) {
  copy(cell_of(group, group->position, group->step + 1, 0), x, call->x_bytes, false);
  enum outcome outcome = enter(group, (struct greeting){.fingerprint = call->fingerprint});
  if (outcome != DONE || !out) return outcome;

  size_t start = call->scatters ? group->position * call->piece_bytes : 0;
  char *sources[group->size];
  for (int rank = 0; rank < group->size; rank++)
    sources[rank] = cell_of(group, rank, group->step, 0) + start;
  sources[group->position] = x + start;
  fold(call->kernel, (struct operands){sources, group->size, &out, 1}, call->out_bytes);
  return DONE;
}

// One round of a two-shot reduction: a cell's worth, from offset `at` of each rank's slice.
struct round {
  size_t total_bytes, slice_bytes, at;
};

static size_t round_start(struct round round, int rank) {
  return rank * round.slice_bytes + round.at;
}

static size_t round_bytes(const struct group *group, struct round round, int rank) {
  size_t in_slice = portion(round.slice_bytes, round.at, group->cell_bytes);
  return portion(round.total_bytes, round_start(round, rank), in_slice);
}

// Puts each peer's part of `x` in its cell, for the next meeting.
static void stage_round(const struct group *group, struct round round, const char *x) {
  for (int rank = 0; rank < group->size; rank++) {
    size_t bytes = round_bytes(group, round, rank);
    if (bytes && rank != group->position)
      copy(cell_of(group, group->position, group->step + 1, rank), x + round_start(round, rank),
           bytes, false);
  }
}

// Takes the results that peers left in the cells of the meeting before last.
static void collect_round(const struct group *group, struct round round, char *out) {
  for (int rank = 0; rank < group->size; rank++) {
    size_t bytes = round_bytes(group, round, rank);
    if (bytes && rank != group->position)
      copy(out + round_start(round, rank), cell_of(group, group->position, group->step - 1, rank),
           bytes, true);
  }
}

static bool is_sent_results(const struct call *call, int rank) {
  return !call->scatters && (call->root == EVERY_RANK || call->root == rank);
}

// `inputs` and `outputs` are by position, and NULL where cells stand in.
static void fold_round(const struct group *group, const struct call *call, struct round round,
                       char *const *inputs, char *const *outputs) {
  int me = group->position, target_count = 0;
  size_t start = round_start(round, me), bytes = round_bytes(group, round, me);
  if (!bytes) return;
  char *sources[group->size], *targets[group->size];
  for (int rank = 0; rank < group->size; rank++) {
    char *cell = cell_of(group, rank, group->step, me);
    sources[rank] = inputs[rank] ? inputs[rank] + start : cell;
    if (is_sent_results(call, rank))
      targets[target_count++] = outputs[rank] ? outputs[rank] + start : cell;
  }
  if (call->scatters) targets[target_count++] = outputs[me] + round.at;
  fold(call->kernel, (struct operands){sources, group->size, targets, target_count}, bytes);
}

// Each rank folds one slice of all inputs, and writes the result to all outputs. It alone touches
// that slice and its cells between two meetings. A result replaces the input in the same cell,
// whose cache lines the folding core has just fetched.
static enum outcome reduce_in_two_shots(struct group *group, const struct call *call, char *x,
                                        char *out) {
  int size = group->size, me = group->position;
  size_t tiles = (call->x_bytes + size * TILE_BYTES - 1) / (size * TILE_BYTES);
  struct round round = {call->x_bytes, call->scatters ? call->piece_bytes : tiles * TILE_BYTES, 0};
  struct greeting own = {call->fingerprint, place_of(group, x, call->x_bytes),
                         place_of(group, out, call->out_bytes)};
  bool stages = own.x.segment == UNMAPPED;
  bool collects = own.out.segment == UNMAPPED && is_sent_results(call, me);

  if (stages) stage_round(group, round, x);
  enum outcome outcome = enter(group, own);
  if (outcome != DONE) return outcome;

  char *inputs[size], *outputs[size];
  bool uses_cells = false;
  for (int rank = 0; rank < size; rank++) {
    inputs[rank] = mapped_or_null(group, rank, greeting_of(group, rank)->x);
    outputs[rank] = mapped_or_null(group, rank, greeting_of(group, rank)->out);
    uses_cells |= !inputs[rank] || (!outputs[rank] && is_sent_results(call, rank));
  }
  inputs[me] = x, outputs[me] = out;

  while (round.at < round.slice_bytes) {
    struct round next = round;
    next.at += group->cell_bytes;
    fold_round(group, call, round, inputs, outputs);
    if (stages) stage_round(group, next, x);
    if ((uses_cells || next.at >= round.slice_bytes) && !meet(group)) return GAVE_UP;
    if (collects) collect_round(group, round, out);
    round = next;
  }
  return DONE;
}

// In a ragged call, this starts the cell that a rank fills for each peer before they first meet.
struct offer {
  _Alignas(32) size_t source_start;
  size_t length, longest;
};

static size_t offer_bytes(const struct call *call) {
  return call->is_ragged * sizeof(struct offer);
}

static char *piece_of(const struct group *group, const struct call *call, int sender, uint32_t step,
                      int receiver) {
  return cell_of(group, sender, step, call->scatters ? receiver : 0) + offer_bytes(call);
}

// A piece that is the same for all its readers is staged once, across all cells.
static size_t move_round_bytes(const struct group *group, const struct call *call) {
  return group->cell_bytes * (call->scatters ? 1 : group->size) - offer_bytes(call);
}

static void make_offers(const struct group *group, const struct call *call) {
  for (int rank = 0; rank < group->size; rank++) {
    struct transfer transfer = call->routes[rank].outgoing;
    *(struct offer *)cell_of(group, group->position, group->step + 1, rank) =
        (struct offer){transfer.source_start, transfer.length, call->piece_bytes};
  }
}

// Completes `call`, which then has its `routes` there. False if a length is not the one due.
static bool take_offers(struct group *group, struct call *call, struct route *routes) {
  for (int rank = 0; rank < group->size; rank++) {
    struct offer offer = *(struct offer *)cell_of(group, rank, group->step, group->position);
    routes[rank] = call->routes[rank], routes[rank].incoming.source_start = offer.source_start;
    if (offer.longest > call->piece_bytes) call->piece_bytes = offer.longest;
    if (offer.length == routes[rank].incoming.length) continue;
    group->difference.sender = rank, group->difference.sent_bytes = offer.length;
    group->difference.due_bytes = routes[rank].incoming.length;
    return false;
  }
  call->routes = routes;
  return true;
}

static void stage_pieces(const struct group *group, const struct call *call, const char *x,
                         size_t at) {
  for (int rank = 0; rank < group->size; rank++) {
    struct transfer transfer = call->routes[rank].outgoing;
    size_t bytes = portion(transfer.length, at, move_round_bytes(group, call));
    if (!bytes || rank == group->position) continue;
    copy(piece_of(group, call, group->position, group->step + 1, rank),
         x + transfer.source_start + at, bytes, false);
    if (!call->scatters) return;
  }
}

// With a kernel they share one place, and are folded there in group order.
static void pull_pieces(const struct group *group, const struct call *call, char *const *inputs,
                        char *out, size_t at) {
  int me = group->position, count = 0;
  char *sources[group->size], *total = NULL;
  size_t total_bytes = 0;
  for (int turn = 0; turn < group->size; turn++) {
    int rank = call->kernel ? turn : (me + turn) % group->size;
    struct transfer transfer = call->routes[rank].incoming;
    size_t bytes = portion(transfer.length, at, move_round_bytes(group, call));
    if (!bytes) continue;
    char *target = out + transfer.target_start + at;
    char *source = inputs[rank] ? inputs[rank] + transfer.source_start + at
                                : piece_of(group, call, rank, group->step, me);
    if (call->kernel) sources[count++] = source, total = target, total_bytes = bytes;
    else if (target != source) copy(target, source, bytes, false);
  }
  if (count > 1) fold(call->kernel, (struct operands){sources, count, &total, 1}, total_bytes);
  else if (count) copy(total, sources[0], total_bytes, false);
}

// Each rank copies what it is due from the others' inputs, and writes only its own output.
static enum outcome move(struct group *group, struct call *call, char *x, char *out) {
  struct greeting own = {.fingerprint = call->fingerprint};
  if (call->piece_bytes > SMALL_BYTES) own.x = place_of(group, x, call->x_bytes);
  bool stages = own.x.segment == UNMAPPED;

  if (call->is_ragged) make_offers(group, call);
  if (stages) stage_pieces(group, call, x, 0);
  enum outcome outcome = enter(group, own);
  if (outcome != DONE) return outcome;
  struct route routes[group->size];
  if (call->is_ragged && !take_offers(group, call, routes)) return COUNTS_DIFFER;

  char *inputs[group->size];
  bool uses_cells = false, uses_arrays = false, receives = false;
  for (int rank = 0; rank < group->size; rank++) {
    inputs[rank] = mapped_or_null(group, rank, greeting_of(group, rank)->x);
    uses_cells |= !inputs[rank];
    uses_arrays |= !!inputs[rank];
    receives |= call->routes[rank].incoming.length > 0;
  }
  inputs[group->position] = x;

  if (out && !receives && call->clears) memset(out, 0, call->out_bytes);
  pull_pieces(group, call, inputs, out, 0);
  size_t stride = move_round_bytes(group, call);
  for (size_t at = stride; at < call->piece_bytes; at += stride) {
    if (stages) stage_pieces(group, call, x, at);
    if (uses_cells && !meet(group)) return GAVE_UP;
    pull_pieces(group, call, inputs, out, at);
  }
  // A rank that has refused an offer stays away, so that the others fail too.
  return !(uses_arrays || call->is_ragged) || meet(group) ? DONE : GAVE_UP;
}

bool peers_may_write(const struct call *call) {
  return !call->routes && !call->scatters && call->x_bytes > SMALL_BYTES;
}

enum outcome run_call(struct group *group, const struct call *call, char *x, char *out) {
  if (call->routes) {
    struct call own = *call;
    return move(group, &own, x, out);
  }
  if (call->x_bytes <= SMALL_BYTES) return reduce_in_one_shot(group, call, x, out);
  return reduce_in_two_shots(group, call, x, out);
}
