"""A compiled workload's times are those of Inductor's kernels. Models of products alone need no C++ build."""

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import CPU, Profiled, profiled, workload_of
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from autokernel_ci.cli.profile_command import _describe
from autokernel_ci.cli.running import Report
from autokernel_ci.profiling import attribution, compiled_step
from autokernel_ci.profiling.sites import profile_workload
from autokernel_ci.project.under_recipe import under_recipe
from autokernel_ci.runtime.recipe import Part, Recipe
from autokernel_ci.search.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("compiled_times")
WIDTH = 256


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return x @ self.weight


class Other(Product):
    def forward(self, x):
        return torch.mm(x, self.weight)


class Projection(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)


def thrice(x, weight):
    return x @ weight @ weight @ weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.product, self.weight = Product(), Product().weight

    def forward(self, x):
        return thrice(self.product(x), self.weight)


class LongNorm(nn.Module):
    def forward(self, x):
        for _ in range(24):
            x = -x.clone()
        return x * (x * x).mean(-1, keepdim=True).rsqrt()


class Scale(nn.Module):
    def forward(self, x):
        return x * 3 + 1


@pytest.fixture
def products_counted(monkeypatch):
    """A matrix product takes a second and the rest next to nothing, however busy the machine is."""
    operators_of = attribution.operators_of

    def counted(profiler):
        operators = operators_of(profiler)
        for operator in operators:
            operator.host_ns = 10**9 if operator.name == "aten::mm" else 1
        return operators

    monkeypatch.setattr(attribution, "operators_of", counted)


def products(found):
    """Those of a step in each site, with its nested sites."""
    return {name: round(share * found.profile.device_us / 1e6) for name, share in shares(found).items()}


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


def rows(count=512, device=CPU):
    return (torch.randn(count, WIDTH, device=device),)


def by_blocks(model, *inputs, paths, **config):
    parts = tuple(Part(type(model.get_submodule(path)).__name__, path, ()) for path in paths)
    recipe = Recipe("w", "cpu", config.get("step", "inference"), parts)
    workload = under_recipe(workload_of(model, *inputs, **config), recipe)
    return Profiled(workload, profile_workload(workload))


def shares(found):
    """With nested sites, by the end of each id."""
    assert found.profile.is_compiled, found.profile.why_eager
    assert sum(site.share for site in found.profile.sites) <= 1
    assert sum(found.profile.cost.values()) == pytest.approx(1)
    return {site.id.removeprefix("w."): site.total_share for site in found.profile.sites}


def printed(profile):
    _describe(profile, report := Report())
    return "\n".join(report.lines)


def test_a_long_norm_is_large_in_eager_and_small_compiled_and_a_fused_site_saves_nothing():
    model = nn.Sequential(Product(), LongNorm(), Scale(), Other())
    eager, compiled = (profiled(model, rows(), run=run) for run in ("eager", "compile"))
    assert shares(compiled)["LongNorm"] < eager.site("LongNorm").share / 2
    assert "a compiled step" in printed(compiled.profile) and "an eager step" in printed(eager.profile)
    scale, plan = compiled.site("Scale"), Scheduler(compiled.profile, lambda site: "", 1.01)
    assert scale.time_us > 0 and scale.fused == pytest.approx(1) and plan.potential(scale) == 0
    assert compiled.site("Other").fused == pytest.approx(0)


def test_a_kernel_that_is_a_sites_alone_can_be_saved():
    found = profiled(nn.Sequential(Product(), LongNorm(), Other()), rows(), run="compile")
    assert shares(found)["LongNorm"] > 0 and found.site("LongNorm").fused == pytest.approx(0)


@pytest.mark.usefixtures("products_counted")
def test_modules_and_functions_keep_their_time_when_inductor_has_it_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, settings = nn.Sequential(Block()), torch._inductor.config.get_config_copy()
    inputs = rows(), rows(640)  # only a graph with symbolic sizes is cached whole
    workload = workload_of(model, *inputs)
    workload.step(workload.compiled())  # its code has no ranges, and must not be taken
    torch._dynamo.reset()
    for hits in 0, 1:
        counters.clear()
        found = products(profiled(model, *inputs, run="compile"))
        assert counters["inductor"]["fxgraph_cache_hit"] == hits
        assert found == {"Block": 8, "thrice": 6, "Product": 2}
    assert torch._inductor.config.get_config_copy() == settings


class Trained(nn.Module):
    """The first product has no backward, and the last has two products in its own."""

    def __init__(self, replays):
        super().__init__()
        self.first, self.second, self.third = Product().requires_grad_(False), Projection(), Other()
        self.replays = replays

    def forward(self, x):
        x = self.first(x)
        x = checkpoint(self.second, x, use_reentrant=False) if self.replays else self.second(x)
        return self.third(x)[0, 0]


