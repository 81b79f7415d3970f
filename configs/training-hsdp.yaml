# The steps of training-steps.yaml under HSDP, in which two groups communicate at once. Where 4 ranks
# share an H100 or H200, set NCCL_MAX_CTAS=16, so that NCCL's kernels for both fit side by side.
backend: cuda
tuned: false
algorithm: [dist-collectives, dist-no-kernels, dist-nccl, alone]
baseline: dist-nccl
parallelism: hsdp
tokens: 2048
dtype: bfloat16
warmup: 0

cases:
  - {name: small HSDP, layers: 8, width: 1024, rounds: 11, calls: 2}
  - {name: large HSDP, layers: 4, width: 4096, rounds: 7, calls: 2}
