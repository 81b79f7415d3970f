"""Pretrained models for the tests of the examples."""

import importlib.util

import pytest


def pretrained_folder(model, *packages):
    """Download `model`. Skip the test if that fails, or if a package that it needs is missing."""
    for package in ("torch", "transformers", *packages):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the pretrained model {model} cannot be downloaded: {error}")
