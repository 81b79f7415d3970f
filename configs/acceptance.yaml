# Accepting a GPU machine: every collective over the whole range of sizes, beside NCCL.
backend: cuda
collective: [all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, reduce, permute]
sizes: {from: 1KiB, to: 1GiB, factor: 4}
algorithm: [auto, nccl]
baseline: nccl
