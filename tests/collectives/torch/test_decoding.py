"""The Llama example, which checks its own tokens and logits."""

import re
import runpy

import pytest

import collectives as cc
from tests.support.jobs import ROOT, run_cli, run_job
from tests.support.pretrained import pretrained_folder

torch = pytest.importorskip("torch")

SCRIPT = ROOT / "examples" / "decode_llama.py"
ON_CPUS = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def decode(ranks, *flags, env=None):
    return run_cli("run", "-n", ranks, SCRIPT, *flags, env=env, timeout=180).check().stdout


def timed_ways(output):
    return re.findall(r"^  (\S.*?) +[\d.]+ +[\d.]+ to ", output, re.MULTILINE)


def test_smollm2_on_three_ranks_gives_the_tokens_of_one_process():
    folder = pretrained_folder("HuggingFaceTB/SmolLM2-135M")
    env = ON_CPUS | {"PRELOAD": "transformers.models.llama.modeling_llama"}
    flags = "--model", folder, "--tokens", 12
    output = run_job(SCRIPT, 3, *flags, launcher="bare", env=env, timeout=180).check().stdout
    assert "3 host ranks give the 12 tokens of one process" in output


def test_the_fused_call_agrees_with_gloo_on_random_weights():
    sizes = "--width", 128, "--layers", 2, "--batch", 3, "--tokens", 2
    output = decode(2, "--random", *sizes, env=ON_CPUS)
    assert timed_ways(output) == ["fused call", "PyTorch on Gloo"]


@pytest.mark.gpu
def test_the_fused_call_agrees_with_symmetric_memory_in_graphs():
    output = decode(2, "--random", "--layers", 2)
    assert "one CUDA graph" in output
    assert timed_ways(output) == ["fused call", "PyTorch one-shot", "PyTorch two-shot"]


@pytest.mark.gpu
def test_a_graph_gives_the_tokens_of_one_process(tmp_path):
    """With a small model that is made here, since a cluster may be offline."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1")
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **counts, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    output = decode(2, "--model", tmp_path, "--prompt", "w7")
    assert re.search(r"2 cuda ranks give the \d\d tokens of one process", output)


def test_ranks_that_do_not_divide_the_heads_are_refused():
    llama = runpy.run_path(str(SCRIPT.with_name("llama.py")))
    whole = llama["Checkpoint"]({}, 1, kv_heads=3, eps=1e-5, rotary_frequencies=torch.ones(2))

    def build(world):
        with pytest.raises(ValueError, match=r"3 key-value heads .* among 2 ranks; .* \[1, 3\]"):
            llama["Llama"](whole, world, torch.device("cpu"), batch=1, capacity=1)

    cc.simulate(build, 2)
