"""JAX functions of many kinds. They are handed JAX's modules, so listing them needs no JAX."""

ALL = ("x", "y")
RING = [(rank, (rank + 1) % 4) for rank in range(4)]
#: name: (function of one rank's arrays, each array's (dtype, *shape))
PER_RANK = {}
#: name: (function of whole arrays, each array's (shape, sharding)); XLA places the collectives
AUTOMATIC = {}


def per_rank(*types):
    return lambda fn: PER_RANK.setdefault(fn.__name__, (fn, types))


def automatic(*types):
    return lambda fn: AUTOMATIC.setdefault(fn.__name__, (fn, types))


def gathered(lax, x, axis=0):
    return lax.all_gather(x, ALL, axis=axis, tiled=True)


@per_rank(("float32", 3, 5), ("float32", 3, 5))
def float_functions(jnp, lax, a, b):
    unary = [jnp.sin, jnp.cos, jnp.tanh, jnp.expm1, jnp.cbrt, lax.erf, lax.logistic, jnp.sign]
    unary += [jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctan, jnp.rint, lax.round, jnp.isfinite]
    positive = [jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.arccosh, lambda x: x**b]
    small = [jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctanh]
    binary = [jnp.arctan2, lax.rem, jnp.floor_divide, jnp.copysign, jnp.hypot, jnp.logaddexp]
    results = [f(a) for f in unary] + [f(abs(a) + 1) for f in positive] + [f(a / 5) for f in small]
    return results + [f(a, b) for f in binary]


@per_rank(("bfloat16", 4, 20), ("int32", 6))
def bfloat16_updates_and_sums(jnp, lax, x, at):
    whole, at = jnp.round(x), at % 4  # sums of these are exact in any order
    return x.at[at].add(x[at] * 3.3), x.at[at].max(2), x.at[at].mul(1.1), jnp.cumsum(whole, 1)


@per_rank(("int32", 4, 6), ("int32", 4, 6), ("uint8", 4, 6))
def integer_corner_cases(jnp, lax, a, b, c):
    binary = [lax.div, lax.rem, jnp.mod, jnp.floor_divide, lax.shift_left, jnp.bitwise_xor]
    binary += [lax.shift_right_logical, lax.shift_right_arithmetic]
    large = a * 2**28
    results = [f(x, b) for f in binary for x in (a, large)] + [f(c, c[::-1]) for f in binary]
    return *results, lax.population_count(a), lax.clz(b), jnp.sign(a), ~c, abs(a) ** 3


@per_rank(("float32", 2, 8))
def conversions(jnp, lax, x):
    wild = (x * 1e9).at[0, 0].set(jnp.nan).at[0, 1].set(-jnp.inf)
    words = lax.bitcast_convert_type(x, jnp.uint32)
    halves = lax.bitcast_convert_type(x, jnp.uint16)
    narrowed = [
        (x * 37.3).astype(t) for t in (jnp.int8, jnp.uint8, jnp.bfloat16, jnp.float16, bool)
    ]
    rounded = lax.reduce_precision(x / 3, 8, 7), lax.reduce_precision(x / 3e4, 5, 10) * 3e4
    fp8 = x.astype(jnp.float8_e4m3fn).astype(jnp.float32)
    whole = lax.bitcast_convert_type(halves + 1, jnp.int32)
    return (
        wild.astype(jnp.int32),
        wild.astype(jnp.uint32),
        words,
        halves,
        whole,
        fp8,
        narrowed,
        rounded,
    )


@per_rank(("float32", 2, 4), ("float32", 2, 4))
def complex_numbers(jnp, lax, a, b):
    z = lax.psum(lax.complex(a, b), "x")
    return z * z.conj() + (1 + 2j), abs(z), z.imag, jnp.exp(z / 4), z @ z.T


@per_rank(("float32", 4, 6))
def movement(jnp, lax, x):
    padded = lax.pad(x, 1.5, [(1, -2, 1), (-3, 2, 2)])
    blocks = x.reshape(2, 2, 3, 2).transpose(2, 0, 3, 1).reshape(6, 4)
    mirrored = jnp.pad(x, 2, mode="reflect")
    return padded, blocks, x[::-1, 1::2], jnp.roll(x, 2, 1), jnp.tril(x), jnp.tile(x, 2), mirrored


@per_rank(("float32", 3, 70), ("int32", 5, 4))
def reductions(jnp, lax, x, n):
    scans = jnp.cumsum(x, 1), lax.cummax(n, 0), jnp.cumprod(n, 1), lax.cummin(x, 1, reverse=True)
    extremes = jnp.argmax(x, 1), jnp.argmin(n), (n > 0).any(0), jnp.bitwise_xor.reduce(n)
    custom = lax.reduce(x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), (1,))
    return scans, extremes, custom, x.var(1), n.prod(0), x.sum()


