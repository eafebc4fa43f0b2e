"""Workloads that are more than a call of a module: bound methods, `Workload`, optimisers, compiled blocks."""

import itertools
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from any_job import Writer, ids, loaded, project_of
from PIL import Image
from torch import nn
from torch.testing import assert_close

from autokernel_ci import Workload
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.step_results import named_values
from autokernel_ci.runtime.errors import CannotRun


def job(step, **options):
    """`step` gets the model first."""
    model = Writer()
    return Workload(**{"model": model, "step": lambda x: step(model, x), "inputs": (ids(),)} | options)


def outputs_of(workload, step=None):
    workload.reset()
    return {name: x.clone() for name, x in workload.outputs((step or workload.step)()).items()}


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: job(Writer.forward, model={"size": 3}), "its dict holds no module"),
        (lambda: (lambda x: x, (ids(),)), "its function holds no module"),
        (lambda: ("text".upper, ()), "holds no module"),
        (lambda: job(Writer.forward, model=Writer()), "the step runs no module of its model"),
        (lambda: Workload(model={"a": Writer()}), "step must be a function, not dict"),
        (lambda: job(Writer.forward, reset=3), "reset must be a function, not int"),
        (lambda: job(Writer.forward, inputs=["a cat"]), "One text goes in as (x,)"),
        (lambda: job(lambda m, x: print(m(x).sum())), "returns NoneType, which holds nothing that can be"),
        (lambda: job(lambda m, x: (m(row) for row in x)), "returns generator, which holds nothing"),
        (lambda: job(lambda m, x: m(x + 99)), "the step raised IndexError"),
        (lambda: job(lambda m, x: m(x) + np.random.default_rng().random()), "does not repeat under a seed"),
        (lambda: job(lambda m, x: m(x.add_(1).remainder_(99))), "does not repeat under a seed: output"),
        (lambda: job(lambda m, x: {"y": m(x), "at": time.ctime(next(COUNTER))}), "at.utf-8 differs"),
    ],
)
def test_a_mistake_in_a_job_is_named(build, cause):
    with pytest.raises(CannotRun) as caught:
        loaded(build)
    assert cause in str(caught.value)


def test_a_step_may_sample_and_may_set_things_up_on_its_first_call():
    made = {}

    def step(model, x):
        if not made:
            made["table"] = torch.rand(5)
        return model(x).softmax(-1).multinomial(1), np.random.rand()

    assert set(outputs_of(loaded(lambda: job(step)))) == {"0", "1"}


def test_a_generator_among_the_inputs_starts_alike_for_each_step():
    def step(model, generator):
        return model(torch.randint(99, (8,), generator=generator))

    workload = loaded(lambda: job(step, inputs=(torch.Generator().manual_seed(5),)))
    assert_close(outputs_of(workload), outputs_of(workload), rtol=0, atol=0)


class Aliased(Writer):
    def _write(self, ids):
        return self.generate(ids)

    write = _write
    del _write


@pytest.mark.parametrize("name", ["generate", "write"])
def test_a_bound_method_is_looked_up_again_by_its_name(name):
    workload = loaded(lambda: (getattr(Aliased(), name), (ids(),)))
    assert outputs_of(workload)["output"].shape == (64, 3) and not workload.model.training
    setattr(workload.model, name, lambda x: x)
    assert outputs_of(workload)["output"].shape == (64,)


def test_inputs_of_many_sizes_count_as_often_as_they_occur():
    inputs = [(ids(4),), (ids(4),), {"ids": ids(9), "steps": 1}]
    workload = loaded(lambda: (Writer().generate, inputs))
    (norm,) = (site for site in profile_workload(workload).sites if site.family == "rmsnorm")
    assert {case.tensors[0].shape[0]: case.count for case in norm.cases} == {4: 12, 9: 2}
    assert workload.input_sizes() == ["int64[4]", "int64[4]", "int64[9]", "steps=1"]


def test_sites_have_the_paths_under_which_their_models_are_held():
    def build():
        pipe = SimpleNamespace(parts={"draft": Writer(), "train": Writer()}, name="two")
        return Workload(model=pipe, step=lambda: [part(ids()) for part in pipe.parts.values()])

    (norm,) = (site for site in profile_workload(loaded(build)).sites if site.family == "rmsnorm")
    assert norm.target.paths == ("parts.draft.blocks.*.norm", "parts.train.blocks.*.norm")


def test_each_kind_of_result_becomes_tensors():
    result = {
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3)[::-1],
        "image": Image.new("RGB", (2, 1), (1, 2, 3)),
        "tokens": [[4, 5], [6]],
        "reply": SimpleNamespace(text="é", score=0.5, note=None),
        "labels": np.array(["a"]),
    }
    assert {name: x.tolist() for name, x in named_values(result).items()} == {
        "array": [[3, 4, 5], [0, 1, 2]],
        "image": [[[1, 2, 3], [1, 2, 3]]],
        "tokens.0": [4, 5],
        "tokens.1": [6],
        "reply.text.utf-8": [195, 169],
        "reply.score": 0.5,
        "labels.0.utf-8": [97],
    }


