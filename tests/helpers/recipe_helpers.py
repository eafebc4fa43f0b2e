"""A small model with repeated blocks, and recipes for it."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import autokernel_ci
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.recipe import Part, Recipe, recipe_path
from autokernel_ci.runtime.recipes.running import parameter_count


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act = nn.Linear(width, width), nn.GELU()
        self.scale, self.name, self.dropout, self.window, self.attends = 1.5, "", 0.0, None, True

    def forward(self, x):
        x = x + F.dropout(self.act(self.up(x)), self.dropout) * self.scale + len(self.name)
        if not self.attends:
            return x
        index = torch.arange(x.shape[1], device=x.device)
        behind = index[:, None] - index
        mask = (behind >= 0) & (behind < self.window) if self.window else behind >= 0
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], attn_mask=mask)[:, 0]


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleList(Block(width) for _ in range(2)), False

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x


def recipe_for(model, path, options=(), step="inference", **more):
    module = model.get_submodule(path.replace("*", "0"))
    part = Part(type(module).__name__, path, (parameter_count(module),))
    device = device_slug(next(model.parameters()).device)
    return Recipe("w", device, step, (part,), frozenset(options), **more)


def write_recipe(root, recipe):
    path = recipe_path(root / "kernels", recipe.device, recipe.workload)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(recipe.dumps())
    return path


def applied(root, device, path, options, step="inference", kind=Net, **more):
    """The model under a recipe, and a plain copy."""
    torch.manual_seed(0)
    plain = kind().to(device)
    write_recipe(root, recipe_for(plain, path, options, step, **more))
    return autokernel_ci.apply(copy.deepcopy(plain), root=root), plain


def taken(model):
    return autokernel_ci.hits(model)["w.recipe"]
