# Windows and all_gather_slice against what one writes without them.
tuned: false

cases:
  - name: windows in a graph
    collective: all_reduce
    sizes: 64KiB
    method: [direct, host-window, device-window]
    baseline: direct
    timing: graph
    rotate: [false, true]

  # copy-and-call reads the offset on the host, copies the slice out, calls, and copies it back.
  - name: eager windows
    collective: all_reduce
    sizes: 64KiB
    method: [host-window, device-window, new-window, copy-and-call]
    baseline: copy-and-call

  # Each rank reads its neighbour's shard of this size.
  - name: a neighbour's shard
    collective: all_gather_slice
    sizes: 8MiB
    method: [direct, gather-then-slice]
    baseline: gather-then-slice
    timing: [eager, graph]
    rotate: [false, true]
