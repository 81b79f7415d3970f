# Uneven pieces, shifts, scans and overlap on CPUs, at 2 or 4 ranks. Give each rank a core of its
# own, and for overlap a second one.
backend: host
tuned: false

cases:
  - name: host, overlap
    collective: all_reduce
    sizes: [1MiB, 16MiB]
    method: [direct, serial, overlapped]

  # 128 tokens of 7168 elements.
  - name: host, tokens to experts
    collective: [all_to_all, ragged_all_to_all]
    sizes: 1792KiB
    tokens: 128
    dtype: bfloat16
    algorithm: [auto, mpi]
    baseline: [all_to_all, mpi]
    rounds: 5

  - name: host, other calls
    collective: [sendrecv, scan]
    sizes: 64KiB
    algorithm: [auto, mpi]
    baseline: mpi
    rounds: 5

  - name: host, uneven counts
    collective: [gather, scatter, all_gather, reduce_scatter, all_to_all]
    sizes: 64KiB
    counts: [even, uneven]
    algorithm: [auto, mpi]
    baseline: [even, mpi]
    rounds: 5
    calls: 100
