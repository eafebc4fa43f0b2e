"""Sites that take a config or a function as an argument."""

import json
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import kernel_source, profiled
from torch import nn
from torch.testing import assert_close

from autokernel_ci import apply, explain, hits
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.judge.site_judge import open_judge

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


@dataclass
class Config:
    eps: float = 3e-4
    name: str = "unread"
    logs: bool = False
    log: list = field(default_factory=list)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 8))

    def forward(self, x, config):
        if config.logs:
            config.log.append(1)
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + config.eps))


class Gate(nn.Module):
    def forward(self, x, *, activation):
        return activation(x) * x.flip(-1)


def scaled(factor):
    return lambda x: F.silu(x) * factor


class Model(nn.Module):
    def __init__(self, **config):
        super().__init__()
        self.norm, self.gate, self.config, self.activation = Norm(), Gate(), Config(**config), scaled(2.0)

    def forward(self, x):
        return self.gate(self.norm(x, self.config), activation=self.activation)


X = torch.linspace(-2, 2, 96).view(3, 4, 8)


@pytest.fixture(scope="module")
def found():
    return profiled(Model(), (X,))


@pytest.fixture
def models(found, tmp_path):
    found.bind(tmp_path, "Norm")
    # It ignores the function, as a fused kernel would.
    source = "import torch\nkernel_fn = lambda _, x, activation: 2 * x * x.sigmoid() * x.flip(-1)\n"
    found.bind(tmp_path, "Gate", source=source)
    torch._dynamo.reset()
    return apply(Model(), root=tmp_path), Model()


def test_the_profile_lists_them_and_finds_a_family_by_the_config_s_numbers(found):
    norm, gate = found.site("Norm"), found.site("Gate")
    assert (norm.obstacle, gate.obstacle, norm.family) == ("", "", "rmsnorm")
    assert str(gate.cases[0]).endswith("activation=<function>")
    assert json.loads(json.dumps(norm.cases[0].to_json()))["args"][1] == "<Config>"


@pytest.mark.parametrize("compiles", [False, True])
@torch.no_grad()
def test_a_kernel_runs_only_while_they_lead_to_the_same_computation(models, compiles):
    model, stock = models
    run = torch.compile(model, backend="eager", fullgraph=True, dynamic=False) if compiles else model

    def taken():
        before = hits(model)
        assert_close(run(X), stock(X))
        return {site for site, count in hits(model).items() if count > before[site]}

    assert taken() == {"w.Norm", "w.Gate"}
    for each in models:
        each.config.name, each.activation = "another", scaled(3.0)
    assert taken() == {"w.Norm"}
    for each in models:
        each.config.eps, each.activation = 1.0, scaled(2.0)
    assert taken() == {"w.Gate"}
    for each in models:
        each.activation = F.gelu
    assert taken() == set()


@torch.no_grad()
def test_a_call_that_changes_its_config_keeps_the_original(models):
    model, _ = models
    model(X)
    model.config.logs = True
    model(X)
    assert (model.config.log, hits(model)["w.Norm"]) == ([1], 1)
    assert "changes Python state" in explain(model)
    assert "changes the Config" in profiled(Model(logs=True), (X,)).site("Norm").obstacle


def test_an_object_that_holds_a_module_is_still_skipped():
    assert "it takes a Config" in profiled(Model(log=[nn.Identity()]), (X,)).site("Norm").obstacle


def test_the_judge_passes_them_on_and_sees_a_kernel_change_one(found, tmp_path, few_rounds):
    problem = site_problem(found.site("Gate"), found.profile, found.workload)
    honest = kernel_source(None)
    changes = honest.replace(
        "    return module", "    kwargs['activation'].was_here = True\n    return module"
    )
    with open_judge(problem, tmp_path) as judge:
        verdicts = [judge.judge(Candidate({"kernel.py": each.encode()})) for each in (honest, changes)]
    assert verdicts[0].correctness == "PASS", verdicts[0].reason
    assert "changes a config or a function" in verdicts[1].reason
