# all_reduce_rms_norm against FlashInfer's fused kernels, and against our all-reduce and PyTorch's
# with a norm kernel after them. The targets, at 2 and 4 ranks: up to 32 rows, 1.3 times as fast as
# FlashInfer back to back and 1.1 times after compute; and never slower than the best of the three.
backend: cuda
tuned: false
dtype: bfloat16
width: [4096, 8192]
algorithm: [auto, unfused, torch, flashinfer]
method: [direct, after-compute]
baseline: [flashinfer, flashinfer or torch or unfused]
timing: graph

cases:
  # Many calls, so that the start of a graph adds little to a short one.
  - name: norm of few rows
    calls: 50
    rms_norms: [{rows: [1, 2, 4, 8, 16, 32]}]

  - name: norm of many rows
    calls: 20
    rms_norms: [{rows: [64, 128, 256, 512]}]

  - name: norm on group.empty arrays
    algorithm: [auto, two-shot, unfused, torch, flashinfer]
    calls: 20
    rms_norms: [{rows: [128, 256, 512], arrays: group.empty}]
