"""The host time that `apply` adds to a call, at the sites of a small stock Llama on the CPU.

python -m benchmarks.apply_overhead

Each site gets a kernel that does nothing. Its call is timed beside that of a forward that does nothing.
"""

import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.llama import modeling_llama

import autokernel_ci
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.swap import attached, scope

sys.path.append(str(LIBRARY / "tests"))
from binding_helpers import profiled  # type: ignore[import-not-found]
from stock_models import llama  # type: ignore[import-not-found]

SITES = ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb")
IDLE = "def kernel_fn(x, *args, **kwargs):\n    return x\n"
CALLS = 2000


class Idle(nn.Module):
    def forward(self, x: Any, *args: Any) -> Any:
        return x


def microseconds(function: Callable[..., Any], *args: Any) -> float:
    return 1e6 * min(timeit.repeat(lambda: function(*args), number=CALLS, repeat=50)) / CALLS


@torch.no_grad()
def main() -> None:
    model, inputs = llama(torch.device("cpu"))
    layer, config = model.model.layers[0], model.config
    with tempfile.TemporaryDirectory() as root:
        profiled(model, inputs).bind(Path(root), *SITES, source=IDLE)
        autokernel_ci.apply(model, root=root)
    batch, length = inputs["input_ids"].shape
    x, table = torch.randn(batch, length, config.hidden_size), torch.randn(1, length, config.head_dim)
    q, k = (
        torch.randn(batch, n, length, config.head_dim)
        for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    scope.functions = attached(layer.self_attn).functions  # as inside its forward
    calls: list[tuple[Any, ...]] = [
        (layer.input_layernorm.forward, x),
        (layer.mlp.forward, x),
        (modeling_llama.apply_rotary_pos_emb, q, k, table, table),
    ]
    for site, (function, *args) in zip(SITES, calls, strict=True):
        added = microseconds(function, *args) - microseconds(Idle().forward, *args)
        if not autokernel_ci.hits(model)[f"w.{site}"]:
            raise SystemExit(f"the kernel for {site} never ran")
        print(f"{site}: {added:.1f} µs")


if __name__ == "__main__":
    main()
