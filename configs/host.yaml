# All-reduce on CPUs against plain mpi4py. Give each rank a core of its own.
backend: host
tuned: false
collective: all_reduce
algorithm: [auto, mpi]
baseline: mpi
timing: rewritten
rounds: 11

cases:
  - name: host, ordinary arrays
    sizes: [1KiB, 16KiB, 128KiB, 1MiB, 8MiB, 64MiB]

  - name: host, in place on group.empty arrays
    sizes: [128KiB, 1MiB, 8MiB, 64MiB]
    arrays: group.empty
    in_place: true
