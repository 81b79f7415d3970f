// Any call with uneven pieces. Its slices come with the launch or from device memory, and the grid
// does not depend on them. The slices for one peer, each padded to packets, make one stream, which
// goes through the mailbox in rounds.
//
// Each sender tells each receiver the size and place of every slice, in a packet that carries the
// call's sequence number, and so needs no fence. It is rewritten two calls later, like a header.
// Every block checks all of them before it writes. So a slice that is out of range, or not the
// expected one, fails the call with the output untouched. Slices that overlap there fail it too,
// but are found while the data moves.
//
// Reuse within a call: a slot belongs to the same block on every rank, and that block has emptied
// it before the barrier that starts the next round. The headers carry each rank's longest stream,
// so all ranks make equally many rounds.
#include "mailbox.cuh"

constexpr u32 SLICES = RANKS * PER_PEER;

// In rows, with PER_PEER entries for each position.
struct Table {
  // Null for a table that came with the launch, in `own`.
  const INDEX_0* input_offsets;
  const INDEX_1* send_sizes;
  const INDEX_2* output_offsets;
  const INDEX_3* recv_sizes;
  // Otherwise an output offset is where a slice that this rank receives goes.
  u64 sender_places;
  i64 input_rows, output_rows, row_bytes;
  i64 own[4][MAX_RANKS];

  template <u32 COLUMN, class Index>
  i64 entry(const Index* column, u32 slice) const {
    return PER_PEER > 1 || column ? i64(column[slice]) : own[COLUMN][slice];
  }
};

// What a sender says of a slice.
struct Offer {
  static constexpr u32 BITS = 40;
  static constexpr i64 MOST = (1ll << BITS) - 1;
  i64 size, place;

  Packet stamped(u64 sequence) const {
    return {size | sequence << BITS, place | sequence >> (64 - BITS) << BITS};
  }
  static Offer of(Packet packet) { return {i64(packet.low & MOST), i64(packet.high & MOST)}; }
};

// Where a slice is: add an offset in its stream to `base`. It ends at offset `stop`.
struct alignas(16) Slice {
  char* base;
  i64 stop;
};

struct Shared {
  Slice sent[SLICES], due[SLICES];
  // In rows, from this rank's own table. A slice that is accepted gets its place in the output.
  i64 send_sizes[SLICES];
  Offer expected[SLICES];
  // Of each rank's streams.
  u64 longest[RANKS];
};

class Ragged {
 public:
  Ragged(const Sync& sync, const Table& table, Shared& shared)
      : sync_(sync), args_(sync.args), table_(table), shared_(shared), mailbox_(sync),
        movers_(blockDim.x - least((SLICES + WARP - 1) / WARP * WARP, blockDim.x / 2)) {}

  // The block's first threads move data, while the others check the peers' offers.
  template <bool WHOLE>
  bool run() const {
    if (!sync_.count_block(!offer_slices())) return false;
    if (PER_PEER > 1) {
      for (u32 slice = threadIdx.x; slice < SLICES; slice += blockDim.x) line_up(slice);
      __syncthreads();
    }
    const i64 sent = longest_of(shared_.sent), due = longest_of(shared_.due);
    sync_.send_header(sent);
    bool goes_on = threadIdx.x < movers_ || accept_slices(sent);
    for (u32 round = 0;; ++round) {
      const i64 begin = i64{round} * args_.round;
      if (threadIdx.x < movers_) push<WHOLE>(begin, sent);
      if (!round && __syncthreads_or(!goes_on)) return false;
      if (threadIdx.x < movers_) goes_on = take<WHOLE>(begin, due);
      else if (!round && table_.sender_places) goes_on = are_apart();
      bool is_last = true;
      FOR_EACH_RANK(r) is_last &= shared_.longest[r] <= begin + args_.round;
      if (is_last) return goes_on;
      if (__syncthreads_or(!goes_on) || !sync_.barrier(round + 1)) return false;
    }
  }

