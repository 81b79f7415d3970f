"""Expert dispatch and combine in plain loops, on seeded random routings."""

import numpy as np

from collectives_runtime.ops.numerics import as_dtype
from tests.support.reference import random_bits
from tests.support.trials import download, overwrite, upload

#: Each draws a rank's ids from the generator, their shape and the number of experts.
ROUTINGS = {
    "random": lambda rng, shape, experts: rng.integers(-1, experts, shape),
    "sparse": lambda rng, shape, experts: rng.integers(-3 * experts, experts, shape).clip(-1),
    "all to the last expert": lambda rng, shape, experts: np.full(shape, experts - 1),
    "all to the last three": lambda rng, shape, experts: ~(np.indices(shape)[1] % 3) % experts,
}


def options(size, per_rank=3, **changes):
    """Those of `moe_all_to_all`."""
    usual = {"top_k": 4, "max_tokens": 9, "hidden": 24, "dtype": "bfloat16", "layout": "rank"}
    return {"num_experts": size * per_rank, **usual, **changes}


class Layer:
    """Every rank's inputs and experts' results, and what must come of them, bit for bit."""

    def __init__(self, size, options, seed, routing="random", tokens=None, scales=None):
        """`scales` is the shape of a token's."""
        rng, self.size, self.options = np.random.default_rng(seed), size, options
        self.dtype, most, hidden = as_dtype(options["dtype"]), *self._of("max_tokens hidden")
        self.per_rank = options["num_experts"] // size
        self.inputs = []
        for rank, count in enumerate(tokens or rng.choice([0, most, *range(most + 1)], size)):
            shape = count, options["top_k"]
            ids = ROUTINGS[routing](rng, shape, options["num_experts"])
            kind = self.dtype if scales is None else as_dtype("float8_e4m3fn")
            x = random_bits(rng, count * hidden, kind).reshape(count, hidden)
            inputs = [x, ids.astype(("int32", "int64")[rank % 2]), rng.random(shape, np.float32)]
            inputs += [] if scales is None else [rng.random((count, *scales), np.float32)]
            self.inputs.append(inputs)
        self.arrivals = [self._arrivals(rank) for rank in range(size)]
        self.results = [
            {key: rng.standard_normal(hidden).astype(self.dtype) for key in arrivals}
            for arrivals in self.arrivals
        ]

    def wrong_in(self, got, rank):
        """The names of the arrays that are wrong in a rank's `got`."""
        wrong, arrivals = set(), self.arrivals[rank]
        for name, index in ("tokens", 0), ("scales", 3), ("weights", 2):
            if index < len(self.inputs[0]) and not (name == "weights" and got.counts is not None):
                found = download(getattr(got, name))
                for (_, sender, token), row in arrivals.items():
                    if found[row].tobytes() != self.inputs[sender][index][token].tobytes():
                        wrong.add(name)
        if self.options["layout"] == "expert":
            counts, offsets = self._extents(rank)
            tables = {"counts": counts, "offsets": offsets}
        else:
            ids = np.full((self.size * self.options["max_tokens"], self.options["top_k"]), -1)
            for (_, sender, token), row in arrivals.items():
                ids[row] = [
                    e if e // self.per_rank == rank else -1 for e in self._ids(sender, token)
                ]
            tables = {"expert_ids": ids.tolist()}
        return wrong | {n for n, due in tables.items() if download(getattr(got, n)).tolist() != due}

    def results_of(self, rank, rows):
        """NaN wherever nothing came."""
        results = np.full((rows, self.options["hidden"]), np.nan, self.dtype)
        for key, row in self.arrivals[rank].items():
            results[row] = self.results[rank][key]
        return results

    def combined(self, rank):
        x, ids, weights, *_ = self.inputs[rank]
        totals = np.zeros(x.shape, np.float32)
        for token, owner in np.ndindex(len(x), self.size):
            part, results = np.zeros(x.shape[1], np.float32), self.results[owner]
            if (None, rank, token) in results:
                part += results[None, rank, token].astype(np.float32)
            for expert, weight in zip(ids[token], weights[token], strict=True):
                if (expert, rank, token) in results:
                    part += weight * results[expert, rank, token].astype(np.float32)
            totals[token] += part
        return totals.astype(self.dtype)

    def wrong_on(self, group, moe, *, in_place=False):
        """Make both calls."""
        got = moe.dispatch(*(upload(group, array) for array in self.inputs[group.rank]))
        wrong, results = (
            self.wrong_in(got, group.rank),
            self.results_of(group.rank, len(got.tokens)),
        )
        if in_place:
            overwrite(got.results, results)
        y = moe.combine(got.results if in_place else upload(group, results), got)
        return wrong | (
            {"y"} if download(y).tobytes() != self.combined(group.rank).tobytes() else set()
        )

    def _of(self, names):
        return [self.options[name] for name in names.split()]

    def _ids(self, sender, token):
        return self.inputs[sender][1][token].tolist()

    def _choosing(self, experts):
        """(sender, token), in order."""
        every = ((s, t) for s in range(self.size) for t in range(len(self.inputs[s][0])))
        return [pair for pair in every if set(experts) & set(self._ids(*pair))]

    def _experts(self, rank):
        return range(rank * self.per_rank, (rank + 1) * self.per_rank)

    def _extents(self, rank):
        counts, offsets = [len(self._choosing([e])) for e in self._experts(rank)], [0]
        for count in counts[:-1]:
            offsets.append(offsets[-1] + count + -count % self.options.get("align", 1))
        return counts, offsets

    def _arrivals(self, rank):
        """The row of each (expert, sender, token). In the layout "rank" the expert is None."""
        if self.options["layout"] == "rank":
            most, pairs = self.options["max_tokens"], self._choosing(self._experts(rank))
            return {(None, sender, token): sender * most + token for sender, token in pairs}
        return {
            (expert, *pair): row
            for expert, offset in zip(self._experts(rank), self._extents(rank)[1], strict=True)
            for row, pair in enumerate(self._choosing([expert]), offset)
        }
