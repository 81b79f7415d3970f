# Computed launch dimensions against the best of a sweep of kernels and grids, and a fixed grid.
backend: cuda
tuned: false
collective: all_reduce
sizes: [1KiB, 4KiB, 16KiB, 48KiB, 128KiB, 384KiB, 1MiB, 3MiB, 8MiB, 24MiB, 64MiB]
algorithm: [auto, sweep, fixed-8x512]
baseline: [sweep, fixed-8x512]
timing: graph

cases:
  - name: grids, ordinary arrays
  - name: grids, group.empty arrays
    arrays: group.empty
    in_place: true
  - name: grids, rotated inputs
    sizes: [1KiB, 16KiB, 128KiB, 1MiB, 8MiB, 64MiB]
    rotate: true
