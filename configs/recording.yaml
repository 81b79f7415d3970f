# What the record behind `collectives inspect` costs on GPUs, against a world of the same ranks that
# was started with COLLECTIVES_RECORD=off. The limits are 5% of a 1 KiB all-reduce in a graph, 0.2 µs
# of an eager call, and 0.5% of a training step. The run fails unless each step is shown to be within
# that. If one is too noisy to tell, four times the `seconds` halve its margin.
backend: cuda
tuned: false

cases:
  - &call
    name: recording in a graph
    collective: all_reduce
    sizes: 1KiB
    method: [direct, unrecorded]
    baseline: unrecorded
    timing: graph
    rounds: 31
  - {<<: *call, name: recording an eager call, algorithm: [auto, nccl], timing: host, calls: 50,
     rounds: 101}

  # The shapes are those of training-steps.yaml. The GPU bounds the large one.
  - &large
    name: recording a large step
    algorithm: [dist-collectives, dist-unrecorded]
    baseline: dist-unrecorded
    parallelism: [ddp, fsdp2]
    dtype: bfloat16
    layers: 4
    width: 4096
    tokens: 4096
    calls: 1
    warmup: 0
    max_cost: 0.5%
    seconds: 18
  - &through_nccl
    <<: *large
    name: recording a large step through NCCL
    algorithm: [dist-no-kernels, dist-no-kernels-unrecorded]
    baseline: dist-no-kernels-unrecorded

  # The host bounds the small one, so only a very steady host can tell.
  - <<: [&small {parallelism: ddp, layers: 8, width: 1024, tokens: 2048, calls: 2}, *large]
    name: recording a small step
  - <<: [*small, *through_nccl]
    name: recording a small step through NCCL
