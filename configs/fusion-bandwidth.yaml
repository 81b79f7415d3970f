# Fusions that read 256 MiB and write 256 MiB, against jax.jit and a copy of as many bytes.
name: memory-bound fusions
backend: cuda
algorithm: [fused, jax.jit, copy]
baseline: jax.jit
dtype: float32
programs:
  - {program: pointwise-chain, shape: 8192x8192}
  - {program: transpose, shape: 8192x8192}
  - {program: concatenate, shape: 8192x3001x5191}  # rows of 3001 joined to rows of 5191
  - {program: softmax, shape: 16384x4096}
