# The eager calls of pipelines and expert layers, through torch.distributed: our back end against
# NCCL's on GPUs, and against Gloo on CPUs. It needs an even number of ranks.
tuned: false
arrays: tensor
sizes: 1KiB
algorithm: [dist-collectives, dist-nccl, dist-gloo]
baseline: [dist-nccl, dist-gloo]
calls: 200

cases:
  - name: dist, round trip
    collective: round_trip

  - name: dist, batched ring
    collective: sendrecv

  - name: dist, all-to-all with new counts
    collective: all_to_all
    counts: changing

  - name: dist, large send
    collective: send
    sizes: 16MiB
    calls: 20
