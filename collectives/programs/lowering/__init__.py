"""From the IR to a schedule: steps over buffers. Pure, and the same on every rank."""
