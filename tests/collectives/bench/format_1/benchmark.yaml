# Every key of format 1.
format: 1
backend: cuda
tuned: false
rounds: 3
cases:
  - name: collectives
    collective: [all_reduce, reduce]
    sizes: {from: 1KiB, to: 16K, factor: 16}
    dtype: half
    op: max
    root: 1
    replica_groups: [[1, 0], [2, 3]]
    ranks: 4
    algorithm: [auto, two-shot@4x256, nccl]
    method: [direct, device-window]
    baseline: nccl
    arrays: group.empty
    in_place: true
    timing: graph
    rotate: true
    calls: 5
    warmup: 2
  - name: programs
    algorithm: [fused, jax.jit]
    programs:
      - {program: quantised-product, shape: 16x64x32, dtype: bfloat16, weights: int8}
