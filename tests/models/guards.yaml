# By model, each fence, wait and spare buffer that its protocol needs.
#   source: a file of the back ends, and each piece of code that the guard stands for
#   mutant: a file of the model, the guard's text, and the text without the guard
#   finds:  what Spin must then find, if not a race
mailbox:
  sender's fence:
    source: [mailbox.cuh, "words[r] = ESCAPE; } fence();"]
    mutant: [mailbox.pml, "fence(MOVER) /* sender's */", skip]
  reader's fence:
    source: [mailbox.cuh, "(escapes, false)) { fence();"]
    mutant: [mailbox.pml, "fence(MOVER) /* reader's */", skip]
  wait for packets:
    source: [mailbox.cuh, "return !missing; }); if (came) clear(at, packets, from); return came;"]
    mutant: [mailbox.pml, FROM_ALL(PACKET_CAME), "true"]
  emptying:
    source: [mailbox.cuh, "store_if(filled(r), own_slots(at) + r * ROW, {EMPTY, 0});"]
    mutant: [mailbox.pml, "store_relaxed(MOVER, mailbox[slot], EMPTY)", skip]
  second half:
    source: [mailbox.cuh, "at / STRIPE_BYTES * 2 + sync_.parity()"]
    mutant: [mailbox.pml, (owner * 2 + PARITY) * RANKS, owner * RANKS]
  wait for headers:
    source: [sync.cuh, "return !checks_headers() || hear_header(lane_id(), note);"]
    mutant: [mailbox.pml, hear_header() /* last */, skip]
  wait for offers:
    source: [ragged.cu, "sync_.wait([&] { return is_current() ||"]
    mutant: [mailbox.pml, FROM_ALL(OFFER_CAME), "true"]
  barrier between rounds:
    source: [ragged.cu, sync_.barrier(round + 1)]
    mutant: [mailbox.pml, barrier() /* between rounds */, skip]
  fence between kernels:
    source: [sync.cuh, "await_previous_kernel(); counter_ ="]
    mutant: [sync.pml, "fence(TALKER); syncthreads(); fence(MOVER); fence(TALKER)", syncthreads()]

flagged:
  wait for packets:
    source:
      - flagged.cuh
      - "stale |= packets[r].low ^ flag(); return has_words & !(stale & 1);"
      - "heard & ~__reduce_or_sync(~0u, stale & wanted)"
    mutant: [flagged.pml, FROM_ALL(PACKET_CAME), "true"]
  wait for words:
    source: [flagged.cuh, "return u32(words) == signature();"]
    mutant: [flagged.pml, FROM_ALL(WORD_CAME), "true"]
  one-shot's record:
    source: [one_shot.cu, exchange.record();]
    mutant: [flagged.pml, "recorded = stamp /* one-shot's */", skip]
  two-shot's record:
    source: [two_shot_push.cu, second.record();]
    mutant: [flagged.pml, "recorded = stamp /* two-shot's */", skip]
  dispatch's record:
    source: [tokens_push.cu, "admit_next_kernel(); record();"]
    mutant: [flagged.pml, "recorded = stamp /* dispatch's */", skip]
  tokens' second half:
    source: [flagged.cuh, "if (WAY == POST_TOKENS) return Mailbox(sync_).spare_slot(owner, at_);"]
    mutant: [flagged.pml, "owner * 2 + call % 2", "owner * 2"]
  headers between two posts:
    source: [sync.cuh, "return !checks_headers() || hear_header(lane_id(), note);"]
    mutant: [flagged.pml, "hear_header() /* another's */", skip]
    finds: deadlock
  tokens' own flags:
    source: [flagged.cuh, "WAY == POST_TOKENS ? 3 + sync_.parity()"]
    mutant: [flagged.pml, "3 + call % 2", "2"]
  second half:
    source: [flagged.cuh, "stamp_.bits & Stamp::HALF | at_"]
    mutant: [flagged.pml, "(owner * 2 + half)", "(owner * 2)"]
    finds: deadlock
  posts' own flag:
    source: [flagged.cuh, "POSTS ? 2 : 0"]
    mutant: [flagged.pml, "(POSTS -> 2 : 0)", "0"]

