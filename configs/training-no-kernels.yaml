# The steps of training-steps.yaml with our kernels off, so that all goes through NCCL, as it does
# across hosts.
backend: cuda
tuned: false
algorithm: [dist-no-kernels, dist-nccl, alone]
baseline: dist-nccl
parallelism: [ddp, fsdp2, tensor, experts, pipeline]
dtype: bfloat16
warmup: 0

cases:
  - &small {name: "small, no kernels", layers: 8, width: 1024, tokens: 2048, rounds: 7, calls: 3}
  - &large
    {name: "large for 2 ranks, no kernels", ranks: 2,
     layers: 4, width: 4096, tokens: 4096, rounds: 5, calls: 2}
  - {<<: *large, name: "large, no kernels", tokens: 2048, ranks: [4, 8]}
  - {<<: *small, name: "small HSDP, no kernels", parallelism: hsdp}
  - {<<: *large, name: "large HSDP, no kernels", parallelism: hsdp, tokens: 2048, ranks: [4, 8]}
