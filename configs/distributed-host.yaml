# torch.distributed on CPUs: our back end against Gloo. Give each rank a core of its own.
backend: host
tuned: false
algorithm: [dist-collectives, dist-gloo]
baseline: dist-gloo
rounds: 11

cases:
  # The target is 5 times Gloo's speed at every size.
  - &all-reduce
    name: small dist.all_reduce
    collective: all_reduce
    arrays: tensor
    in_place: true
    sizes: [4, 1KiB, 16KiB, 64KiB]

  # The target here and below is to be faster than Gloo.
  - <<: *all-reduce
    name: large dist.all_reduce
    sizes: [256KiB, 1MiB, 4MiB, 16MiB, 64MiB]

  - name: DDP step
    algorithm: [dist-collectives, dist-gloo, alone]
    transformers:
      - {layers: 2, width: 128, batch: 2, tokens: 32}
      - {layers: 4, width: 256, batch: 2, tokens: 64}