def test_a_plain_model_takes_one_step_to_load_and_shows_only_its_tensors():
    calls = []

    class Counted(Writer):
        def forward(self, x):
            calls.append(x)
            return super().forward(x), "done", 3

    workload = loaded(lambda: (Counted(), (ids(),)))
    assert len(calls) == 1 and list(outputs_of(workload)) == ["0"]


def test_naming_workload_imports_no_torch():
    code = "import sys, autokernel_ci; autokernel_ci.Workload(model=1); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def training_job(ending):
    model = Writer()
    model.blocks.append(nn.BatchNorm1d(32))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 / (1 + step))
    if ending == "resumed":
        model.loss(ids()).backward()
        optimiser.step()
        optimiser.zero_grad()

    def step(x):
        loss = model.loss(x)
        loss.backward()
        if ending == "by hand":
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
        else:
            optimiser.step()
            schedule.step()
        model.zero_grad(set_to_none=ending != "zeroed")
        return loss

    return Workload(model=model, step=step, inputs=[(ids(),), (ids(8),), (ids(),)])


@pytest.mark.parametrize("ending", ["freed", "zeroed", "by hand", "resumed"])
def test_each_step_with_an_optimiser_is_the_user_s_first(ending):
    torch.manual_seed(0)
    own = training_job(ending)
    losses = [own.step(*inputs) for inputs in own.inputs]
    workload = loaded(lambda: training_job(ending), step="train")
    outputs = outputs_of(workload)
    assert [outputs[f"output (inputs {index})"] for index in range(3)] == losses
    assert_close(workload.model.state_dict(), own.model.state_dict(), rtol=0, atol=0)
    assert all(outputs[f"gradient.{name}"].any() for name in ("head.weight", "blocks.0.norm.weight"))


def test_a_result_that_needs_a_backward_gets_one_and_the_gradients_add_up():
    batches = [(ids(),), (ids(8),)]
    workload = loaded(lambda: (Writer().loss, batches), step="train")
    loss = sum(workload.model.loss(*batch) for batch in batches)
    (expected,) = torch.autograd.grad(loss, workload.model.head.bias)
    assert_close(outputs_of(workload)["gradient.head.bias"], expected)


def test_a_step_with_an_optimiser_is_not_captured():
    workload = loaded(lambda: training_job("freed"), step="train")
    with pytest.raises(CannotRun, match="cannot run as a CUDA graph"):
        workload.recorded(workload.step)


class Backend:
    """Counts the runs of compiled graphs."""

    def __init__(self):
        self.runs = 0

    def __call__(self, graph, inputs):
        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def test_to_compile_a_job_is_to_compile_the_outermost_modules_that_it_calls():
    workload = loaded(lambda: job(lambda m, x: m.head(m.blocks.forward(m.embed(x)))))
    model, backend = workload.model, Backend()
    compiled = workload.compiled(backend=backend)
    assert workload.blocks.modules == [model.embed, model.blocks, model.head]
    assert_close(outputs_of(workload, lambda: workload.step(compiled)), outputs_of(workload))
    assert backend.runs == 3


@pytest.mark.parametrize("way", ["in place", "wrapped", "whole", "held"])
def test_what_the_user_compiled_runs_compiled_and_is_profiled_plain(way):
    backend, project = Backend(), project_of()

    def build():
        model = Writer()
        if way == "whole":
            return torch.compile(model, backend=backend), (ids(),)
        if way == "held":
            pipe = SimpleNamespace(writer=torch.compile(model, backend=backend))
            return Workload(model=pipe, step=lambda x: pipe.writer(x), inputs=(ids(),))
        for index, block in enumerate(model.blocks):
            if way == "wrapped":
                model.blocks[index] = torch.compile(block, backend=backend)
            else:
                block.compile(backend=backend)
        return model, (ids(),)

    workload = loaded(build, project)
    assert workload.config.run == project.config.workloads["w"].run == "compile"
    sites = {site.name: site for site in profile_workload(workload).sites}
    plain = outputs_of(workload)
    assert not backend.runs and sites["RMSNorm"].family == "rmsnorm"
    assert "_orig_mod" not in sites["RMSNorm"].target.paths[0]
    assert ("you compiled" in sites["Sequential"].obstacle) == (way in ("in place", "wrapped"))
    assert sites["RMSNorm"].run == "compile"
    assert sites["Embedding"].run == ("eager" if way in ("in place", "wrapped") else "compile")
    assert_close(outputs_of(workload, workload.runner()), plain)
    assert backend.runs == (1 if way in ("whole", "held") else 2)
