/* When the messages of one direction are launched: backends/cuda/native/progress.c and channel.c.
 *
 * Each side posts three messages, of any lengths. Its stream reaches each at any time, and it may
 * wait for any of them, or for none. Either side may also stop posting for good. All that both have
 * posted must land, and a kernel that the thread launched must end, whatever the users do next.
 * A kernel moves one unit at a time through the first lane, whose cursors lanes.pml covers.
 * Left out: weak memory, since a stale word only delays a launch; connecting, graphs and failure. */
#define MESSAGES 3
#define LANE 2
#define SENDS (me == 0)
#define PEER (1 - me)

byte ends[MESSAGES + 1];  /* in the lane, from message 1 */

/* By side. These count messages, and each is at most the one before it. */
byte posted[2], launched[2], finished[2];
byte waited[2];  /* the latest that a user has had launched */
bool is_stalled[2];
/* These count units. */
byte started[2], offered[2], moved[2];

#define START started[me]
#define NEXT_LENGTH (ends[launched[me] + 1] - ends[launched[me]])
#define HAS_ROOM (SENDS && START + NEXT_LENGTH <= started[PEER] + LANE)
#define PEER_HAS_BEGUN (started[PEER] > START)
#define PEER_HAS_OFFERED (offered[PEER] > START)
#define IS_PENDING (launched[me] < posted[me])
#define IS_IDLE (finished[me] == launched[me])

proctype user(byte me) {
  do
  :: posted[me] < MESSAGES -> posted[me]++  /* and its stream has come that far */
  :: d_step { IS_PENDING -> launched[me]++; waited[me] = launched[me]; is_stalled[me] = false }
  :: break
  od
}

proctype thread(byte me) {
end:
  do
  :: d_step { IS_PENDING && !is_stalled[me] && IS_IDLE ->
              is_stalled[me] = true; offered[me] = START + 1 }
  :: d_step { is_stalled[me] && (PEER_HAS_BEGUN || PEER_HAS_OFFERED || HAS_ROOM) ->
              launched[me]++; is_stalled[me] = false }
  od
}

proctype gpu(byte me) {
end:
  do
  :: d_step { !IS_IDLE && START == ends[finished[me]] -> START = ends[finished[me] + 1] }
  :: d_step { moved[me] < START && moved[me] < moved[PEER] + (SENDS -> LANE : 0) ->
              moved[me]++; finished[me] = finished[me] + (moved[me] == START) }
  od
}

init {
  byte me, message;
  atomic {
    for (message : 1 .. MESSAGES) {
      if
      :: ends[message] = ends[message - 1] + 1
      :: ends[message] = ends[message - 1] + LANE + 1
      fi
    }
    for (me : 0 .. 1) { run user(me); run thread(me); run gpu(me) }
  }
  timeout ->
  for (me : 0 .. 1) {
    /* Only a user's wait leaves a kernel waiting. */
    assert(IS_IDLE || finished[me] < waited[me]);
    /* What is left over is a deadlock. */
    finished[me] >= posted[me] || finished[me] >= posted[PEER];
    !SENDS || finished[me] == posted[me] || ends[finished[me] + 1] > started[PEER] + LANE
  }
}
