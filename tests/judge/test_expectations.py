"""What outputs are held to, as where a compiled model does not give eager's."""

from dataclasses import replace

import pytest
import torch
from binding_helpers import CPU, import_file, profiled
from scratch_repository import ScratchRepository

from autokernel_ci.judge.correctness.compare import Expected, compare
from autokernel_ci.judge.correctness.outcome import Outcome


def outcome(**tensors):
    return Outcome.of(tensors, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_an_allowance_moves_without_growing(dtype):
    exact, other, noise, more = torch.randn(4, 4096, dtype=dtype)
    expected = Expected(outcome(y=exact + 1e-3 * noise), {"y": exact}, {}, 1, draws=True)
    moved = expected.around(outcome(y=other))
    for centre, allowed in ((exact, expected), (other, moved)):
        assert not compare(outcome(y=centre + 2e-3 * more), allowed).fault
        assert "off by" in compare(outcome(y=centre + 3e-3 * more), allowed).fault
    assert expected.around(outcome(y=other[1:])) is expected


def test_it_does_not_follow_a_compiled_model_that_is_wrong():
    y = torch.randn(4096)
    expected = Expected(outcome(y=y), {"y": y.double()}, {}, 1)
    assert expected.around(outcome(y=1.01 * y)).is_moved and not expected.around(outcome(y=1.2 * y)).is_moved
    assert not replace(expected, draws=True).around(outcome(y=y.sqrt())).is_moved


def test_an_output_that_is_only_rounding_does_not_set_the_reported_error():
    y, noise = torch.randn(2, 4096)
    original = outcome(y=y + 1e-3 * noise, zero=1e-5 * noise)
    found = compare(original, Expected(original, {"y": y, "zero": 1e-9 * y}, {}, 1))
    assert found.error == found.original_error == pytest.approx(1e-3, rel=0.1)


@pytest.mark.parametrize(
    ("exact", "got", "is_right"),
    [
        (65536.5, 65472, True),
        (65536.5, torch.inf, True),
        (65536.5, 65000, False),
        (65536.5, torch.nan, False),
        (65536.5, -torch.inf, False),
        (70000, 65504, False),
        (torch.inf, 65504, False),
        (torch.nan, 65504, False),
    ],
)
def test_only_a_value_that_barely_overflows_may_stay_finite(exact, got, is_right):
    y = torch.tensor([1.0, exact])
    expected = Expected(outcome(y=y.half()), {"y": y}, {}, 1)
    assert (not compare(outcome(y=torch.tensor([1.0, got]).half()), expected).fault) == is_right


MODEL = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(64, 1e-6)

    def forward(self, x):
        return (self.norm(x) * torch.rand_like(x)).square().mean()


def w(device):
    return Net(), (torch.randn(32, 64),)
"""
CONFIG = """
[tool.autokernel]
compare-compile = false

[tool.autokernel.workloads.w]
factory = "workloads.py:w"
step = "train"
run = "compile"
"""
KERNEL = "def kernel_fn(x, w, eps):\n    return {} * w * x / (x.square().mean(-1, True) + eps).sqrt()\n"


def test_kernels_in_a_compiled_model_that_draws_random_numbers(tmp_path):
    repository = ScratchRepository(tmp_path / "repository", MODEL, CONFIG)
    found = profiled(*import_file(repository.folder / "workloads.py", "noisy").w(CPU), step="train")
    found.bind(repository.folder, "RMSNorm", source=KERNEL.format(1.001))
    assert "off by" in repository.run("verify", status=1)[0]
    found.bind(repository.folder, "RMSNorm", source=KERNEL.format(1))
    repository.git("add", "kernels")
    repository.git("commit", "-m", "Merge a kernel")
    printed, logged = repository.run("baseline", "--accept")
    assert "held to its own outputs" in logged and "wrong" not in printed
    (subject,) = repository.json("gate", "--base", "HEAD", "--accept-slowdown")["workloads"]
    assert not subject["wrong_kernels"] and not any("differs" in doubt for doubt in subject["doubts"])
