"""A workload for your own model. Copy this file, edit it, and name it in pyproject.toml:

[tool.autokernel.workloads.mine]
factory = "template.py:workload"
"""

import torch
from torch import Tensor, nn


def workload(device: torch.device) -> tuple[nn.Module, tuple[Tensor]]:
    # Use the dtype that you run in production: kernels are tuned and checked for it.
    # For mixed precision, keep float32 here, and add autocast = "bfloat16" to the table above.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    # Build your model here, on `device`. Random weights will do unless its speed depends on them.
    with device:
        model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

    # Give inputs of the shapes that you really run, since a speedup is measured on these alone.
    batch = 2 if device.type == "cpu" else 32
    x = torch.randn(batch, 256, 512, device=device, dtype=dtype)

    # Inputs are a tuple of arguments, a dict of keywords, or a list of either for several shapes.
    return model.to(dtype).eval(), (x,)
