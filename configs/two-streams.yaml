# An eager call that alternates between two streams, against one that does not ("direct").
name: two streams
backend: cuda
tuned: false
collective: all_reduce
sizes: 1KiB
arrays: [ordinary, tensor]
method: [direct, two-streams]
baseline: direct
calls: 2000
