# Training steps on CPUs: our back end against Gloo, and against no communication at all. Give each
# rank a core of its own. The target is that no step is slower than on Gloo.
backend: host
tuned: false
algorithm: [dist-collectives, dist-gloo, alone]
baseline: dist-gloo
parallelism: [ddp, fsdp2, hsdp, tensor, pipeline, experts]
warmup: 0

cases:
  - {name: small on CPUs, layers: 4, width: 64, tokens: 64, rounds: 9, calls: 3}
  - {name: large on CPUs, layers: 4, width: 256, tokens: 256, rounds: 9, calls: 1}
