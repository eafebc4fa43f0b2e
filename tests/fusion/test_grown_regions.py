"""From a model to its regions, their generated kernels, and the model that runs those."""

import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from binding_helpers import profiled
from grown_models import (
    Conditioned,
    Random,
    Resnet,
    check_results,
    conditions,
    images,
    tokens,
    with_generated_kernels,
)
from triton_modes import run_check

import autokernel_ci
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.policy import is_shipped
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.search.extract import problem_files

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")
SEEDS = int(os.environ.get("SEEDS", 4))


def operators(sites):
    return sorted(
        " ".join(step.op.rpartition(".")[2] for step in site.target.pattern.steps) for site in sites
    )


def as_on_a_gpu(check):
    """Regions grow as they do for Triton, and the interpreter runs their kernels."""

    def patched(*arguments):
        warnings.simplefilter("error", autokernel_ci.BindingWarning)
        with (
            mock.patch("autokernel_ci.profiling.regions.backend_for", lambda device: "triton"),
            mock.patch("autokernel_ci.profiling.sites.backend_for", lambda device: "triton"),
            mock.patch("autokernel_ci.profiling.compiled_step._inductor", side_effect=RuntimeError),
            tempfile.TemporaryDirectory() as root,
        ):
            check(Path(root), *arguments)

    return patched


@as_on_a_gpu
def interpret_a_block(root):
    applied, sites = with_generated_kernels(model := Conditioned(), conditions(3, 5), root)
    assert operators(sites) == [
        "layer_norm add mul add",
        "linear",  # fp32, which the template puts on the tensor cores
        "linear gelu",
        "linear mul add",
        "transpose matmul truediv add softmax matmul transpose flatten add",
    ]
    check_results(model, applied, [conditions(3, 5), conditions(2, 9), conditions(4, 20)])
    assert list(autokernel_ci.hits(applied).values()) == [3] * len(sites)


@as_on_a_gpu
def interpret_random_models(root, first, end):
    hits = 0
    for seed in range(int(first), int(end)):
        print("seed", seed, flush=True)
        applied, _ = with_generated_kernels(model := Random(seed), tokens(3, 5), root / str(seed))
        check_results(model, applied, [tokens(3, 5), tokens(2, 9), tokens(1, 2)])
        hits += sum(autokernel_ci.hits(applied).values())
    assert hits >= int(end) - int(first)


@pytest.mark.parametrize("check", ["interpret_a_block", f"interpret_random_models 0 {SEEDS}"])
def test_triton_kernels_in_a_model(check):
    run_check(__file__, check)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    with mock.patch("autokernel_ci.profiling.compiled_step._inductor", side_effect=RuntimeError):
        return (model := Resnet()), *with_generated_kernels(model, images(2, 6), tmp_path_factory.mktemp("r"))


def test_a_norm_takes_in_the_biases_and_the_residual_before_it_and_the_activation_after_it(decoder):
    assert operators(decoder[2]) == ["add add group_norm silu", "add group_norm silu", "mean"]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_images_keep_their_strides_around_kernels_that_have_channels_last(decoder, backend):
    model, applied, _ = decoder
    before = sum(autokernel_ci.hits(applied).values())
    check_results(model, applied, [images(3, 7)], backend=backend)
    assert sum(autokernel_ci.hits(applied).values()) == before + 3
    with torch.no_grad():
        call = images(3, 7)
        assert torch.compile(applied, backend=backend, fullgraph=True)(*call)[0].is_contiguous()


def test_a_call_that_needs_a_gradient_runs_the_original(decoder):
    model, applied, _ = decoder
    before, call = autokernel_ci.hits(applied), images(2, 6)
    for each in (model, torch.compile(applied, backend="aot_eager")):
        sum(result.sum() for result in each(*call)).backward()
    torch.testing.assert_close(applied.norm.weight.grad, model.norm.weight.grad)
    assert autokernel_ci.hits(applied) == before


def test_the_judge_passes_a_generated_kernel_and_an_agent_starts_from_it(judges):
    found = profiled(Resnet().eval(), images(2, 6), run="compile")
    site = max(
        (each for each in found.profile.sites if each.generated), key=lambda s: len(s.cases[0].tensors)
    )
    problem, kernel = site_problem(site, found.profile, found.workload), Candidate(site.generated)
    assert site.generated.items() <= problem_files(problem, "cpu").items()
    assert is_shipped(kernel)
    wrong = Candidate({name: text.replace(b"1e-05f", b"1e-02f") for name, text in site.generated.items()})
    assert not is_shipped(wrong)
    with judges.of(problem) as judge:
        assert judge.judge(kernel).correctness == "PASS"
        assert judge.judge(wrong).correctness == "FAIL"
