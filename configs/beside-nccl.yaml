# Our kernels against NCCL's, in a graph: on ordinary arrays, and on group.empty arrays against
# NCCL's symmetric windows. Ranks that share a GPU need NCCL 2.30 or later for any ratio.
backend: cuda
tuned: false
collective: [all_reduce, all_gather, reduce_scatter, all_to_all]
sizes: [1KiB, 16KiB, 128KiB, 1MiB, 8MiB, 64MiB]
timing: graph
rounds: 5
calls: 20

cases:
  - name: beside NCCL, ordinary arrays
    algorithm: [auto, bare-nccl]
    baseline: bare-nccl

  - name: beside NCCL, group.empty arrays
    arrays: group.empty
    algorithm: [auto, nccl-window]
    baseline: nccl-window
