"""Bytes to send, and room to receive them in."""

import functools

import numpy as np

_PERIOD = 65521  # a prime, so that a misplaced lane or chunk shows


@functools.cache
def _noise():
    return np.random.default_rng(0).integers(1, 256, _PERIOD, np.uint8)


def payload(nbytes, seed=0):
    """No byte is 0."""
    return np.resize(np.roll(_noise(), seed), nbytes)


def room_for(*arrays):
    return [np.zeros_like(array) for array in arrays]


def wrong(outs, xs):
    """The indices of the messages that did not arrive as they were sent."""
    return [k for k, pair in enumerate(zip(outs, xs, strict=True)) if not np.array_equal(*pair)]
