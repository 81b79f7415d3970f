#include "ring.h"

#include "arrivals.h"
#include "channel.h"

enum { CACHE_LINE = 128, SHORTEST_SLICE = 32 << 10, THREADS = 512 };

struct kernel_message {
  char *data;
  uint64_t bytes, slice_bytes;
  int64_t number;
  uint32_t fingerprint, lanes;
};

struct kernel_direction {
  void *ring, *side, *lock;
  uint32_t is_send, peer, blocks, count;
  struct timed timed;
  struct kernel_message messages[MESSAGES_PER_LAUNCH];
};

struct kernel_arguments {
  struct status *status;
  struct kernel_direction directions[2 * (MAX_RANKS - 1)];
};

static uint64_t ceil_div(uint64_t count, uint64_t size) { return (count + size - 1) / size; }

static uint64_t slice_bytes(uint64_t bytes) {
  uint64_t even = ceil_div(bytes, RING_LANES * CACHE_LINE) * CACHE_LINE;
  return even > SHORTEST_SLICE ? even : SHORTEST_SLICE;
}

uint64_t lane_bytes(uint64_t bytes) {
  uint64_t first = bytes < slice_bytes(bytes) ? bytes : slice_bytes(bytes);
  return CACHE_LINE + ceil_div(first, CACHE_LINE) * CACHE_LINE;
}

// A large message runs beside computation, where a few blocks find room sooner than many.
static uint32_t blocks_for(uint64_t bytes, uint32_t lanes) {
  uint64_t few = ceil_div(bytes, LANE_BYTES);
  return bytes >= LARGE_CALL_BYTES && few < lanes ? few : lanes;
}

// Takes the next few messages of each direction out of `left`. Returns the number of directions.
static int fill(struct kernel_arguments *arguments, struct message **left, int *count) {
  int directions = 0, kept = 0;
  for (int k = 0; k < *count; k++) {
    const struct message *message = left[k];
    const Channel *channel = message->channel;
    struct kernel_direction *direction = arguments->directions, *end = direction + directions;
    while (direction < end && direction->side != channel->own_on_device) direction++;
    if (direction == end) {
      void *lock = message->request->capture || channel->was_captured ? channel->lock : NULL;
      *direction = (struct kernel_direction){channel->ring, channel->own_on_device, lock,
                                             channel->is_send, .peer = channel->peer,
                                             .timed = message->timed};
      directions++;
    }
    if (direction->count == MESSAGES_PER_LAUNCH) {
      left[kept++] = left[k];
      continue;
    }
    uint64_t slice = slice_bytes(message->bytes);
    uint32_t lanes = ceil_div(message->bytes, slice) ?: 1;
    direction->messages[direction->count++] = (struct kernel_message){
        message->data, message->bytes, slice, message->request->number, message->fingerprint,
        lanes};
    uint32_t blocks = blocks_for(message->bytes, lanes);
    if (blocks > direction->blocks) direction->blocks = blocks;
  }
  *count = kept;
  return directions;
}

int launch_on_rings(struct message **messages, int count, void *stream) {
  const Queue *queue = messages[0]->channel->queue;
  const Device *device = queue->device;
  // On a shared GPU, a send and a recv that wait side by side stay within the rank's share.
  int budget = queue->share && queue->share / 2 < RING_LANES ? queue->share / 2 : RING_LANES;
  struct message *left[count];
  memcpy(left, messages, sizeof left);
  while (count) {
    struct kernel_arguments arguments;
    arguments.status = queue->status;
    unsigned directions = fill(&arguments, left, &count), most = budget / directions ?: 1, grid = 0;
    for (unsigned k = 0; k < directions; k++) {
      if (arguments.directions[k].blocks > most) arguments.directions[k].blocks = most;
      grid += arguments.directions[k].blocks;
    }
    TRY(device->driver.cuLaunchKernel(device->transfer, grid, 1, 1, THREADS, 1, 1, 0, stream,
                                      (void *[]){&arguments}, NULL));
  }
  return 0;
}
