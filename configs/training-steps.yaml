# Training steps on GPUs: our back end beside NCCL's, and beside no communication at all.
backend: cuda
tuned: false
algorithm: [dist-collectives, dist-nccl, alone]
baseline: dist-nccl
parallelism: [ddp, fsdp2, tensor, pipeline, experts]
dtype: bfloat16
warmup: 0

cases:
  # The host bounds the small shape, and the GPU the large.
  - &small {name: small, layers: 8, width: 1024, tokens: 2048, rounds: 7, calls: 3}
  - &large
    {name: large for 2 ranks, layers: 4, width: 4096, tokens: 4096, rounds: 5, calls: 2, ranks: 2}
  - {<<: *large, name: large, tokens: 2048, ranks: [4, 8]}

  # Last, because on a shared GPU it has hung with two back ends in one job.
  - {<<: *small, name: small HSDP, parallelism: hsdp}
  - {<<: *large, name: large HSDP, parallelism: hsdp, tokens: 2048, ranks: [4, 8]}
