"""An all-reduce, a residual add and an RMSNorm in one call."""

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.ops.numerics import reduce_in_order
from tests.support.gpu import captured, cupy_of, on_one_host_and_apart, own_stream
from tests.support.trials import Trials, algorithms, download, overwrite, upload

pytestmark = pytest.mark.ranks(1, 2, 3, 4, 8)

#: Half of a last place, and a little for the float32 arithmetic before the rounding.
TOLERANCES = {"float16": 2**-11 * 1.01, "bfloat16": 2**-8 * 1.01, "float32": 1e-6, "float64": 1e-14}


def drawn(world, shape, dtype, weight_dtype=None, seed=0):
    """This rank's inputs, and the total. Sums are exact in any order, but not with the residual."""
    rng, own = np.random.default_rng(seed), np.random.default_rng([seed, world.rank + 1])
    terms = (rng.integers(-15, 16, (world.size, *shape)) / 8).astype(dtype)
    residual, weight = own.normal(size=shape), own.normal(size=shape[-1:])
    inputs = terms[world.rank], residual.astype(dtype), weight.astype(weight_dtype or dtype)
    return inputs, reduce_in_order(terms, "sum")


def check_results(check, results, inputs, total, label, eps=1e-6):
    normed, summed = map(download, results)
    check.compare(summed, total + inputs[1], f"{label}: summed")
    wide = summed.astype("f8")
    mean = (wide * wide).sum(-1, keepdims=True) / max(1, wide.shape[-1])
    wanted = wide / np.sqrt(mean + eps) * inputs[2].astype("f8")
    is_close = np.allclose(normed.astype("f8"), wanted, TOLERANCES[normed.dtype.name], 6e-8)
    check.expect(is_close and normed.dtype == total.dtype, f"{label}: normed")


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype"),
    [((2, 19, 4096), "bfloat16", None), ((301, 101), "float16", "float32"), ((9000,), "f4", None)],
)
def test_every_algorithm_gives_the_sum_and_its_norm(world, shape, dtype, weight_dtype):
    inputs, total = drawn(world, shape, dtype, weight_dtype)
    with Trials(world) as check:
        bits = set()
        for algorithm in algorithms(world, "all_reduce"):
            x, residual, weight = (upload(world, array) for array in inputs)
            new = world.all_reduce_rms_norm(x, residual, weight, algorithm=algorithm)
            check.expect(type(new) is tuple, "a pair")
            check_results(check, new, inputs, total, algorithm)
            out = x, residual
            given = world.all_reduce_rms_norm(*out, weight, out=out, algorithm=algorithm)
            check.expect(given is out, "it returns out")
            check_results(check, out, inputs, total, f"{algorithm}, in place")
            bits |= {download(new[0]).tobytes(), download(x).tobytes()}
        check.expect(len(bits) == 1, "all give the same bits")


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 40), "float64"), ((2, 40_001), "float32"), ((0, 8), "float32"), ((3, 0), "float32")],
)
def test_other_types_and_sizes(world, shape, dtype):
    inputs, total = drawn(world, shape, dtype)
    with Trials(world) as check:
        results = world.all_reduce_rms_norm(*(upload(world, a) for a in inputs), eps=0.5)
        check_results(check, results, inputs, total, "auto", eps=0.5)


@pytest.mark.ranks(2, 4)
def test_a_row_has_the_same_bits_among_any_number_of_rows_on_any_back_end(world):
    """The sizes take every protocol, with several rounds, and the input is mapped or not."""
    most = 1100 if world.backend == "cuda" else 70
    inputs, total = drawn(world, (most, 4096), "bfloat16")
    x, residual, weight = (upload(world, array) for array in inputs)
    mapped = world.empty(x.shape, x.dtype)
    overwrite(mapped, inputs[0])
    (wanted,) = cc.simulate(lambda alone: alone.all_reduce_rms_norm(total, *inputs[1:])[0], 1)
    with Trials(world) as check:
        for rows in (1, 7, 65, most):
            for source in (x, mapped):
                normed, _ = world.all_reduce_rms_norm(source[:rows], residual[:rows], weight)
                check.compare(download(normed), wanted[:rows], f"{rows} rows")
    world.free(mapped)


@pytest.mark.ranks(4)
def test_any_layout_and_overlap_on_one_host_and_across_hosts(world):
    inputs, total = drawn(world, (6, 4096), "bfloat16")
    for group in on_one_host_and_apart(world):
        with Trials(group) as check:
            x = upload(group, np.repeat(inputs[0], 2, axis=1))[:, ::2]
            shifted = upload(group, np.append(inputs[1][0, :1], inputs[1]))[1:].reshape(6, -1)
            other, weight = upload(group, inputs[1]), upload(group, inputs[2])
            out = shifted, other  # normed lands on the residual
            work = group.all_reduce_rms_norm(x, shifted, weight, out=out, async_op=True)
            check_results(check, work.wait(), inputs, total, "strided, and off a boundary")
            x, residual = upload(group, inputs[0]), upload(group, inputs[1])
            group.all_reduce_rms_norm(x, residual, weight, out=(shifted, x))
            check_results(check, (shifted, x), inputs, total, "summed lands on x")


@pytest.mark.ranks(2)
def test_a_graph_replays_it_on_new_values(world):
    cupy = cupy_of(world)
    with own_stream(cupy) as stream, Trials(world) as check:
        for algorithm in algorithms(world, "all_reduce"):
            arrays = [upload(world, a) for a in drawn(world, (3, 4096), "bfloat16")[0]]
            out = cupy.ndarray(arrays[0].shape, arrays[0].dtype), arrays[1]

            def work(arrays=arrays, out=out, algorithm=algorithm):
                world.all_reduce_rms_norm(*arrays, out=out, algorithm=algorithm)

            graph = captured(stream, work)
            for seed in range(1, 4):
                inputs, total = drawn(world, (3, 4096), "bfloat16", seed=seed)
                for array, values in zip(arrays, inputs, strict=True):
                    overwrite(array, values)
                graph.launch(stream)
                check_results(check, out, inputs, total, f"{algorithm}, replay {seed}")
            del graph


@pytest.mark.ranks(2)
def test_bad_input_is_refused_before_anything_is_sent(world):
    def ones(shape, dtype="float32"):
        return upload(world, np.ones(shape, dtype))

    x, weight = ones((2, 8)), ones(8)
    for arrays, options, message in [
        ((ones((2, 8), "int32"),) * 2 + (weight,), {}, "x is int32; convert it"),
        ((ones(()), ones(()), ones(())), {}, "no axis to normalise"),
        ((x, ones((2, 8), "float16"), weight), {}, r"residual is float16\[2,8\], but x is"),
        ((x, None, weight), {}, "residual"),
        ((x, x, ones((1, 8))), {}, r"give it the shape \(8,\)"),
        ((x, x, ones(8, "int8")), {}, "weight is int8"),
        *[((x, x, weight), {"eps": eps}, "eps must be") for eps in (-1, np.nan, "1e-6", True, [])],
        ((x, x, weight), {"out": x}, "out must be a list of 2"),
        ((x, x, weight), {"out": (x, x)}, "shares memory"),
        ((x, x, weight), {"out": (x, weight)}, r"out\[1\] is float32\[8\]"),
        ((x, x, weight), {"algorithm": "unchecked"}, "algorithm"),
    ]:
        with pytest.raises(cc.ArgumentError, match=message):
            world.all_reduce_rms_norm(*arrays, **options)
    assert download(world.all_reduce_rms_norm(x, x, weight)[1]).tolist() == [[3] * 8] * 2
