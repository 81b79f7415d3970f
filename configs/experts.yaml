# Expert dispatch, a copy that stands for the experts, and combine, against FlashInfer's one-sided
# all-to-all and against our all-gather and reduce-scatter of every token.
backend: cuda
tuned: false
dtype: bfloat16
algorithm: [auto, all-gather, flashinfer]
baseline: [flashinfer, all-gather]
timing: graph

cases:
  # The targets, at 2 and 4 ranks: 1.8 times as fast as FlashInfer up to 8 tokens, 1.5 at 32, 1.2 at
  # 128 and 1.0 above; and never slower than the all-gather.
  - name: experts, few tokens
    calls: 40
    tokens: [1, 8, 32, 128]
    experts: &models
      - {width: 7168, top_k: 8, num_experts: 256}
      - {width: 4096, top_k: 2, num_experts: 8}

  - name: experts, many tokens
    calls: 5
    tokens: [512, 4096]
    experts: *models

  # The target: 3 times as fast as sorting with PyTorch, and uneven all-to-alls on NCCL.
  - name: experts in an eager PyTorch layer
    algorithm: [auto, dist-nccl]
    baseline: dist-nccl
    timing: eager
    layout: expert
    tokens: [8, 128, 2048]
    experts: *models
