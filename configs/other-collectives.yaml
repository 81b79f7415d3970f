# The other collectives: a small call against all-reduce, and a large one against the memory's limit.
backend: cuda
tuned: false
timing: graph
rotate: [false, true]

cases:
  - name: small collectives
    collective: [all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, permute]
    sizes: 1KiB
    baseline: all_reduce

  - name: large collectives
    collective: [all_gather, reduce_scatter, all_to_all, broadcast, permute]
    sizes: 64MiB
    arrays: [ordinary, group.empty]
