"""A pipeline with one layer on each rank, on the one-forward-one-backward (1F1B) schedule.

Neighbours send to each other at the same moment, an activation up and a gradient down. A send
may wait for its recv, so blocking ones could deadlock. These are non-blocking.
"""

from collections import deque

import numpy as np

import collectives as cc

MICROBATCHES, SAMPLES, WIDTH = 8, 4, 16


def forward(xp, x, weight):
    return xp.tanh(x @ weight)


def backward(x, weight, y, y_gradient):
    """The gradients of `x` and of `weight`."""
    inner = y_gradient - y_gradient * y * y
    return inner @ weight.T, x.T @ inner


def schedule(stage, stages):
    """Enough forward passes to fill the later stages, and then one of each in turn."""
    ahead = min(stages - 1 - stage, MICROBATCHES)
    return "F" * ahead + "FB" * (MICROBATCHES - ahead) + "B" * ahead


def run_stage(world, weight, inputs, targets):
    """The gradient of half the squared error, for this rank's `weight`."""
    xp, stage = world.xp, world.rank
    is_first, is_last = stage == 0, stage == world.size - 1
    in_flight, total = deque(), xp.zeros(weight.shape, "float32")

    def receive(peer):
        return world.recv(xp.empty((SAMPLES, WIDTH), "float32"), peer)

    for step in schedule(stage, world.size):
        if step == "F":
            x = next(inputs) if is_first else receive(stage - 1)
            y = forward(xp, x, weight)
            in_flight.append((x, y))
            if not is_last:
                world.send(y, stage + 1, async_op=True)
        else:
            x, y = in_flight.popleft()
            y_gradient = y - next(targets) if is_last else receive(stage + 1)
            x_gradient, weight_gradient = backward(x, weight, y, y_gradient)
            total += weight_gradient
            if not is_first:
                world.send(x_gradient, stage - 1, async_op=True)
    world.synchronize()  # waits for the sends, whose handles we dropped
    return total


def on_one_process(weights, x, target):
    """The gradients of all the weights."""
    values, gradients = [x], []
    for weight in weights:
        values.append(forward(np, values[-1], weight))
    flowing = values[-1] - target
    for stage in reversed(range(len(weights))):
        flowing, gradient = backward(values[stage], weights[stage], values[stage + 1], flowing)
        gradients.insert(0, gradient)
    return gradients


def main(world):
    xp, rng = world.xp, np.random.default_rng(0)
    weights = 0.3 * rng.standard_normal((world.size, WIDTH, WIDTH), np.float32)
    batch = rng.standard_normal((2, MICROBATCHES * SAMPLES, WIDTH), np.float32)

    inputs, targets = (map(xp.asarray, np.split(data, MICROBATCHES)) for data in batch)
    gradient = run_stage(world, xp.asarray(weights[world.rank]), inputs, targets)

    expected = on_one_process(weights, *batch)[world.rank]
    np.testing.assert_allclose(gradient.tolist(), expected, rtol=1e-4, atol=1e-4)
    if world.rank == 0:
        print(
            f"{world.size} {world.backend} ranks reach the gradients of one process; "
            f"the first runs {schedule(0, world.size)}"
        )


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