@per_rank(("float32", 6, 7))
def windows(jnp, lax, x):
    pooled = lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (2, 2), "SAME")
    dilated = lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 3), [(1, 0), (2, 1)], (2, 1), (1, 2))
    return pooled, dilated, lax.reduce_window(x, 0.0, lax.add, (3, 7), (3, 7), "VALID")


@per_rank(("float32", 2, 3, 4), ("float32", 4, 2, 5), ("int8", 3, 4), ("bfloat16", 4, 4))
def products(jnp, lax, a, b, n, h):
    widened = lax.dot(n, n.T, preferred_element_type=jnp.int32)
    batched, double = jnp.einsum("bik,kbj->jbi", a, b), jnp.einsum("bik,kbj->ij", a, b)
    return batched, double, widened, h @ h, jnp.outer(a[0, 0], b[0, 0]), a[0] @ a[1, 0]


@per_rank(("float32", 6, 4), ("int32", 5))
def indexing(jnp, lax, x, at):
    rows = x[at % 6], jnp.take(x, at, 1, mode="clip"), jnp.take_along_axis(x, at[None, :4] % 6, 0)
    windows = x.at[at].get(mode="fill", fill_value=7), x[at % 6, at % 4]
    unique = (jnp.arange(3) * 2 + at[0]) % 6
    updated = (
        x.at[at].add(1.0),
        x.at[unique].set(x[:3]),
        x.at[at, 1].max(0.5),
        jnp.bincount(at, length=4),
    )
    return rows, windows, updated


@per_rank(("float32", 3, 11))
def sorting(jnp, lax, x):
    return (
        jnp.sort(x, 1),
        jnp.argsort(jnp.floor(x), 0),
        lax.top_k(jnp.floor(x), 3),
        jnp.median(x, 1),
    )


@per_rank(("float32", 4))
def random_bits(jnp, lax, x):
    from jax import random

    return x + random.uniform(random.fold_in(random.key(1), lax.axis_index(ALL)), x.shape)


@per_rank(("float32", 2, 3), ("int32", 1))
def branches(jnp, lax, x, n):
    by_rank = lax.cond(lax.axis_index("x") == 0, lambda: lax.psum(x, "y"), lambda: -x)
    by_data = lax.switch(
        n[0], [lambda v: (v, v + 1), lambda v: (v * 2, x), lambda v: (x, x)], x * x
    )
    return by_rank, by_data


@per_rank(("float32", 3))
def loop_until_converged(jnp, lax, x):
    def goes_on(state):
        return lax.pmax(abs(state[0]).max(), ALL) > 0.1

    return lax.while_loop(goes_on, lambda s: (lax.ppermute(s[0], ALL, RING) / 2, s[1] + 1), (x, 0))


@per_rank(("float32", 6, 4), ("float32", 6, 4))
def nested_loops_that_swap(jnp, lax, a, b):
    def outer(i, state):
        def inner(j, pair):
            block = lax.psum(lax.dynamic_slice(pair[0], (2 * i, 2 * j), (2, 2)), "x")
            return lax.dynamic_update_slice(pair[1], block, (i + j, j)), pair[0]

        return lax.fori_loop(0, i + 1, inner, state)

    return lax.fori_loop(0, 3, outer, (a, b)), a


@per_rank(("float32", 2, 8), ("float32", 8, 4))
def ring_reduce_scatter_matmul(jnp, lax, x, w):
    def step(state, _):
        total, column = state
        total = lax.ppermute(total, ALL, RING) + x @ lax.dynamic_slice_in_dim(w, column, 1, 1)
        return (total, (column - 1) % 4), total

    return lax.scan(
        step, (jnp.zeros((2, 1)), (lax.axis_index(ALL) - 1) % 4), length=4, reverse=True
    )


@per_rank(("float32", 3, 2, 4))
def gather_and_slice_in_a_loop(jnp, lax, layers):
    start = (lax.axis_index(ALL) + 2) % 4 * 2

    def step(total, layer):
        return total + lax.dynamic_slice_in_dim(gathered(lax, layer), start, 2), None

    return lax.scan(step, layers[0], layers)[0]


@per_rank(("float32", 4, 3), ("bfloat16", 2, 6), ("float32", 5))
def gather_and_slice_through_other_ops(jnp, lax, x, h, v):
    rank, window = lax.axis_index(ALL), lax.dynamic_slice_in_dim
    halo = window(jnp.pad(gathered(lax, x), ((1, 1), (0, 0))), rank * 4, 6)
    columns = window(gathered(lax, h, 1).T, (3 - rank) * 6, 6)
    flat = window(lax.all_gather(v, ALL).reshape(-1), rank * 3 + 1, 7)
    stacked = lax.all_gather(x + 1, "y")[1 - lax.axis_index("y")]
    return halo, columns, flat, stacked, gathered(lax, v * 2)[3:8]


