# All-reduce against PyTorch's symmetric-memory kernels, which run on their own buffers.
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

  # Closest from 1 to 6 MiB, where one kernel takes over from another.
  - name: between powers of two
    arrays: group.empty
    in_place: [true, false]
    rotate: false
    sizes: [3KiB, 12KiB, 48KiB, 192KiB, 384KiB, 768KiB, 1.25MiB, 1.5MiB, 1.75MiB, 2.25MiB, 2.5MiB,
            2.75MiB, 3MiB, 3.5MiB, 5MiB, 6MiB, 7MiB, 12MiB, 24MiB, 48MiB]
