"""Generated kernels against the functions that they were made from, at sizes other than the examples'."""

import os

import pytest
import torch
from fusing import ATTENTIONS, EXAMPLES, PRODUCTS, REDUCTIONS, check, generated, loaded, random_example
from triton_modes import run_check

KINDS = {"product": PRODUCTS, "attention": ATTENTIONS, "reduction": REDUCTIONS}
SIZES = [(1, 1), (2, 70), (5, 9)]  # of batch and length: one row, several tiles, and few rows
SEEDS = range(int(os.environ.get("SEEDS", 4)))
CUDA = torch.device("cuda", 0)


def examples(kind):
    return KINDS[kind] | {f"seed {seed}": random_example(kind, seed) for seed in SEEDS}


def interpret(kind, dtype):
    dtype = getattr(torch, dtype)
    for name, example in examples(kind).items():
        print(name, flush=True)
        check(example, loaded(generated(example, "triton", dtype)), dtype, SIZES)


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # the interpreter has no bf16
@pytest.mark.parametrize("kind", KINDS)
def test_in_the_interpreter(kind, dtype):
    run_check(__file__, f"interpret {kind} {dtype}")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_functions_on_the_cpu(kind, seed):
    example, dtype = random_example(kind, seed), (torch.float32, torch.bfloat16)[seed % 2]
    check(example, loaded(generated(example, "cpu", dtype)), dtype, SIZES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_written_functions_on_the_cpu(name):
    example = EXAMPLES[name]
    check(example, loaded(generated(example, "cpu"), {"GRAIN": 64}), torch.float32, SIZES)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [*EXAMPLES, *(f"{kind} {seed}" for kind in KINDS for seed in SEEDS)])
def test_on_the_gpu(name, dtype):
    kind, _, seed = name.rpartition(" ")
    example = EXAMPLES.get(name) or random_example(kind, int(seed))
    check(example, loaded(generated(example, "triton", dtype, CUDA)), dtype, [*SIZES, (40, 257)], CUDA)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS | ATTENTIONS)
def test_on_the_gpu_without_tma(name):
    kernel = loaded(generated(EXAMPLES[name], "triton", torch.float16, CUDA), {"PORTABLE": True})
    check(EXAMPLES[name], kernel, torch.float16, [(40, 257)], CUDA)
