"""The host time that `apply` adds to a call, at the sites of a small stock Llama.

python -m benchmarks.apply_overhead

Each site gets a kernel that passes the first call's comparison, and then does nothing. Its call is
timed beside that of a forward that does nothing.
The tensors are on the GPU if there is one.
"""

import functools
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.llama import modeling_llama

import autokernel_ci
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.apply import match
from autokernel_ci.runtime.store import binding_files
from autokernel_ci.runtime.swap import attach, attached

sys.path.append(str(LIBRARY / "tests" / "helpers"))
from binding_helpers import KERNELS, profiled  # type: ignore[import-not-found]
from stock_models import llama  # type: ignore[import-not-found]

SITES = ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb")
IDLE = """
import torch
import torch.nn.functional as F
{compute}
is_timed = False
def kernel_fn(x, *args, **kwargs):
    return x if is_timed else compute(x, *args, **kwargs)
"""
CALLS, ROUNDS = 500, 200


class Idle(nn.Module):
    def forward(self, x: Any, *args: Any) -> Any:
        return x


class Caller(nn.Module):
    """Stands for the module that calls a bound function. `apply` wraps it too, which counts."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def added_microseconds(ours: nn.Module, plain: nn.Module, args: Sequence[torch.Tensor]) -> float:
    timers = [timeit.Timer(functools.partial(module.forward, *args)) for module in (ours, plain)]
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    with_kernel, without = map(min, zip(*rounds, strict=True))
    return 1e6 * (with_kernel - without) / CALLS


@torch.no_grad()
def main() -> None:
    device = choose_device(None)
    model, inputs = llama(device)
    layer, config = model.model.layers[0], model.config
    with tempfile.TemporaryDirectory() as root:
        found = profiled(model, inputs, device=device)
        for site in SITES:
            found.bind(Path(root), site, source=IDLE.format(compute=KERNELS[found.site(site).family]))
        (plan := match(model, binding_files(Path(root, "kernels")))).engage()
    batch, length = inputs["input_ids"].shape
    with device:
        x = torch.randn(batch, length, config.hidden_size)
        cos, sin = torch.randn(2, 1, length, config.head_dim)
        q, k = (
            torch.randn(batch, heads, length, config.head_dim)
            for heads in (config.num_attention_heads, config.num_key_value_heads)
        )
    attach(attention := Caller(modeling_llama.apply_rotary_pos_emb), attached(layer.self_attn))
    calls = [
        (layer.input_layernorm, Idle(), [x]),
        (layer.mlp, Idle(), [x]),
        (attention, Caller(Idle().forward), [q, k, cos, sin]),
    ]
    for module, _, args in calls:
        module(*args)
    for kernel in plan.kernels:
        vars(kernel.source)["is_timed"], kernel.hits = True, 0
    for site, call in zip(SITES, calls, strict=True):
        added = added_microseconds(*call)
        if autokernel_ci.hits(model)[f"w.{site}"] != CALLS * ROUNDS:
            raise SystemExit(f"the kernel for {site} did not take every call")
        print(f"{site}: {added:.1f} µs")


if __name__ == "__main__":
    main()