staged:
  handshake's release:
    source: [sync.cuh, "store_release(&to->low, header.low);"]
    mutant: [staged.pml, store_release(TALKER, store_relaxed(TALKER]
  handshake's acquire:
    source: [sync.cuh, "load_acquire(theirs) : Packet{load_acquire(&theirs->low)}"]
    mutant: [staged.pml, load_acquire(TALKER, load_relaxed(TALKER]
  handshake's wait:
    source: [sync.cuh, "return is_current(first) && (first != call_word() || seen.low == word());"]
    mutant: [staged.pml, FROM_ALL(HEADER_CAME), "true"]
  handshake's sync:
    source: [sync.cuh, "if (!count_block(!agreed)) return {};"]
    mutant: [staged.pml, "syncthreads() /* handshake's */", skip]
  step 0 after the handshake:
    source: [sync.cuh, "return {}; // Step 0 says only that this block runs. if (signals())"]
    mutant: [staged.pml, skip /* before */, say_running()]
    finds: deadlock
  barrier's first sync:
    source: [sync.cuh, bool came = true; __syncthreads();]
    mutant: [sync.pml, syncthreads() /* first */, skip]
  barrier's release:
    source: [sync.cuh, "if (RELEASES) store_release(flag_at(threadIdx.x), reached);"]
    mutant: [sync.pml, store_release(TALKER, store_relaxed(TALKER]
  barrier's acquire:
    source: [sync.cuh, load_acquire(flag)]
    mutant: [sync.pml, load_acquire(TALKER, load_relaxed(TALKER]
  barrier's wait:
    source: [sync.cuh, "came = wait([&] { return load_acquire(flag)"]
    mutant: [sync.pml, FROM_ALL(FLAG_CAME), "true"]
  barrier's slack:
    source: [sync.cuh, "- reached < 2"]
    mutant: [sync.pml, REACHED + 1, REACHED]
    finds: deadlock
  barrier's second sync:
    source: [sync.cuh, "return !__syncthreads_or(!meet<true>(step, is_last, [] {}));"]
    mutant: [sync.pml, syncthreads() /* second */, skip]
  direct two-shot's barrier:
    source: [two_shot.cu, return sync.finish();]
    mutant: [staged.pml, meet() /* direct */, skip]
  direct pull's barrier:
    source: [move_pull.cu, return sync.finish();]
    mutant: [staged.pml, meet() /* direct */, skip]
  two-shot's barrier:
    source: [two_shot.cu, "sync.barrier(step + 1,"]
    mutant: [staged.pml, barrier() /* two-shot */, skip]
  fused two-shot's barrier:
    source: [two_shot.cu, "for (u32 step = PULLS;; ++step)"]
    mutant: [staged.pml, barrier() /* fused */, skip]
  pull's barrier:
    source: [move_pull.cu, sync.barrier(round + 1)]
    mutant: [staged.pml, barrier() /* pull */, skip]
  second buffer:
    source: [workspace.cuh, round_number % 2]
    mutant: [staged.pml, (round) % 2, "0"]

tokens:
  dispatch's handshake:
    source: [tokens_direct.cu, "load_rest(); if (!peers.learn(sync)) return false;", sync.shake_hands<2>]
    mutant: [tokens.pml, "shake_hands() /* dispatch's */", "d_step { send_header() }"]
  dispatch's barrier:
    source: [tokens_direct.cu, "return sync.finish([&] { if (goes >> me & 1) store_row(me); });"]
    mutant: [tokens.pml, "meet() /* dispatch's */", skip]
  combine's handshake:
    source: [tokens_direct.cu, "went_to(next.row); if (!peers.learn(sync)) return false;"]
    mutant: [tokens.pml, "shake_hands() /* combine's */", "d_step { send_header() }"]
  combine's barrier:
    source: [tokens_direct.cu, "fetch_results(sync, call, peers) && sync.finish<false>()"]
    mutant: [tokens.pml, "await_flags() /* combine's */", skip]
  wait for a packet or its skip:
    source: [mailbox.cuh, "have_all = __all_sync(~0u, !is_missing);", "return have_all; }); if (!came) return false;"]
    mutant: [tokens.pml, FROM_ALL(PACKET_CAME), "true"]

lock:
  refusal:
    source: [lock.cuh, "is_ours = !found || found == name;"]
    mutant: [lock.pml, owner != CALL, "false"]
  new owner's acquire:
    source: [lock.cuh, "swap_acquire_on_gpu(&owner, 0, name);", "return !__syncthreads_or(!is_ours);"]
    mutant: [lock.pml, "load_acquire(_pid, lock)", skip]
  block's fence:
    source: [lock.cuh, "__syncthreads(); if (threadIdx.x) return; fence_on_gpu();"]
    mutant: [lock.pml, "fence(_pid) /* block's */", skip]
  wait for all blocks:
    source: [lock.cuh, "blocks - 1) < blocks - 1) return;"]
    mutant: [lock.pml, "found == 1 /* last */", "true"]
  last block's fence:
    source: [lock.cuh, "return; fence_on_gpu(); } store_relaxed(&owner, 0);"]
    mutant: [lock.pml, "fence(_pid) /* last block's */", skip]

lanes:
  wait for room:
    source: [transfer.cu, "load_acquire(theirs) + (SENDS ? LANE_BYTES : 0) >= due"]
    mutant: [lanes.pml, TAKEN.value + CELLS >= END, "true"]
  wait for a chunk:
    source: [transfer.cu, "due = SENDS || done ? end : start + HEADER;"]
    mutant: [lanes.pml, "(done -> END : START.value + 1)", START.value + 1]
  chunks shorter than the lane:
    source: [transfer.cu, CHUNK = LANE_BYTES / 4]
    mutant: [lanes.pml, "#define CELLS 3", "#define CELLS 1"]
    finds: deadlock
  first sync:
    source: [transfer.cu, "if (__syncthreads_or(!goes_on)) return false; if (aligned("]
    mutant: [lanes.pml, syncthreads() /* first */, skip]
  second sync:
    source: [transfer.cu, "if (__syncthreads_or(fault != 0)) return false; if (threadIdx.x == 0)"]
    mutant: [lanes.pml, syncthreads() /* second */, skip]
  written's release:
    source: [transfer.cu, "store_release(ours, end);"]
    mutant: [lanes.pml, "release(LEADER, WRITTEN", "relaxed(LEADER, WRITTEN"]
  written's acquire:
    source: [transfer.cu, load_acquire(theirs)]
    mutant: [lanes.pml, "acquire(LEADER, WRITTEN", "relaxed(LEADER, WRITTEN"]
  taken's release:
    source: [transfer.cu, "store_release(ours, end);"]
    mutant: [lanes.pml, "release(LEADER, TAKEN", "relaxed(LEADER, TAKEN"]
  taken's acquire:
    source: [transfer.cu, load_acquire(theirs)]
    mutant: [lanes.pml, "acquire(LEADER, TAKEN", "relaxed(LEADER, TAKEN"]

pending:
  launch when the peer has begun:
    source: [progress.c, channel->theirs->started > start]
    mutant: [pending.pml, "(PEER_HAS_BEGUN ||", "(false ||"]
    finds: deadlock
  launch when the peer has offered:
    source: [progress.c, channel->theirs->offered > start]
    mutant: [pending.pml, "|| PEER_HAS_OFFERED", ""]
    finds: deadlock
  launch when there is room:
    source: [progress.c, "has_room(channel, start, message->bytes)"]
    mutant: [pending.pml, "|| HAS_ROOM", ""]
    finds: deadlock
  an offer is for one message:
    source: [progress.c, "channel->own->offered = channel->stalled_start + 1;"]
    mutant: [pending.pml, "(offered[PEER] > START)", "(offered[PEER] > 0)"]
  room for the whole message:
    source: [channel.c, "start + lane_bytes(bytes) <= channel->theirs->started + LANE_BYTES"]
    mutant: [pending.pml, START + NEXT_LENGTH <=, START <]
  wait for the previous message:
    source: [progress.c, "(previous && !has_happened(previous))"]
    mutant: [pending.pml, "&& IS_IDLE ->", "->"]

ring:
  wait for room:
    source: [links.c, "if (end->number - atomic_load(&ring->taken) == RING_SLOTS) return STALLED;"]
    mutant: [ring.pml, "number - 1 - taken.value != RING_SLOTS", "true"]
  wait for a parcel:
    source: [links.c, "!= end->number + 1) return STALLED;"]
    mutant: [ring.pml, "numbers[SLOT].value == number", "true"]
  wait for the recv:
    source: [links.c, "atomic_load(&ring->taken) == end->number ? DONE_WITH_IT"]
    mutant: [ring.pml, taken.value == PARCELS, "true"]
  parcel's release:
    source: [links.c, "bytes); publish(end, &parcel->number)"]
    mutant: [ring.pml, store_release(SENDER, store_relaxed(SENDER]
  parcel's acquire:
    source: [links.c, atomic_load(&parcel->number)]
    mutant: [ring.pml, load_acquire(RECEIVER, load_relaxed(RECEIVER]
  taken's release:
    source: [links.c, "bytes); publish(end, &ring->taken)"]
    mutant: [ring.pml, store_release(RECEIVER, store_relaxed(RECEIVER]
  taken's acquire:
    source: [links.c, "- atomic_load(&ring->taken)"]
    mutant: [ring.pml, load_acquire(SENDER, load_relaxed(SENDER]
