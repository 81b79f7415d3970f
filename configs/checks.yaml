# What the always-on mismatch check costs: the same kernel with and without it.
name: mismatch check
backend: cuda
tuned: false
collective: all_reduce
sizes: 16KiB
algorithm: [one-shot, unchecked]
baseline: unchecked
timing: graph
rotate: [false, true]
rounds: 15
