"""One GPU: its driver, memory, streams and local kernels."""
