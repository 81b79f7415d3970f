# What an mpi4py program does all day, against mpi4py. Give each rank a core of its own.
backend: host
tuned: false
dtype: float64
algorithm: [auto, mpi]
baseline: mpi
rounds: 15

cases:
  - name: host, column halo
    collective: sendrecv
    sizes: 512
    arrays: column

  # A rank learns how much it gets only in the call.
  - name: host, all-to-all with new counts
    collective: all_to_all
    sizes: 8000
    counts: exchanged
    method: new-result

  - name: host, barrier
    collective: barrier

  - name: host, non-blocking pair
    collective: sendrecv
    sizes: 512
    method: non-blocking

  - name: host, Python float
    collective: all_reduce
    sizes: 8
    method: python-float

  - name: host, round trip
    collective: round_trip
    sizes: 64
    dtype: float32

  # At this total the arrays have 256 B to 8 KiB each.
  - name: host, 75 small arrays
    collective: all_reduce
    sizes: 195328
    dtype: float32
    arrays: [ordinary, list of 75]
    algorithm: auto
    method: [direct, new-result]
    baseline: ordinary
