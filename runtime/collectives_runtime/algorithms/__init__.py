"""Which algorithm runs a call, and on what grid, from facts that all ranks share."""