 private:
  const Sync& sync_;
  const Arguments& args_;
  const Table& table_;
  Shared& shared_;
  const Mailbox mailbox_;
  const u32 movers_;

  // The index that the peer at the slice's other end has for it.
  u32 mirrored(u32 slice) const { return args_.me() * PER_PEER + slice % PER_PEER; }

  bool offer_slices() const {
#pragma unroll 1
    for (u32 slice = threadIdx.x; slice < SLICES; slice += blockDim.x) {
      const i64 start = table_.entry<0>(table_.input_offsets, slice);
      const i64 size = table_.entry<1>(table_.send_sizes, slice);
      const i64 place = table_.entry<2>(table_.output_offsets, slice);
      const i64 due = table_.entry<3>(table_.recv_sizes, slice);
      shared_.expected[slice] = {due, place};
      if (size && (size < 0 || size > Offer::MOST || start < 0 || start > table_.input_rows - size))
        return sync_.refuse(OUTSIDE_INPUT, {args_.me(), slice, start, size});
      if (size && (place < 0 || place > Offer::MOST))
        return sync_.refuse(OUTSIDE_OUTPUT, {args_.me(), slice, place, size});
      shared_.send_sizes[slice] = size;
      shared_.sent[slice].base = args_.unshifted.input + (size ? start * table_.row_bytes : 0);
      if (PER_PEER == 1) line_up(slice);
      if (blockIdx.x == 0 && !sync_.failed_before()) {
        Workspace* receiver = args_.peers[slice / PER_PEER].workspace;
        const Packet offer = Offer{size, size ? place : 0}.stamped(sync_.sequence());
        store_relaxed(&receiver->offers[sync_.parity()][mirrored(slice)], offer);
      }
    }
    return true;
  }

  // Sizes that are expected may be anything, but their stops count only once they are accepted.
  void line_up(u32 slice) const {
    const u64 row_bytes = table_.row_bytes, padding = PACKET - 1;
    u64 sent = 0, due = 0;
    for (u32 earlier = slice - slice % PER_PEER; earlier < slice; ++earlier) {
      sent += (shared_.send_sizes[earlier] * row_bytes + padding) & ~padding;
      due += (shared_.expected[earlier].size * row_bytes + padding) & ~padding;
    }
    shared_.sent[slice].base -= sent;
    shared_.sent[slice].stop = sent + shared_.send_sizes[slice] * row_bytes;
    shared_.due[slice].stop = due + shared_.expected[slice].size * row_bytes;
  }

  bool accept_slices(u64 own_longest) const {
#pragma unroll 1
    for (u32 slice = threadIdx.x - movers_; slice < SLICES; slice += blockDim.x - movers_) {
      const u32 sender = slice / PER_PEER;
      const Packet* slot = &args_.own->offers[sync_.parity()][slice];
      Packet packet = load_relaxed(slot);  // now, so that this load overlaps the header's
      u64 longest = own_longest;
      if (sender != args_.me() && !sync_.hear_header(sender, longest)) return false;
      if (slice % PER_PEER == 0) shared_.longest[sender] = longest;
      const auto is_current = [&] { return packet == Offer::of(packet).stamped(sync_.sequence()); };
      if (!sync_.wait([&] { return is_current() || (packet = load_relaxed(slot), is_current()); }))
        return false;
      const Offer offer = Offer::of(packet), expected = shared_.expected[slice];
      const i64 place = table_.sender_places ? offer.place : expected.place;
      if (offer.size != expected.size)
        return sync_.refuse(OTHER_COUNT, {sender, mirrored(slice), expected.size, offer.size});
      if (offer.size && place > table_.output_rows - offer.size)
        return sync_.refuse(OUTSIDE_OUTPUT, {sender, mirrored(slice), place, offer.size});
      shared_.expected[slice].place = place;
      Slice& due = shared_.due[slice];
      due.base = args_.unshifted.output + (place + offer.size) * table_.row_bytes - due.stop;
    }
    return true;
  }

