# Training steps on GPUs: our back end against NCCL's, with our kernels off as across hosts, and
# against no communication at all.
backend: cuda
tuned: false
algorithm: [dist-collectives, dist-no-kernels, dist-nccl, alone]
baseline: dist-nccl
parallelism: [ddp, fsdp2, tensor, experts, pipeline]
dtype: bfloat16
warmup: 0

# The host bounds the small shape, and the GPU the large.
cases:
  - {name: small, layers: 8, width: 1024, tokens: 2048, rounds: 21, calls: 3}
  - &large
    {name: large for 2 ranks, layers: 4, width: 4096, tokens: 4096, rounds: 9, calls: 2, ranks: 2}
  - {<<: *large, name: large, tokens: 2048, ranks: [4, 8]}
