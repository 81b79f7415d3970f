# all_reduce_rms_norm on CPUs, against an all-reduce that plain NumPy follows.
name: norm on CPUs
backend: host
tuned: false
algorithm: [auto, unfused]
baseline: unfused
rms_norms: [{rows: [1, 64], width: 4096, dtype: float32}]
