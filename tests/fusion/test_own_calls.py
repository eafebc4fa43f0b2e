"""In eager code, a module or a function of no family gets a kernel that takes its own arguments."""

import copy

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import profiled, store, unsettle
from torch import nn
from torch.testing import assert_close

import autokernel_ci
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.runtime.includes import split_template
from autokernel_ci.runtime.store import kernel_folders, source_files

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


class Modulated(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.norms = nn.Sequential(nn.LayerNorm(12, eps))
        self.register_buffer("offset", torch.zeros(12))

    def forward(self, x, pair, *, gate, factor=1.0):
        y = self.norms(x) * (1 + pair[0]) + pair[1]
        y += self.offset
        return [F.silu(y, inplace=True) * gate * factor, None]


class Blocks(nn.Module):
    def __init__(self, *blocks, factors=(0.5, 0.5)):
        super().__init__()
        self.blocks, self.factors, self.linear = nn.ModuleList(blocks), factors, nn.Linear(12, 12)

    def forward(self, x, condition):
        for block, factor in zip(self.blocks, self.factors, strict=False):
            x = self.linear(block(x, condition.chunk(2, 1), gate=x, factor=factor)[0])
        return x


def call(batch, length):
    return torch.randn(batch, length, 12), torch.randn(batch, 2, 12)


def site_of(model):
    found = profiled(unsettle(model).eval(), call(3, 5))
    return found, found.site(type(model.blocks[0]).__name__)


@pytest.fixture
def merged(tmp_path):
    """A model, and its generated kernel's binding as a pull request holds it."""
    found, site = site_of(model := Blocks(Modulated(), Modulated()))
    kernel = write_folder(tmp_path / "generated", site.generated) / "kernel.py"
    store(binding := found.bind(tmp_path, "Modulated", starter=kernel))
    return model, binding, site.generated


@torch.no_grad()
def test_it_serves_other_sizes_and_reads_weights_and_buffers_on_each_call(merged, tmp_path):
    model = merged[0]
    applied = autokernel_ci.apply(copy.deepcopy(model), root=tmp_path)
    for sizes in (3, 5), (1, 1), (2, 40):
        assert_close(applied(*(inputs := call(*sizes))), model(*inputs))
        for each in model, applied:
            each.blocks[1].offset += 1
            each.blocks[0].norms[0].weight *= 2
    assert list(autokernel_ci.hits(applied).values()) == [6]


@torch.no_grad()
def test_a_setting_that_is_a_constant_in_the_kernel_lets_it_go(merged, tmp_path):
    model = merged[0]
    applied = autokernel_ci.apply(copy.deepcopy(model), root=tmp_path)
    applied(*(inputs := call(3, 5)))
    for each in model, applied:
        each.blocks[0].norms[0].eps = 0.5
    assert_close(applied(*inputs), model(*inputs))
    assert list(autokernel_ci.hits(applied).values()) == [3]
    applied.factors = model.factors = (0.5, 3.0)
    assert_close(applied(*inputs), model(*inputs))


def test_the_template_is_stored_apart_and_comes_back_in_a_windows_checkout(merged):
    _, binding, files = merged
    (template,) = binding.parents[2].glob("sources/template-*/template.h")
    assert template.parent in kernel_folders(binding)
    assert len(source_files(binding)["kernel.cpp"].read_text().splitlines()) < 50
    for path in binding.parents[2].glob("sources/*/*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Candidate.read(binding.parent).files == files


@pytest.mark.parametrize("fault", ["has been edited", "is missing"])
def test_a_template_that_is_not_as_judged_does_not_run(merged, tmp_path, fault):
    model, binding, _ = merged
    (template,) = binding.parents[2].glob("sources/template-*/template.h")
    template.unlink() if fault == "is missing" else template.write_text(template.read_text() + "// more\n")
    with pytest.warns(autokernel_ci.BindingWarning, match=f"template.* {fault}"), torch.no_grad():
        autokernel_ci.apply(model, root=tmp_path)(*call(3, 5))
    assert not any(autokernel_ci.hits(model).values())


def test_the_judge_passes_it_at_a_module_with_a_hook(judges):
    model = Blocks(Modulated())
    model.blocks[0].register_forward_hook(lambda module, args, result: [result[0] + 1, None])
    found, site = site_of(model)
    with judges.of(site_problem(site, found.profile, found.workload)) as judge:
        assert judge.judge(Candidate(site.generated)).correctness == "PASS"


def test_modules_with_other_settings_get_kernels_of_their_own():
    sites = profiled(Blocks(Modulated(), Modulated(eps=0.25)).eval(), call(3, 5)).profile.sites
    sources = [site.generated["kernel.cpp"] for site in sites if isinstance(site.original, Modulated)]
    assert sorted(b"+ 0.25f" in split_template(source)[1] for source in sources) == [False, True]


class OddlyNamed(Modulated):
    def __init__(self):
        super().__init__()
        self.register_buffer("x; import os", torch.zeros(12))


@pytest.mark.parametrize(
    "model",
    [
        lambda: Blocks(*[Modulated()] * 2, factors=(0.5, 2.0)),
        lambda: Blocks(OddlyNamed()),
    ],
    ids=["arguments differ", "a name is code"],
)
def test_where_one_kernel_would_not_serve_every_call_there_is_none(model):
    sites = [
        site
        for site in profiled(model().eval(), call(3, 5)).profile.sites
        if isinstance(site.original, Modulated)
    ]
    assert sites and not any(site.generated or site.obstacle for site in sites)
