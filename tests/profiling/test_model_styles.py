"""Models as people write them."""

import warnings

import torch
from binding_helpers import profiled
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import autokernel_ci


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.norm, self.body = nn.RMSNorm(32, 1e-6), body

    def forward(self, x):
        return self.body(self.norm, x)


def check_its_norm_gets_a_kernel(model, root):
    x = torch.randn(1, 2, 128, 32)
    found = profiled(model, (x,))
    assert (found.site("RMSNorm").family, found.site("RMSNorm").calls) == ("rmsnorm", 1)
    assert not any("forward" in vars(module) for module in model.modules())
    found.bind(root, "RMSNorm")
    with torch.no_grad():
        expected = model(x)
        torch.testing.assert_close(autokernel_ci.apply(model, root=root)(x), expected)
    assert autokernel_ci.hits(model) == {"w.RMSNorm": 1}
    return found


def test_a_child_that_is_called_through_its_forward(tmp_path):
    check_its_norm_gets_a_kernel(Block(lambda norm, x: x + norm.forward(x)), tmp_path)


def test_flex_attention(tmp_path):
    warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
    found = check_its_norm_gets_a_kernel(Block(lambda norm, x: flex_attention(norm(x), x, x)), tmp_path)
    assert found.site("flex_attention").obstacle, "no trace shows its score function"
