"""Models whose blocks run again in the backward pass."""

import copy
import time

import pytest
import torch
from binding_helpers import plain_llama, profiled
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autokernel_ci import apply, hits

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant=False):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, *args):
        return checkpoint(self.block, *args, use_reentrant=self.reentrant)


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.03)
        return x.sin()


class Loss(nn.Module):
    def forward(self, x):
        return x.sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_counts_for_the_site_that_it_repeats(reentrant):
    """The backward of the block's last site sets it off, and it stops in the middle of that site."""
    block = nn.Sequential(Slow(), nn.Linear(8, 8))
    model = nn.Sequential(Checkpointed(block, reentrant), Loss())
    found = profiled(model, (torch.randn(4, 8, requires_grad=True),), step="train")
    slow, last = found.site("Slow"), found.site("Linear")
    assert (last.family, last.obstacle, last.calls, slow.calls) == ("matmul", "", 1, 1)
    assert slow.time_us >= 60_000
    assert not any(slow.id in stack and last.id in stack for stack in found.profile.cost)


@pytest.fixture(scope="module")
def llama():
    model, inputs = plain_llama(layers=1)
    model.blocks = nn.ModuleList(map(Checkpointed, model.blocks))
    return profiled(model.train(), inputs, step="train"), inputs


@pytest.mark.parametrize("site", ["GatedMLP", "rotary", "Attention"])
def test_a_checkpointed_block_with_a_kernel_compiles_whole(llama, site, tmp_path):
    found, inputs = llama
    found.bind(tmp_path, site)
    stock = copy.deepcopy(found.workload.model)
    model = apply(copy.deepcopy(stock), root=tmp_path)
    torch._dynamo.reset()
    for run in (torch.compile(model, backend="aot_eager", fullgraph=True), stock):
        run(**inputs).backward()
    assert hits(model)[f"w.{site}"]
    assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)))
