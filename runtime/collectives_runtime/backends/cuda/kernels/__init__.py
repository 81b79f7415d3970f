"""Collectives on our own kernels, whose sources are in sources/."""
