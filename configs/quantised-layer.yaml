# A tensor-parallel layer, all_reduce(ceil(floor(x * scale) @ weights)), fused and op by op.
name: quantised layer
algorithm: [fused, unfused]
baseline: unfused
program: quantised-layer
dtype: bfloat16
weights: int8
programs:  # each shape is M x N x K, where K is one rank's share
  - {shape: 16x1024x512}
  - {shape: 256x1024x512}
