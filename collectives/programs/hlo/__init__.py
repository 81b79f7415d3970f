"""XLA's HLO text: reading it into the IR, and printing the IR as it."""
