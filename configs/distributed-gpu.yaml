# The host's time to issue dist.all_reduce: the target is half of the NCCL back end's.
# "auto" is the call under our back end.
name: dist.all_reduce on GPUs
backend: cuda
tuned: false
collective: all_reduce
sizes: 1KiB
arrays: tensor
in_place: true
algorithm: [auto, dist-collectives, dist-nccl]
baseline: dist-nccl
timing: host
calls: 120
rounds: 21
