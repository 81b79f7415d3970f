"""Greedy decoding in tensor parallel, with one fused call after attention and one after the MLP.

    collectives run -n 3 examples/decode_llama.py            # the tokens of one process
    collectives run -n 2 examples/decode_llama.py --random   # the time for a token, beside PyTorch

The model is Hugging Face's: https://huggingface.co/HuggingFaceTB/SmolLM2-135M (Apache 2.0).
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from llama import Checkpoint, Ending, Llama
from torch import Tensor
from torch.nn import functional

import collectives as cc
import collectives.torch as cct

Step = Callable[[], None]

FUSED = "fused call"
ROUNDS, CHECKED_TOKENS = 15, 8
TOLERANCE = 0.1  # rounding in bfloat16 moves the logits by a few percent


# Two ways to end a block.


def fused_ending(model: Llama, world: cc.Group) -> Ending:
    def end(x: Tensor, matrix: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return cct.all_reduce_rms_norm(x @ matrix.T, world, residual, weight, eps=model.eps)

    return end


def plain_ending(model: Llama, buffer: Tensor, all_reduce: Callable[[Tensor], Tensor]) -> Ending:
    def end(x: Tensor, matrix: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        summed = all_reduce(torch.mm(x, matrix.T, out=buffer)) + residual
        return functional.rms_norm(summed, weight.shape, weight, model.eps), summed

    return end


def pytorch_endings(model: Llama, world: cc.Group) -> dict[str, Ending]:
    """On GPUs, the kernels that read the product where it lies, in symmetric memory."""
    like = model.embedding[model.tokens]
    if world.backend != "cuda":

        def on_gloo(x: Tensor) -> Tensor:
            dist.all_reduce(x)
            return x

        return {"PyTorch on Gloo": plain_ending(model, like, on_gloo)}

    if len(set(world.hosts)) > 1 or world.topology.ranks_per_gpu > 4:  # they hang with 8 on one
        raise ValueError("PyTorch's kernels need one host, and at most 4 ranks on a GPU")
    if world.topology.ranks_per_gpu > 1:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    from torch.distributed import _symmetric_memory as symmetric

    kernels, name = torch.ops.symm_mem, dist.group.WORLD.group_name
    buffer = symmetric.empty(*like.shape, dtype=like.dtype, device=like.device)
    symmetric.rendezvous(buffer, name)
    all_reduces = {
        "PyTorch one-shot": lambda x: kernels.one_shot_all_reduce_out(x, "sum", name, like),
        "PyTorch two-shot": lambda x: kernels.two_shot_all_reduce_(x, "sum", name),
    }
    return {way: plain_ending(model, buffer, call) for way, call in all_reduces.items()}


# Decoding.


def meet(world: cc.Group) -> None:
    """Wait until no rank has work left on its GPU."""
    if world.backend == "cuda":
        torch.cuda.synchronize()
    world.barrier()


def make_step(model: Llama, world: cc.Group, end: Ending) -> Step:
    """On a GPU, the replay of one graph."""
    if world.backend != "cuda":
        return partial(model.step, end)

    # Loading a kernel can wait for a peer's that spins, so most are loaded with no peer involved.
    alone = plain_ending(model, model.embedding[model.tokens], lambda x: x)
    for ending in alone, end:
        model.position.zero_()
        model.step(ending)
        meet(world)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        model.step(end)
    meet(world)
    return graph.replay


def feed(model: Llama, step: Step, prompt: Tensor) -> None:
    """Start afresh, and read a prompt that has a row for each sequence."""
    model.position.zero_()
    for tokens in prompt.T:
        model.tokens.copy_(tokens)
        step()


def continuation(model: Llama, step: Step, prompt: Tensor, stops: list[int]) -> Iterator[int]:
    feed(model, step, prompt)
    while True:
        yield (token := int(model.tokens))
        if token in stops:
            return
        step()


# A real model, against one process.


def decode_pretrained(world: cc.Group, device: torch.device, options: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    if world.rank:
        logging.disable_progress_bar()
    # In float32, where the order of a sum is unlikely to change which token is the likeliest.
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    config = reference.config
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        raise ValueError(f"{options.model} is not a Llama without biases; try SmolLM2")
    whole = Checkpoint(
        reference.state_dict(),
        config.num_hidden_layers,
        config.num_key_value_heads,
        config.rms_norm_eps,
        reference.model.rotary_emb.inv_freq,
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    if not (length := prompt.numel()):
        raise ValueError("the prompt has no tokens; give --prompt some text")

    model = Llama(whole, world, device, batch=1, capacity=length + options.tokens)
    step = make_step(model, world, fused_ending(model, world))
    stops = [tokenizer.eos_token_id]
    tokens = list(islice(continuation(model, step, prompt, stops), options.tokens))

    if world.rank == 0:
        print(options.prompt + tokenizer.decode(tokens))
        expected = reference.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=options.tokens,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )[0, length:].tolist()
        assert tokens == expected, f"one process gives {tokenizer.decode(expected)!r}"
        print(f"{world.size} {world.backend} ranks give the {len(tokens)} tokens of one process")


# Random weights, against PyTorch's all-reduce and norm.


def random_checkpoint(width: int, layers: int, device: torch.device) -> Checkpoint:
    """At width 4096 the layers are those of Llama 3 8B. Every rank draws the same weights."""
    if width % 64:
        raise ValueError(f"32 heads of an even width cannot make {width}; use a multiple of 64")
    head, hidden, vocabulary = width // 32, width * 7 // 2, width * 2
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int, mean: float = 0) -> Tensor:
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return empty.normal_(mean, shape[-1] ** -0.5, generator=generator)

    weights = {
        "model.embed_tokens.weight": draw(vocabulary, width),
        "model.norm.weight": draw(width, mean=1),
        "lm_head.weight": draw(vocabulary, width),
    }
    for index in range(layers):
        layer = {
            "input_layernorm": draw(width, mean=1),
            "self_attn.q_proj": draw(width, width),
            "self_attn.k_proj": draw(8 * head, width),
            "self_attn.v_proj": draw(8 * head, width),
            "self_attn.o_proj": draw(width, width),
            "post_attention_layernorm": draw(width, mean=1),
            "mlp.gate_proj": draw(hidden, width),
            "mlp.up_proj": draw(hidden, width),
            "mlp.down_proj": draw(width, hidden),
        }
        weights |= {f"model.layers.{index}.{name}.weight": w for name, w in layer.items()}
    frequencies = 500_000 ** (-torch.arange(0, head, 2) / head)
    return Checkpoint(weights, layers, kv_heads=8, eps=1e-5, rotary_frequencies=frequencies)


def disagreement(model: Llama, world: cc.Group, steps: dict[str, Step]) -> float:
    """How far any way's logits are from the fused call's, relative to their size.

    Tokens would not do: random weights give near ties, which rounding decides."""
    shape, generator = (len(model.tokens), CHECKED_TOKENS), torch.Generator().manual_seed(0)
    prompt = torch.randint(len(model.embedding), shape, generator=generator)
    logits = {}
    for way, step in steps.items():
        feed(model, step, prompt)
        logits[way] = model.logits.cpu().double()
        meet(world)
    distances = (torch.stack(list(logits.values())) - logits[FUSED]).norm(dim=-1)
    return world.all_reduce(float((distances / logits[FUSED].norm(dim=-1)).max()), op="max")


def seconds_for_a_token(model: Llama, world: cc.Group, step: Step, count: int) -> float:
    model.position.zero_()
    meet(world)
    start = time.perf_counter()
    for _ in range(count):
        step()
    model.tokens.cpu()  # which waits for the last one
    return world.all_reduce((time.perf_counter() - start) / count, op="max")


def time_random(world: cc.Group, device: torch.device, options: argparse.Namespace) -> None:
    if world.size == 1:
        raise ValueError("one rank has no all-reduce to time; start with `collectives run -n 2`")
    whole = random_checkpoint(options.width, options.layers, device)
    model = Llama(whole, world, device, options.batch, max(options.tokens, CHECKED_TOKENS))
    del whole
    dist.init_process_group("gloo")  # symmetric memory too is set up through its store
    endings = {FUSED: fused_ending(model, world)} | pytorch_endings(model, world)
    steps = {way: make_step(model, world, end) for way, end in endings.items()}

    distance = disagreement(model, world, steps)
    assert distance < TOLERANCE, f"the ways disagree: their logits differ by {distance:.1%}"

    times: dict[str, list[float]] = {way: [] for way in steps}
    for _ in range(ROUNDS):  # in turns, so that a drift of the clocks falls on all alike
        for way, step in steps.items():
            times[way].append(1e6 * seconds_for_a_token(model, world, step, options.tokens))

    if world.rank == 0:
        how = f"one CUDA graph on {world.device_name}" if world.backend == "cuda" else "eager"
        print(
            f"{world.size} {world.backend} ranks, {options.layers} layers of width "
            f"{options.width}, batch {options.batch}, {how}; logits agree within {distance:.1%}\n"
            f"microseconds for a token: median of {ROUNDS} rounds, range, and ratio to the first"
        )
        for way, each in times.items():
            median, spread = statistics.median(each), f"{min(each):.1f} to {max(each):.1f}"
            ratio = median / statistics.median(times[FUSED])
            print(f"  {way:<16} {median:9.1f}  {spread:>22}  {ratio:.3f}")
    meet(world)
    dist.destroy_process_group()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Decode with a Llama in tensor parallel.")
    parser.add_argument("--tokens", default=32, type=positive, help="how many to decode")
    real = parser.add_argument_group("a real model")
    real.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    real.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    timed = parser.add_argument_group("random weights")
    timed.add_argument("--random", action="store_true", help="time a token, beside PyTorch")
    timed.add_argument("--width", default=4096, type=positive)
    timed.add_argument("--layers", default=4, type=positive)
    timed.add_argument("--batch", default=1, type=positive, help="sequences side by side")
    options = parser.parse_args()

    with cc.init() as world:
        device = torch.device("cpu")
        if world.backend == "cuda":
            device = torch.device("cuda", world.xp.cuda.Device().id)
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        (time_random if options.random else decode_pretrained)(world, device, options)


if __name__ == "__main__":
    main()
