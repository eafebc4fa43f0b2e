"""Gradients under a recipe are those of the plain model."""

import pytest
import torch
from recipe_helpers import applied, taken
from torch import nn

import autokernel_ci

pytestmark = pytest.mark.usefixtures("quick_compiler")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_training_gives_the_same_gradients_twice_over_and_to_second_order(tmp_path, device, checkpoints):
    ours, plain = applied(tmp_path, device, "blocks.*", [], step="train")
    x, found = torch.randn(2, 5, 8, device=device), []
    for net in ours, plain:
        net.checkpoints = checkpoints
        for block in net.blocks:
            block.dropout, block.attends = 0.25, False
        torch.manual_seed(1)
        loss, weights = net(x).square().sum(), list(net.parameters())
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        again = torch.autograd.grad(loss, weights, create_graph=True)
        found.append((first, again, torch.autograd.grad(sum(g.square().sum() for g in again), weights)))
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)
    assert taken(ours) >= 2


def both(root, kind, work, device="cpu"):
    ours, plain = applied(root, device, "", [], step="train", kind=kind)
    x = torch.randn(6, 4, device=device)
    found = [
        (work(net, x), [weight.grad for weight in net.parameters()], net.state_dict())
        for net in (ours, plain)
    ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    return ours


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.first(hidden), self.second(hidden)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_a_head_that_is_not_used_gets_no_gradient(tmp_path, device, used):
    ours = both(tmp_path, Heads, lambda net, x: sum(map(net(x).__getitem__, used)).sum().backward(), device)
    assert taken(ours) == 1 and (ours.second.weight.grad is None) == (1 not in used)


def test_an_activation_that_a_hook_keeps_has_its_gradient(tmp_path):
    def work(net, x):
        net(x)
        kept = []
        with net.body.register_forward_hook(lambda module, args, out: kept.append(out)):
            return torch.autograd.grad(net(x)[0].sum() + kept[0].sum(), kept)

    ours = both(tmp_path, Heads, work)
    assert taken(ours) == 1 and "has a forward hook" in autokernel_ci.explain(ours)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return self.norm(self.layer(x)).tanh() * self.scale.clone()


class Averaging(Normed):
    def forward(self, x):
        self.scale.mul_(1.25)
        return super().forward(x)


@pytest.mark.parametrize(("kind", "served"), [(Normed, 2), (Averaging, 0)])
def test_a_gradient_penalty_sees_the_buffers_as_they_were(tmp_path, kind, served):
    def work(net, x):
        x = x.clone().requires_grad_()
        loss = net(x).sum() + net(2 * x).sum()
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    assert taken(both(tmp_path, kind, work)) == served


class Viewing(Heads):
    def forward(self, x):
        hidden = self.body(x) + 1
        return hidden, hidden[:, 0]


def test_outputs_that_share_memory_still_do(tmp_path):
    def work(net, x):
        hidden, column = net(x)
        hidden.mul_(3)
        column.sum().backward()

    assert taken(both(tmp_path, Viewing, work)) == 1
