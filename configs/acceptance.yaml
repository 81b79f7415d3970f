# Accepting a GPU machine: seven collectives over the whole range of sizes, against NCCL.
backend: cuda
collective: [all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, reduce, permute]
sizes: {from: 1KiB, to: 1GiB, factor: 4}
algorithm: [auto, nccl]
baseline: nccl

# Bus bandwidth in GB/s, from each size upwards. These are set low, to catch only a machine that is
# broken. Raise them to about 80% of what a good machine of your kind reaches.
min_busbw:
  1MiB: 0.5
  64MiB: 2

# To find a slow link, judge parts of the job by themselves. For 8 ranks in pairs:
# replica_groups: "[4,2]<=[8]"