  // The blocks share out the pairs. Of two slices that overlap, one starts inside the other.
  bool are_apart() const {
    const u32 checkers = blockDim.x - movers_;
#pragma unroll 1
    for (u32 slice = threadIdx.x - movers_; slice < SLICES; slice += checkers) {
      const Offer ours = shared_.expected[slice];
#pragma unroll 1
      for (u32 other = blockIdx.x; other < SLICES && ours.size; other += gridDim.x) {
        const Offer theirs = shared_.expected[other];
        if (other == slice || u64(ours.place - theirs.place) >= theirs.size) continue;
        const u32 sender = slice / PER_PEER;
        return sync_.refuse(OVERLAPPING, {sender, mirrored(slice), ours.place, ours.size});
      }
    }
    return true;
  }

  i64 length(const Slice* slices, u32 r) const { return slices[(r + 1) * PER_PEER - 1].stop; }

  i64 longest_of(const Slice* slices) const {
    i64 longest = 0;
    FOR_EACH_RANK(r) longest = length(slices, r) > longest ? length(slices, r) : longest;
    return longest;
  }

  // The packet at `at` in the stream of position r. Past the end it has no bytes.
  template <bool WHOLE>
  Piece<WHOLE, true> packet_at(const Slice* slices, u32 r, i64 at) const {
    u32 index = r * PER_PEER;
#pragma unroll
    for (u32 count = PER_PEER; count > 1; count -= count / 2) {
      if (slices[index + count / 2 - 1].stop <= at) index += count / 2;
    }
    const Slice slice = slices[index];
    const i64 left = slice.stop - at;
    return {slice.base + at, left <= 0 ? 0 : WHOLE || left > PACKET ? PACKET : u32(left)};
  }

  // Calls `work` with this thread's offsets in a round, until it returns false.
  template <class Work>
  bool for_each_packet(i64 begin, i64 longest, Work work) const {
    const i64 left = longest - begin;
    const u32 end = left <= 0 ? 0 : left < args_.round ? left : args_.round;
    const u32 stride = gridDim.x * movers_ * PACKET;
#pragma unroll 1
    for (u32 at = (blockIdx.x * movers_ + threadIdx.x) * PACKET; at < end; at += stride) {
      if (!work(at, begin + at)) return false;
    }
    return true;
  }

  template <bool WHOLE>
  void push(i64 begin, i64 longest) const {
    for_each_packet(begin, longest, [&](u32 slot, i64 at) {
      Packet packets[RANKS];
      u32 wanted = 0;
      FOR_EACH_RANK(r) {
        const auto source = packet_at<WHOLE>(shared_.sent, r, at);
        packets[r] = source.get(r == args_.me() ? NOWHERE : 0);
        wanted |= u32{source.bytes > 0} << r;
      }
      const auto is_wanted = [&](u32 r) { return wanted >> r & 1; };
      mailbox_.send(slot, packets, is_wanted);
      return true;
    });
  }

  template <bool WHOLE>
  bool take(i64 begin, i64 longest) const {
    return for_each_packet(begin, longest, [&](u32 slot, i64 at) {
      const Packet own = packet_at<WHOLE>(shared_.sent, args_.me(), at).get(0);
      const auto expected = [&](u32 r) { return at < length(shared_.due, r); };
      Packet packets[RANKS] = {};
      if (!mailbox_.take(slot, packets, expected)) return false;
      FOR_EACH_RANK(r) {
        packet_at<WHOLE>(shared_.due, r, at).set(0, select(r == args_.me(), own, packets[r]));
      }
      return true;
    });
  }
};

KERNEL ragged(const __grid_constant__ Arguments args, const __grid_constant__ Table table) {
  __shared__ Shared shared;
  const Sync sync(args);
  const Ragged call(sync, table, shared);
  const bool whole = aligned(args.unshifted.input, args.unshifted.output, args.alignment);
  sync.end(whole ? call.run<true>() : call.run<false>());
}
