// A call that goes on after it has returned: memory/streams.py's Request.
#pragma once

#include "queue.h"

// A send or a recv. A collective has one too, of which only `end` is set.
struct message {
  struct Request *request;
  struct Channel *channel;
  char *data;
  uint64_t bytes;
  uint32_t fingerprint;
  struct timed timed;
  // What spreads a recv's bytes over an array with gaps. Ours to free.
  struct copy *copies;
  int copy_count;
  // NULL while it is pending, and if it is lost.
  struct event *end;
  bool is_pending;
  struct message *next_pending;
};

typedef struct Request {
  PyObject_VAR_HEAD
  Queue *queue;
  int64_t number, owned_bytes;
  bool of_torch, are_all_tensors;
  // The caller's, to whose pool its tensors go back.
  void *stream;
  // NULL once they need no keeping, or another keeps them.
  PyObject *owners;
  // Where the caller's stream stood, if a message is launched on another.
  struct event *posted;
  uint64_t capture;
  // How many messages are pending. The last one's launch is done with this object once it is 0.
  _Atomic int unlaunched;
  // Whether it has had to launch an earlier message, whose peer may be far from ready.
  bool follows_pending;
  // Of a launch in the background.
  int error;
  struct message messages[];
} Request;

extern PyTypeObject RequestType;

// If it `keeps` the call's arrays, it does until `wait` if they are tensors, as NCCL's back end
// does. Otherwise, or if nobody waits, they live until the GPU is done with them.
Request *new_request(Queue *queue, const struct launch *call, int count, bool keeps);

// As `wait`, on `stream`. False means that an exception is set.
bool wait_on(Request *request, void *stream);
