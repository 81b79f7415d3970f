#include "progress.h"

#include <time.h>

// A GPU cannot wake a thread, so it polls: often while things move, and less the longer they stand.
// Waking it costs more than a launch, so it stays up for a while after the last message.
enum {
  SHORTEST_NAP_NS = 50 * 1000,
  LONGEST_NAP_NS = 500 * 1000,
  LINGER_NS = 200 * 1000 * 1000,
};

// Publishes that this side is ready, once it is.
static bool can_launch(Channel *channel) {
  const struct message *message = channel->first_pending;
  if (has_failed(channel->queue) || message->request->error) return true;  // and so lose it
  if (!channel->is_connected) return false;
  if (!channel->ring) return true;
  if (!channel->stalled_number) {
    const struct event *previous = channel->order.eager.event;
    if (!has_happened(message->request->posted) || (previous && !has_happened(previous)))
      return false;
    // Nothing of this channel is on the GPU now, so we know where the message starts.
    channel->stalled_start = channel->own->started;
    channel->stalled_bytes = message->bytes;
    channel->stalled_number = message->request->number;
    channel->own->offered = channel->stalled_start + 1;
  }
  uint64_t start = channel->stalled_start;
  return channel->theirs->started > start || channel->theirs->offered > start ||
         has_room(channel, start, message->bytes);
}

// Returns whether it launched anything.
static bool advance(Device *device) {
  bool has_moved = false;
  for (Channel *channel = device->pending_channels, *next; channel; channel = next) {
    next = channel->next_pending;
    while (channel->first_pending && can_launch(channel))
      launch_first_pending(channel), has_moved = true;
    if (!channel->first_pending) unwatch(channel);
  }
  return has_moved;
}

static void *keep_advancing(void *argument) {
  Device *device = argument;
  enter_context(device);
  device->driver.cuThreadExchangeStreamCaptureMode(&(int){RELAXED_CAPTURE});
  pthread_mutex_lock(&device->lock);
  for (int64_t moved_at = now_ns(), needed_at = moved_at;;) {
    if (device->pending_channels) needed_at = now_ns();
    if (advance(device)) moved_at = now_ns();
    if (now_ns() - needed_at > LINGER_NS && !device->pending_channels) {
      pthread_cond_wait(&device->has_pending, &device->lock);
      moved_at = now_ns();
    }
    int64_t nap = SHORTEST_NAP_NS + (now_ns() - moved_at) / 64;
    pthread_mutex_unlock(&device->lock);
    nanosleep(&(struct timespec){0, nap < LONGEST_NAP_NS ? nap : LONGEST_NAP_NS}, NULL);
    pthread_mutex_lock(&device->lock);
  }
  return NULL;
}

void watch(Channel *channel) {
  Device *device = channel->queue->device;
  if (channel->is_listed) return;
  channel->is_listed = true;
  channel->next_pending = device->pending_channels, device->pending_channels = channel;
  if (!device->has_thread) device->has_thread = start_thread(keep_advancing, device);
  pthread_cond_signal(&device->has_pending);
}

void unwatch(Channel *channel) {
  if (!channel->is_listed) return;
  Channel **link = &channel->queue->device->pending_channels;
  while (*link != channel) link = &(*link)->next_pending;
  *link = channel->next_pending, channel->is_listed = false;
}
