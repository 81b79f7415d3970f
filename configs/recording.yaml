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

  - &step
    name: recording a step
    algorithm: [dist-collectives, dist-unrecorded]
    baseline: dist-unrecorded
    parallelism: [ddp, fsdp2]
    dtype: bfloat16
    layers: 8
    width: 1024
    tokens: 2048
    max_cost: 0.5%
    seconds: 12
  - <<: *step
    name: recording a step through NCCL
    algorithm: [dist-no-kernels, dist-no-kernels-unrecorded]
    baseline: dist-no-kernels-unrecorded
