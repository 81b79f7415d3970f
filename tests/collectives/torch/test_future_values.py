"""PyTorch finds the same tensors in a future's value, with or without pickling it."""

import pytest

torch = pytest.importorskip("torch")

from collectives.torch.future_values import spare_futures_the_pickling  # noqa: E402


def test_only_a_list_of_one_tensor_is_spared(monkeypatch):
    spare_futures_the_pickling()
    a, b, extract = torch.ones(1), torch.ones(2), torch._jit_internal._extract_tensors
    for value, tensors in ([a, b], [a, b]), ([{"in": [b]}], [b]), (a, [a]), ([1], []):
        assert list(map(id, extract(value))) == list(map(id, tensors))
    monkeypatch.delattr(torch._jit_internal, "_TensorExtractor")
    assert extract([a])[0] is a
