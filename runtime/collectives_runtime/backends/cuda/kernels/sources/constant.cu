// Writes values that come with the launch, so that no copy from the host is waited for, and a graph
// keeps them. It touches only this rank's memory, so the stream orders it.
#include "pieces.cuh"

struct Constant {
  u8* target;
  i64 count;
  u8 bytes[MAX_CONSTANT_BYTES];
};

KERNEL constant(const __grid_constant__ Constant values) {
  await_previous_kernel();
  FOR_EACH_INDEX(i, values.count) values.target[i] = values.bytes[i];
}
