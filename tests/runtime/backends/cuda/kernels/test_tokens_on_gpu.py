"""Expert dispatch and combine in graphs, at a model's size, and when they fail."""

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.launch_dimensions import kernel_obstacle
from tests.support.experts import Layer, options
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.gpu import cupy_of, own_stream, second_world
from tests.support.trials import download, overwrite, upload

pytestmark = pytest.mark.parametrize("algorithm", ["token-push", "token-post", "token-direct"])


def cupy_on_one_host(world):
    if world.backend == "cuda" and kernel_obstacle(world.members, world.topology):
        pytest.skip("needs the cuda back end on one host")
    return cupy_of(world)


@pytest.mark.ranks(2, 3, 4, 8)
@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_a_graph_follows_new_routings(world, algorithm, layout):
    cupy = cupy_on_one_host(world)
    most, me = 150 if algorithm == "token-direct" else 30, world.rank
    given = options(world.size, 8, max_tokens=most, hidden=4096, layout=layout)
    tokens = [most - rank for rank in range(world.size)]
    layers = [Layer(world.size, given, seed, tokens=tokens) for seed in range(2)]
    with world.moe_all_to_all(**given, algorithm=algorithm) as moe, own_stream(cupy) as stream:
        inputs = [upload(world, array) for array in layers[1].inputs[me]]
        results = upload(world, np.zeros(*moe._experts.results))
        out = cupy.empty_like(inputs[0])
        stream.begin_capture()  # with no warm-up
        got = moe.dispatch(*inputs)
        moe.combine(results, got, out)
        graph = stream.end_capture()
        for layer in layers:
            for array, values in zip(inputs, layer.inputs[me], strict=True):
                overwrite(array, values)
            overwrite(results, layer.results_of(me, len(results)))
            graph.launch(stream)
            assert not layer.wrong_in(got, me)
            assert download(out).tobytes() == layer.combined(me).tobytes()


@pytest.mark.ranks(3)
def test_a_graph_can_be_the_first_to_need_a_kernel(world, algorithm):
    """Those for scales, and for arrays that are not aligned."""
    cupy, me = cupy_on_one_host(world), world.rank
    layer = Layer(3, options(3, hidden=48), 0, tokens=[9] * 3, scales=(4,))
    with (
        world.moe_all_to_all(**layer.options, algorithm=algorithm) as moe,
        own_stream(cupy) as stream,
    ):
        inputs = [upload(world, array) for array in layer.inputs[me]]
        results = upload(world, layer.results_of(me, 27))
        out = cupy.empty(9 * 48 + 1, results.dtype)[1:].reshape(9, 48)
        stream.begin_capture()
        got = moe.dispatch(*inputs)
        moe.combine(results, got, out)
        (graph := stream.end_capture()).launch(stream)
        assert not layer.wrong_in(got, me)
        assert download(out).tobytes() == layer.combined(me).tobytes()
        del graph


@pytest.mark.ranks(3)
def test_pytorch_captures_the_first_calls_on_its_tensors(world, algorithm):
    cupy, torch = cupy_on_one_host(world), pytest.importorskip("torch")
    with torch.device("cuda", cupy.cuda.Device().id):
        x, ids, weights = torch.ones(9, 24), torch.zeros(9, 4, dtype=int), torch.ones(9, 4)
    given = options(3, dtype="float32", layout="expert")
    with world.moe_all_to_all(**given, algorithm=algorithm) as moe:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = moe.dispatch(x, ids, weights)
            y = moe.combine(2 * got.tokens, got)
        for seed in range(2):
            ids.copy_(torch.randint(-1, 9, (9, 4), generator=torch.manual_seed(seed + world.rank)))
            graph.replay()
            assert (y == 2 * (ids >= 0).sum(1, keepdim=True)).all()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fault", ["id", "late", "other buffers"])
def test_a_fault_is_named(world, algorithm, fault):
    cupy_on_one_host(world)
    layer, me = Layer(3, options(3), 0, tokens=[9] * 3), world.rank
    layer.inputs[1][1][5, 2] = 9 if fault == "id" else 0
    inputs = [upload(world, array) for array in layer.inputs[me]]

    def run():
        if not (fault == "late" and me == 1):
            (other if fault == "other buffers" and me == 1 else moe).dispatch(*inputs)
        wait_for_failure(doomed)
        doomed.synchronize()

    with second_world(world) as doomed:
        moe, other = (doomed.moe_all_to_all(**options(3), algorithm=algorithm) for _ in range(2))
        doomed.timeout = 1 if fault == "late" else 10
        error = error_from(run)
    if fault == "id":
        assert "token 5 of rank 1 names expert 9" in str(error)
    elif fault == "late":
        assert error.missing_ranks == (1,)
    else:
        assert isinstance(error, cc.MismatchError)
