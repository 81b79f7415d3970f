# Accepting a machine without GPUs: seven collectives, against plain mpi4py. Give each rank a core.
backend: host
collective: [all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, reduce, permute]
sizes: {from: 4KiB, to: 16MiB, factor: 16}
algorithm: [auto, mpi]
baseline: mpi
timing: rewritten
rounds: 5

# Bus bandwidth in GB/s, from each size upwards. These are set low, to catch only a machine that is
# broken. Raise them to about 80% of what a good machine of your kind reaches.
min_busbw:
  64KiB: 0.02
  1MiB: 0.1

# To find a slow socket or host, judge parts of the job by themselves. For 8 ranks in pairs:
# replica_groups: "[4,2]<=[8]"
