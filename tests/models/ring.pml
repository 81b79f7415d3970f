/* Sends within a host: `advance` in backends/host/native/links.c.
 *
 * One message of six parcels. Each direction between two ranks has a ring of its own, so one stands
 * for all. A rank's threads take its end in turn, under a lock, and so count as one process.
 * The source's atomics are sequentially consistent, which is stronger.
 * Left out: the doorbell, since every sleep is short; fingerprints, and numbers that wrap. */
#include "memory.pml"

#define RING_SLOTS 4
#define PARCELS 6
#define SENDER 0
#define RECEIVER 1

Word taken, numbers[RING_SLOTS];
Cell data[RING_SLOTS];
byte received;
#define SLOT (number % RING_SLOTS)

active proctype sender() {
  byte number;
  for (number : 1 .. PARCELS) {
    d_step { number - 1 - taken.value != RING_SLOTS -> load_acquire(SENDER, taken) };
    d_step { store(SENDER, data[SLOT], number) };
    d_step { store_release(SENDER, numbers[SLOT], number) }
  }
  taken.value == PARCELS ->
  assert(received == PARCELS)
}

active proctype receiver() {
  byte number;
  for (number : 1 .. PARCELS) {
    d_step { numbers[SLOT].value == number -> load_acquire(RECEIVER, numbers[SLOT]) };
    d_step { load(RECEIVER, data[SLOT], number); received++ };
    d_step { store_release(RECEIVER, taken, number) }
  }
}
