// Makes a workspace ready, and tries the peers' mappings. None of these kernels waits: the host
// synchronizes and meets the other ranks between them, which orders everything.
#include "workspace.cuh"

// The workspace has been zeroed. Calls count from 1, or its headers would pass for those of call 0.
KERNEL clear_mailbox(Workspace* own) {
  if (thread_index() == 0) own->counter = 1 << SHARE_BITS;
  FOR_EACH_INDEX(i, 2 * MAILBOX_BYTES / PACKET) own->mailbox[i] = {EMPTY, 0};
}

inline Packet greeting(u32 sender, u32 receiver) { return {~u64{sender}, ~u64{receiver}}; }

// One thread for each peer.
KERNEL greet_peers(const __grid_constant__ Arguments args) {
  const u32 peer = threadIdx.x, me = args.position;
  store_relaxed(&args.peers[peer].workspace->staging[me], greeting(me, peer));
}

// One thread. A peer is verified if its write came here, and ours can be read back from it.
KERNEL verify_peers(const __grid_constant__ Arguments args) {
  const u32 me = args.position;
  u64 verified = 0;
  for (u32 peer = 0; peer < MAX_RANKS && args.peers[peer].workspace; ++peer) {
    const bool written = load_relaxed(&args.own->staging[peer]) == greeting(peer, me);
    const bool read = load_relaxed(&args.peers[peer].workspace->staging[me]) == greeting(me, peer);
    verified |= u64{written && read} << peer;
  }
  args.status->verified = verified;
}

KERNEL read_clock(u64* now) { *now = nanoseconds(); }
