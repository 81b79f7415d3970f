"""Seeded random programs, rich in what the passes and the lowering look for.

All values are int32, so any order of summing gives the same bits.
"""

import math
import random

import numpy as np

import collectives as cc
from collectives import ops


def random_program(seed, ranks, length=10):
    """A program, and each rank's arguments."""
    rng = np.random.default_rng(seed)
    shapes = [(2 * ranks, 3), (2, ranks), (2 * ranks, 3), ()]
    arguments = [[rng.integers(-5, 9, s, np.int32) for s in shapes] for _ in range(ranks)]

    def body(*arrays):
        *values, offset = arrays
        maker = _Maker(random.Random(seed), ranks, values, [offset], depth=0)
        maker.extend(length)
        return [*maker.values[-3:], *maker.rng.choices(maker.values, k=2)]

    return cc.trace(body, *arguments[0], ranks=ranks), arguments


class _Maker:
    def __init__(self, rng, ranks, values, scalars, depth):
        self.rng, self.ranks, self.depth = rng, ranks, depth
        self.values, self.scalars = list(values), list(scalars)

    def extend(self, count):
        makers = [self.arithmetic, self.rearranged, self.sliced, self.collective, self.updated]
        makers += [self.gathered_slice, self.reduced_slice] * 2 + [self.loop] * (2 - self.depth)
        for _ in range(count):
            value = self.rng.choice(makers)(self.rng.choice(self.values[-4:]))
            if 0 < value.size < 400:
                self.values.append(value)

    def like(self, x):
        return self.rng.choice([y for y in (*self.values, x) if y.shape == x.shape])

    def groups(self):
        ids = self.rng.sample(range(self.ranks), self.ranks) if self.rng.random() < 0.3 else None
        size = self.rng.choice([n for n in range(2, self.ranks + 1) if self.ranks % n == 0])
        return np.reshape(ids or range(self.ranks), (-1, size)).tolist()

    def offset(self, extent, size):
        rng, rank = self.rng, ops.partition_id()
        tables = [[rng.randint(-2, extent + 2) for _ in range(self.ranks)]]
        tables.append([size * r for r in rng.sample(range(self.ranks), self.ranks)])
        choices = [rank * size, (rank + 1) % self.ranks * size, rank % 2 * size, rank * size - 1]
        choices += [ops.constant(table)[rank] for table in tables]
        return rng.choice([*choices, rng.randint(-1, extent), rng.choice(self.scalars) * size])

    def sliced(self, x, axis=None, parts=1):
        axis = self.rng.randrange(x.ndim) if axis is None else axis
        sizes = [self.rng.randint(1, n) if self.rng.random() < 0.15 else n for n in x.shape]
        whole = x.shape[axis]
        sizes[axis] = self.rng.choice([max(whole // parts, 1)] * 2 + [self.rng.randint(1, whole)])
        return ops.dynamic_slice(x, list(map(self.offset, x.shape, sizes)), sizes)

    def arithmetic(self, x):
        y, scalar = self.like(x), self.rng.choice(self.scalars)
        return self.rng.choice(
            [x + y, x * 3 - y, ops.where(x > y, x, -y), x + scalar, x.sum(0) + x]
        )

    def rearranged(self, x):
        rows = self.rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        widths = [(self.rng.randint(-(n > 1), 3), self.rng.choice([0, 1, 9])) for n in x.shape]
        padded = ops.pad(x, widths, self.rng.choice([0, 7]))
        return self.rng.choice([x.T, x.reshape(rows, -1), x.reshape(-1), x[None], padded, padded])

    def detour(self, x):
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            x = self.rng.choice([self.rearranged, self.arithmetic])(x)
        return x

    def gathered_slice(self, x):
        axis, groups = self.rng.randrange(x.ndim), self.groups()
        whole = self.detour(ops.all_gather(x, axis=axis, groups=groups))
        piece = self.sliced(whole, min(axis, whole.ndim - 1), len(groups[0]))
        return piece if self.rng.random() < 0.8 else piece + self.sliced(whole).sum()

    def reduced_slice(self, x):
        groups, op = self.groups(), self.rng.choice(["sum", "max"])
        return self.sliced(
            self.detour(ops.all_reduce(x, op=op, groups=groups)), None, len(groups[0])
        )

    def shape_keeping_collective(self, x):
        sources, targets = (self.rng.sample(range(self.ranks), self.ranks) for _ in range(2))
        pairs = list(zip(sources, targets, strict=True))[self.rng.randrange(2) :]
        some = self.groups()[: self.rng.randint(1, 2)]
        moved = [ops.permute(x, pairs=pairs), ops.broadcast(x, root=1, groups=some)]
        return self.rng.choice([ops.all_reduce(x, groups=self.groups()), *moved])

    def collective(self, x):
        groups, axis = self.groups(), self.rng.randrange(x.ndim)
        if x.shape[axis] % len(groups[0]):
            return self.shape_keeping_collective(x)
        other = self.rng.randrange(x.ndim)
        exchanged = ops.all_to_all(x, split_axis=axis, concat_axis=other, groups=groups)
        return self.rng.choice([exchanged, ops.reduce_scatter(x, axis=axis, groups=groups)])

    def updated(self, x):
        piece = self.sliced(self.like(x))
        through = self.rng.choice([self.shape_keeping_collective, self.arithmetic, lambda y: y])
        update = through(self.rng.choice([piece, piece.reshape(-1)])).reshape(piece.shape)
        return ops.dynamic_update_slice(x, update, list(map(self.offset, x.shape, piece.shape)))

    def loop(self, x):
        def body(i, state):
            *arrays, cursor = state
            scalars = [*self.scalars, i, i, cursor]
            inner = _Maker(self.rng, self.ranks, self.values[-2:] + arrays, scalars, self.depth + 1)
            inner.extend(2)
            first, second = inner.updated(arrays[0]), inner.like(arrays[1])
            following = self.rng.choice([(first, second), (second, first), arrays[::-1]])
            step = self.rng.choice([1, ops.partition_id(), math.prod(x.shape), first.max()])
            return *following, (cursor + step) % 3

        upper = self.rng.choice([0, 2, 3, ops.all_reduce(self.scalars[0], op="max") % 3])
        first, second, cursor = ops.fori_loop(0, upper, body, (x, self.like(x), np.int32(1)))
        self.values.append(second)
        self.scalars.append(cursor)
        return first
