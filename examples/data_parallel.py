"""Train a small network on a batch that is spread over the ranks.

Averaging the gradients at each step gives the weights that one process reaches on the whole batch.
"""

import numpy as np

import collectives as cc

SAMPLES_PER_RANK, FEATURES, HIDDEN, STEPS, RATE = 32, 8, 16, 40, 0.1


def initial_weights(seed):
    rng = np.random.default_rng(seed)
    shapes = (FEATURES, HIDDEN), (HIDDEN, 1)
    return [0.3 * rng.standard_normal(shape, np.float32) for shape in shapes]


def gradients(xp, weights, x, y):
    """Of half the mean squared error of tanh(x @ first) @ second."""
    first, second = weights
    hidden = xp.tanh(x @ first)
    error = (hidden @ second - y) * (1 / len(x))
    return x.T @ (error @ second.T * (1 - hidden * hidden)), hidden.T @ error


def loss(weights, x, y):
    return np.mean((np.tanh(x @ weights[0]) @ weights[1] - y) ** 2) / 2


def main(world):
    xp = world.xp
    x = np.random.default_rng(0).standard_normal((world.size * SAMPLES_PER_RANK, FEATURES), "f4")
    y = np.sin(x[:, :1]) - x[:, 1:2]
    my_x, my_y = (xp.asarray(np.split(data, world.size)[world.rank]) for data in (x, y))

    weights = [world.broadcast(xp.asarray(w), root=0) for w in initial_weights(seed=world.rank)]
    for _ in range(STEPS):
        for weight, gradient in zip(weights, gradients(xp, weights, my_x, my_y), strict=True):
            weight -= RATE * world.all_reduce(gradient, op="avg", out=gradient)

    alone = initial_weights(seed=0)
    before = loss(alone, x, y)
    for _ in range(STEPS):
        for weight, gradient in zip(alone, gradients(np, alone, x, y), strict=True):
            weight -= RATE * gradient
    for ours, wanted in zip(weights, alone, strict=True):
        np.testing.assert_allclose(ours.tolist(), wanted, atol=1e-5)
    if world.rank == 0:
        print(
            f"{world.size} {world.backend} ranks reach the weights of one process; "
            f"the loss falls from {before:.3f} to {loss(alone, x, y):.3f}"
        )


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