@pytest.mark.parametrize("replays", [False, True])
def test_the_backward_counts(replays, products_counted):
    found = by_blocks(Trained(replays), rows(), paths=["first", "second", "third"], step="train")
    assert products(found).items() >= {"Product": 1, "Projection": 2 + replays, "Other": 3}.items()


def test_a_checkpoint_inside_the_graph_counts_for_its_modules(products_counted):
    found = profiled(Trained(replays=True), rows(), run="compile", step="train")
    assert products(found).items() >= {"Product": 1, "Projection": 3, "Other": 3}.items()


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large, self.head = Block(), Block(), Other()

    def forward(self, x):
        return self.small(x[: len(x) // 8].clone()), self.head(self.large(self.large(x)))


def test_blocks_that_share_a_graph_at_several_sizes_get_their_own_times(monkeypatch, products_counted):
    compile, graphs = compiled_step._inductor(), []
    monkeypatch.setattr(compiled_step, "_inductor", lambda: lambda *a: graphs.append(a) or compile(*a))
    found = by_blocks(Towers(), rows(), rows(768), paths=["small", "large"])
    assert len(graphs) == 1  # the one for the first size alone never runs again
    small = {"Block.small": 8, "Product.product": 2}
    large = {"Block.large": 16, "Product.product-2": 4}
    assert products(found) == small | large | {"thrice": 18, "Other": 2}  # the last is not compiled


class Untraced(Product):
    @torch.compiler.disable
    def forward(self, x):
        return x @ self.weight @ self.weight


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.untraced, self.after = Product(), Untraced(), Other()

    def forward(self, x):
        return self.after.forward(self.untraced(self.before(x)))


def test_time_before_in_and_after_a_graph_break(products_counted):
    found = profiled(nn.Sequential(Broken()), rows(), run="compile")
    assert found.profile.graph_breaks
    assert products(found) == {"Broken": 4, "Product": 1, "Untraced": 2, "Other": 1}
    assert not any(module._forward_hooks for module in found.workload.model.modules())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = Projection(), Projection(), Projection()

    def forward(self, x):
        q, k, v = (y.view(1, -1, 4, WIDTH // 4).transpose(1, 2) for y in (self.q(x), self.k(x), self.v(x)))
        return F.scaled_dot_product_attention(q, k, v)


def test_a_region_gets_the_time_of_its_nodes(products_counted):
    found = profiled(nn.Sequential(Attention()), rows(), run="compile")
    region = "Attention.projections_region"
    assert products(found)[region] == products(found)["Projection"] == 3
    assert found.profile.cost_of("w.Projection", outside=[f"w.{region}"]) == 0


def test_a_quick_profile_has_the_same_sites_and_compiles_nothing(monkeypatch):
    workload = workload_of(nn.Sequential(Attention()), rows(), run="compile")
    sites = {site.id for site in profile_workload(workload).sites}
    monkeypatch.setattr(compiled_step, "_inductor", None)
    quick = profile_workload(workload, quick=True)
    assert {site.id for site in quick.sites} == sites and not (quick.is_compiled or quick.why_eager)


def test_graphs_that_run_with_no_ranges_get_eager_times(monkeypatch):
    monkeypatch.setattr(compiled_step, "_inductor", lambda: lambda module, *_: module.forward)
    found = profiled(nn.Sequential(Product()), rows(), run="compile")
    assert "no kernel" in found.profile.why_eager and found.site("Product").total_share > 0


def test_with_no_compiler_the_times_are_eager_and_regions_are_found(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        found = profiled(nn.Sequential(LongNorm(), Attention()), rows(), rows(256), run="compile")
    assert not found.profile.is_compiled and "compiler" in found.profile.why_eager
    assert "an eager step" in printed(found.profile) and "cannot be compiled here" in printed(found.profile)
    assert "profiling an eager step" in caplog.text
    assert found.site("LongNorm").share > 0 and any(site.target.pattern for site in found.profile.sites)


@pytest.mark.gpu
def test_on_a_gpu_triton_and_library_kernels_find_their_sites():
    device, run = torch.device("cuda", 0), "compile+cuda-graph"
    model = nn.Sequential(Product(), LongNorm(), Other(), nn.LayerNorm(WIDTH), Projection(), Mean()).to(
        device
    )
    x = rows(1 << 16, device)
    eager, compiled = (profiled(model, x, device=device, step="train", run=way) for way in ("eager", run))
    share = shares(compiled)
    assert 0 < share["LongNorm"] < eager.site("LongNorm").share / 2 and share["LayerNorm"] > 0
    assert share["Other"] > 1.2 * share["Product"]  # the first needs no gradient for its input
    assert compiled.profile.uncovered < 0.2 and compiled.profile.device_us < eager.profile.device_us
