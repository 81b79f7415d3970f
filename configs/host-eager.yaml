# The cost of a small call on CPUs: a tensor against a NumPy array ("ordinary"), and a new result
# against a call with `out` ("direct"). Give each rank a core of its own.
name: host, eager call
backend: host
tuned: false
collective: all_reduce
sizes: 1KiB
arrays: [ordinary, tensor]
method: [direct, new-result]
baseline: [ordinary, direct]
rounds: 21
