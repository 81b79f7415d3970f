// Copies the members of a bucket into one array, or out of it. It touches only this rank's memory,
// so the stream orders it.
#include "lists.cuh"

KERNEL pack(const __grid_constant__ List list, Packet* packed, u32 bytes, u32 unpacks) {
  const ListedPiece members = {{list, unpacks ? list.outputs : list.inputs}, 0, bytes};
  FOR_EACH_PACKET(at, 0, bytes) {
    const Piece<false> piece = members.from(at);  // while the kernel before this one drains
    await_previous_kernel();
    if (unpacks) piece.set(0, packed[at / PACKET]);
    else packed[at / PACKET] = piece.get(0);
  }
}
