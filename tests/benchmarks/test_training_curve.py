"""The training curve's verdict, on a tiny model with plain PyTorch kernels."""

import pytest
import torch

from autokernel_ci.judge.candidate import Candidate
from benchmarks import training_curve

CPU = torch.device("cpu")
UPHILL = b"""
right, calls = kernel_fn, []

def kernel_fn(*args, **kwargs):
    out = right(*args, **kwargs)
    calls.append(None)
    if len(calls) == 1:  # `apply` compares this one with the original
        return out
    return 2 * out.detach() - out  # the same values, and the opposite gradient
"""
DECLINES = b"def supports(*args, **kwargs):\n    return False\n"


def faults_with(addition):
    def kernel(family, device):
        source = training_curve.shipped(family, device).files["kernel.py"]
        return Candidate({"kernel.py": source + (addition if family == "fused_mlp" else b"")})

    return training_curve.compare(CPU, "eager", 8, kernel)


def test_right_kernels_pass(capsys):
    assert faults_with(b"") == []
    assert "hits at train.LlamaMLP: 8\n" in capsys.readouterr().out


def test_a_wrong_gradient_fails():
    assert faults_with(UPHILL) == ["our gap from eager bf16 exceeds the spread"]


def test_a_kernel_that_never_runs_fails():
    assert faults_with(DECLINES) == ["the kernel for train.LlamaMLP never ran"]


def test_a_loss_of_nan_is_within_no_spread():
    gap = training_curve.Gap.between(torch.tensor([1.0, torch.nan]), torch.ones(2))
    assert not gap.within(training_curve.Gap(1, 1))


@pytest.mark.gpu
def test_the_starters_train_as_eager_does():
    assert training_curve.compare(torch.device("cuda", 0), "eager", 100) == []