@per_rank(("float32", 8, 3), ("bfloat16", 2, 8), ("int32", 4, 2))
def reduce_and_slice_through_other_ops(jnp, lax, x, h, n):
    rank, window = lax.axis_index(ALL), lax.dynamic_slice_in_dim
    biased = window(lax.psum(x, ALL) + jnp.arange(8.0)[:, None], (3 - rank) * 2, 2)
    grid = lax.pmax(n, ALL).reshape(2, 2, 2)[lax.axis_index("x"), lax.axis_index("y")]
    return biased, window(lax.psum(h, "y"), lax.axis_index("y") * 4, 4, 1), grid


@per_rank(("float32", 4, 8), ("int32", 4, 2))
def exchanges(jnp, lax, x, n):
    tiled = [lax.all_to_all(x, ALL, s, c, tiled=True) for s in (0, 1) for c in (0, 1)]
    groups = [[3, 0], [1, 2]]
    scattered = lax.psum_scatter(x, ALL, scatter_dimension=1, axis_index_groups=groups, tiled=True)
    together = lax.psum((x, n, x[0, 0]), "x")
    return (
        tiled,
        lax.all_to_all(n, ALL, 0, 1),
        scattered,
        together,
        lax.optimization_barrier((x, n)),
    )


@automatic(((8, 6), ("x",)), ((6, 4), (None, "y")), ((4, 3), ("y",)), ((8,), ("x",)))
def training_step(jax, jnp, x, w1, w2, y):
    def loss(weights):
        logits = jax.nn.gelu(x @ weights[0] / 8, approximate=False) @ weights[1]
        labels = abs(y).astype(jnp.int32) % 3
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    return jax.value_and_grad(loss)((w1, w2))


@automatic(((2, 4, 8), ("x",)), ((8, 3, 2, 4), (None, None, "y")), ((2, 4, 8), ("y",)))
def attention_layer(jax, jnp, x, qkv, out):
    q, k, v = jnp.einsum("bsd,dthe->tbshe", jax.nn.standardize(x), qkv / 8)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return x + jnp.einsum("bshe,hed->bsd", attended, out)


@automatic(((12, 6), (ALL,)), ((8, 8), ("x", "y")))
def sharded_movement(jax, jnp, x, m):
    shifted = jnp.roll(x, 4, 0), x[1:] - x[:-1], x[::-1], jnp.pad(x, ((3, 1), (0, 0))), x[2:10:3]
    return shifted, m + m.T, m.reshape(4, 16), jnp.concatenate([m, m * 2]), jnp.diag(m)


@automatic(((16, 4), (ALL,)), ((6,), ()))
def sharded_scans_and_lookups(jax, jnp, table, at):
    rows = (abs(at) * 3).astype(jnp.int32)
    patched = jax.lax.dynamic_update_slice(table, table[:5] * 2, (rows[0], 0))
    return jnp.cumsum(table, 0), table.argmax(0), table[rows], table.at[rows].add(1), patched


@automatic(((3, 4, 4), (None, "x", "y")), ((4, 4), ("x",)))
def gradient_through_a_scan(jax, jnp, layers, x):
    def loss(layers):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w / 8), None), x, layers)[0].sum()

    return jax.grad(loss)(layers)


@per_rank(("float32", 2, 3, 100), ("float32", 100))
def norms_after_sums(jnp, lax, x, w):
    """XLA pads these rows, and reduces them in two stages."""
    summed = lax.psum(x, ALL) + x
    y = summed * lax.rsqrt(jnp.mean(summed**2, -1, keepdims=True) + 1e-6) * (1 + w)
    y = lax.psum(y, "x") + summed
    y = (y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5) * w + w
    y = lax.psum(y, "y") / 8
    y = jnp.exp(y - y.max(-1, keepdims=True))
    y = lax.pmax(y / y.sum(-1, keepdims=True), ALL)
    exact = lax.psum(jnp.where(y * lax.logistic(y) < 2, x, 0), ALL)
    scale = abs(exact).max(-1, keepdims=True) / 128
    return y, scale, jnp.clip(jnp.floor(exact * scale), -128, 127).astype(jnp.int8)


@automatic(((2, 3, 8), (None, None, ALL)), ((8, 64), (ALL,)), ((64,), ()))
def layer_with_a_norm(jax, jnp, x, weights, bias):
    return jax.nn.softmax(jax.nn.standardize(jax.nn.gelu(x @ weights + bias)))
