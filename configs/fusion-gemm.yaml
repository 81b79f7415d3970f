# ceil(floor(x * scale) @ weights) against jax.jit, by the time that the GPU is busy.
name: GEMM fusions
backend: cuda
algorithm: [fused, jax.jit]
baseline: jax.jit
program: quantised-product
dtype: bfloat16
programs:  # each shape is M x N x K
  - {shape: 4096x4096x4096}
  - {shape: 16x8192x8192}
  - {shape: 512x4096x4096}
  - {shape: 16x8192x8192, weights: int8}
  - {shape: 512x4096x4096, weights: int8}
