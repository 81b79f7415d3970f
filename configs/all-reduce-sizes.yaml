# All-reduce by itself: times on ordinary arrays, and a large call against the memory's limit.
backend: cuda
tuned: false
collective: all_reduce
timing: graph
rotate: [false, true]

cases:
  - name: all sizes
    sizes: [1KiB, 16KiB, 128KiB, 1MiB, 8MiB, 64MiB]

  # fixed-8x512 runs the kernel that auto picks, on a fixed grid.
  - name: large, in place
    sizes: 64MiB
    arrays: group.empty
    in_place: true
    algorithm: [auto, fixed-8x512]
    baseline: fixed-8x512
