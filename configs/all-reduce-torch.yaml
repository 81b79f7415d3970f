# All-reduce beside PyTorch's symmetric-memory kernels, which run on their own buffers.
# The baseline at each size is the faster of its one-shot and two-shot kernels.
# They hang when 8 ranks share a GPU, and are skipped there.
backend: cuda
tuned: false
collective: all_reduce
algorithm: [auto, torch]
baseline: torch
timing: graph
rotate: [false, true]

cases:
  - name: ordinary arrays
    sizes: [1KiB, 16KiB, 128KiB, 1MiB]

  - name: group.empty arrays
    arrays: group.empty
    in_place: [true, false]
    dtype: [float32, bfloat16]
    sizes: [1KiB, 16KiB, 128KiB, 1MiB, 8MiB, 64MiB]

  - name: every size
    arrays: group.empty
    in_place: [true, false]
    rotate: false
    sizes: {from: 1KiB, to: 64MiB}
