# A first look, on a laptop or on GPUs: two collectives against plain mpi4py.
collective: [all_reduce, all_gather]
sizes: {from: 1KiB, to: 16MiB, factor: 4}
algorithm: [auto, mpi]
baseline: mpi
# Each call's input has just been written, as in a program. Otherwise MPI reads it from its cache.
timing: rewritten
