# recording.yaml on CPUs. Give each rank a core of its own.
backend: host
tuned: false

cases:
  - name: recording a call on CPUs
    collective: [all_reduce, round_trip]
    sizes: 1KiB
    method: [direct, unrecorded]
    baseline: unrecorded
    rounds: 31

  - name: recording a step on CPUs
    algorithm: [dist-collectives, dist-unrecorded]
    baseline: dist-unrecorded
    parallelism: [ddp, fsdp2]
    layers: 4
    width: 64
    tokens: 64
    max_cost: 0.5%
    seconds: 25
