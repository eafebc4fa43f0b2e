"""A small decoder with caches as people write them, and right and wrong kernels for its layers."""

import torch
from torch import nn

from autokernel_ci.runtime.tensors import named_tensors

LAYERS, WIDTH, CAPACITY = 2, 8, 24


class Appends:
    def __init__(self, batch):
        self.rows = []

    def update(self, new, layer):
        if len(self.rows) == layer:
            self.rows.append(new)
        else:
            self.rows[layer] = torch.cat([self.rows[layer], new], 1)
        return self.rows[layer]


class PerLayer:
    def __init__(self, batch):
        self.rows = {}

    def update(self, new, layer):
        self.rows[layer] = torch.cat([self.rows[layer], new], 1) if layer in self.rows else new
        return self.rows[layer]


class Fills:
    """Writes in place, at a position that is a Python integer."""

    def __init__(self, batch):
        self.rows, self.used = [torch.zeros(batch, CAPACITY, WIDTH) for _ in range(LAYERS)], [0] * LAYERS

    def update(self, new, layer):
        start, end = self.used[layer], self.used[layer] + new.shape[1]
        self.rows[layer][:, start:end] = new
        self.used[layer] = end
        return self.rows[layer][:, :end]


class Scatters:
    """Adds in place, at a position that is a tensor."""

    def __init__(self, batch):
        self.rows = [torch.zeros(batch, CAPACITY, WIDTH) for _ in range(LAYERS)]
        self.used = [torch.tensor(0) for _ in range(LAYERS)]

    def update(self, new, layer):
        self.rows[layer].index_add_(1, torch.arange(new.shape[1]) + self.used[layer], new)
        self.used[layer].add_(new.shape[1])
        return self.rows[layer]


class Mixer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.key = number, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        return x + cache.update(self.key(x), self.number).mean(1, keepdim=True)


class Decoder(nn.Module):
    def __init__(self, kind, steps=5):
        super().__init__()
        self.kind, self.steps, self.layers = kind, steps, nn.ModuleList(map(Mixer, range(LAYERS)))

    def step(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x[:, -1:].tanh()

    def decode(self, x, cache, steps):
        for _ in range(steps + 1):
            x = self.step(x, cache)
        return x

    def forward(self, x):
        return self.decode(x, self.kind(len(x)), self.steps).sum()


def state_of(cache):
    return named_tensors(cache), getattr(cache, "used", [])


_UPDATE = "cache.update(new, module.number)"
# Most leave the right output in `seen`, so only the cache can give them away.
_BODIES = {
    "forgets": (
        "seen = torch.cat([cache.rows[module.number], new], 1) if len(cache.rows) > module.number else new"
    ),
    "appends itself": "seen = type(cache).__base__.update(cache, new, module.number)",
    "twice": f"seen = {_UPDATE}.clone(); {_UPDATE}",
    "miscounts": f"seen = {_UPDATE}; cache.used[module.number] += 1",
    "misplaces": f"seen = {_UPDATE}.clone(); cache.rows[module.number][:, -1] = new[:, 0]",
    "first layer": "seen = cache.update(new, 0)",
    "fixed position": (
        "rows, used = cache.rows[module.number], cache.used[module.number]; n = new.shape[1]; "
        "seen = rows.index_add_(1, torch.arange(n) + 3, new); used.add_(n)"
    ),
    "raises": f"seen = {_UPDATE}; assert not hasattr(torch, 'gives_up')",
}
_DECLINES = """
def supports(module, x, cache):
    if hasattr(torch, "gives_up"):
        cache.update(x, module.number)
    return not hasattr(torch, "gives_up")
"""


def kernel(fault=None):
    body = _BODIES.get(fault, f"seen = {_UPDATE}")
    source = f"def kernel_fn(module, x, cache):\n    new = module.key(x)\n    {body}\n"
    return f"import torch\n{source}    return x + seen.mean(1, keepdim=True)\n" + _DECLINES * (
        fault == "declines"
    )
