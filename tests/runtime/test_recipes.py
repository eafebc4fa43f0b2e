"""A model under a recipe gives what the plain model gives, whatever is done to it."""

import copy
import gc
import io
import pickle
import random
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from recipe_helpers import Block, Net, applied, recipe_for, taken, write_recipe

import autokernel_ci
from autokernel_ci.runtime.recipe import parse_recipe
from autokernel_ci.runtime.recipes.compiled_part import MOST_COMPILATIONS
from autokernel_ci.runtime.swap import attached

pytestmark = pytest.mark.usefixtures("quick_compiler")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WAYS = [
    pytest.param("cpu", "blocks.*", [], id="blocks"),
    pytest.param("cpu", "", ["drop-masks"], id="whole"),
    pytest.param("cuda", "blocks.*", ["cuda-graphs"], id="blocks in graphs", marks=pytest.mark.gpu),
    pytest.param("cuda", "", ["drop-masks", "cuda-graphs"], id="whole in a graph", marks=pytest.mark.gpu),
]
each_way = pytest.mark.parametrize(("device", "path", "options"), WAYS)


def assert_alike(ours, plain, x, calls=4):
    """Often enough for a CUDA graph to be captured, replayed and started early."""
    for _ in range(calls):
        x = torch.randn_like(x)
        torch.testing.assert_close(ours(x), plain(x), atol=1e-4, rtol=1e-4)


@each_way
@torch.no_grad()
def test_fifty_random_sizes_match_and_compile_a_few_times(tmp_path, compiled_graphs, device, path, options):
    ours, plain = applied(tmp_path, device, path, options)
    draw = random.Random(0)
    for _ in range(50):
        assert_alike(ours, plain, torch.empty(draw.randint(1, 5), draw.randint(1, 9), 8, device=device), 1)
    assert taken(ours) == 50 * (2 if path else 1)
    assert 2 <= len(compiled_graphs) <= 6


CHANGES = {
    "a weight written in place": lambda net: net.blocks[0].up.weight.data.mul_(2),
    "a weight's data replaced": lambda net: setattr(w := net.blocks[1].up.weight, "data", w.data * 2),
    "a new weight": lambda net: setattr(up := net.blocks[1].up, "weight", torch.nn.Parameter(up.weight * 3)),
    "an attribute": lambda net: setattr(net.blocks[1], "scale", 4.0),
    "a child": lambda net: setattr(net.blocks[0], "act", torch.nn.Tanh()),
    "a hook": lambda net: net.blocks[1].up.register_forward_hook(lambda module, args, out: out * 3),
    "a hook before": lambda net: net.blocks[0].up.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "a hook that breaks the graph": lambda net: net.blocks[0].up.register_forward_hook(
        lambda module, args, out: out + (out.sum().item() > 1e9) + len(str(out.tolist())[:1])
    ),
    "a child's forward": lambda net: setattr(net.blocks[0].act, "forward", torch.sigmoid),
}


@each_way
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_change_after_the_first_calls_counts(tmp_path, change, device, path, options):
    ours, plain = applied(tmp_path, device, path, options)
    x = torch.randn(2, 5, 8, device=device)
    assert_alike(ours, plain, x)
    before = ours(x)
    change(ours), change(plain)
    assert not torch.allclose(plain(x), before, atol=1e-3)
    assert_alike(ours, plain, x)
    assert taken(ours)


@each_way
@torch.no_grad()
def test_a_global_hook_counts_and_so_does_its_removal(tmp_path, device, path, options):
    ours, plain = applied(tmp_path, device, path, options)
    x = torch.randn(2, 5, 8, device=device)
    assert_alike(ours, plain, x)

    def double(module, args, out):
        return out * 2 if isinstance(module, torch.nn.Linear) else out

    with torch.nn.modules.module.register_module_forward_hook(double):
        assert_alike(ours, plain, x)
    assert_alike(ours, plain, x)


@each_way
@torch.no_grad()
def test_results_outlive_later_calls(tmp_path, device, path, options):
    ours, plain = applied(tmp_path, device, path, options)
    inputs = torch.randn(8, 2, 5, 8, device=device).unbind()
    results = [ours(x) for x in inputs]
    torch.testing.assert_close(results, [plain(x) for x in inputs], atol=1e-4, rtol=1e-4)
    assert ("0 calls replayed" not in autokernel_ci.explain(ours)) or not options


@each_way
def test_threads_share_a_model(tmp_path, device, path, options):
    ours, plain = applied(tmp_path, device, path, options)

    @torch.no_grad()
    def work(length):
        assert_alike(ours, plain, torch.empty(2, length, 8, device=device), 12)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [3, 3, 5, 7]))
    assert taken(ours) >= 40


@torch.no_grad()
def test_code_that_never_settles_runs_as_before_after_a_few_compilations(tmp_path, compiled_graphs):
    ours, plain = applied(tmp_path, "cpu", "", [])
    for number in range(MOST_COMPILATIONS + 3):
        ours.blocks[0].name = plain.blocks[0].name = "x" * number
        assert_alike(ours, plain, torch.empty(2, 5, 8), 1)
    assert len(compiled_graphs) == taken(ours) == MOST_COMPILATIONS
    assert "3 calls declined: the code has been compiled as often" in autokernel_ci.explain(ours)


@torch.no_grad()
def test_a_bad_call_raises_the_plain_error_and_later_calls_are_served(tmp_path):
    ours, plain = applied(tmp_path, "cpu", "", [])
    with pytest.raises(RuntimeError) as expected:
        plain(torch.randn(2, 5, 7))
    with pytest.raises(RuntimeError) as got:
        ours(torch.randn(2, 5, 7))
    assert (type(got.value), str(got.value)) == (type(expected.value), str(expected.value))
    assert_alike(ours, plain, torch.empty(2, 5, 8), 1)
    assert taken(ours) == 1


def test_a_call_with_gradients_is_left_alone_and_warned_of_once(tmp_path, compiled_graphs):
    ours, plain = applied(tmp_path, "cpu", "", [])
    with pytest.warns(
        autokernel_ci.BindingWarning, match="recipe for w has declined its first 100"
    ) as warned:
        assert_alike(ours, plain, torch.empty(1, 2, 8), 120)
    assert len(warned) == 1 and not compiled_graphs
    assert "a gradient is needed" in autokernel_ci.explain(ours)


@torch.no_grad()
def test_it_stands_aside_in_the_users_own_compile_and_sets_no_flag(tmp_path, compiled_graphs):
    ours, plain = applied(tmp_path, "cpu", "blocks.*", [])
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.compiler.config
    assert_alike(torch.compile(ours, backend="eager", fullgraph=True), plain, torch.empty(2, 5, 8), 1)
    assert not compiled_graphs and not taken(ours)
    before = [config.get_config_copy() for config in configs]
    assert_alike(ours, plain, torch.empty(2, 5, 8), 1)
    assert taken(ours) == 2 and [config.get_config_copy() for config in configs] == before


@pytest.mark.gpu
@torch.no_grad()
def test_it_stands_aside_in_the_users_own_capture(tmp_path):
    ours, plain = applied(tmp_path, "cuda", "", ["cuda-graphs"])
    x, graph = torch.randn(2, 5, 8, device="cuda"), torch.cuda.CUDAGraph()
    assert_alike(ours, plain, x)
    with torch.cuda.graph(graph):
        result = ours(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, plain(x), atol=1e-4, rtol=1e-4)
    assert "the caller is capturing" in autokernel_ci.explain(ours)


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.add_(x.sum((0, 1)))
        x.mul_(2)
        return super().forward(x) + self.total


class Noisy(Net):
    def forward(self, x):
        return super().forward(x) + torch.rand_like(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [Counting, Noisy])
@torch.no_grad()
def test_effects_happen_once_for_each_call(tmp_path, device, kind):
    ours, plain = applied(tmp_path, device, "", ["cuda-graphs"] * (device == "cuda"), kind=kind)
    mine, theirs = torch.empty(2, 2, 5, 8, device=device)
    mine, theirs = mine.clone(), theirs.clone()
    for seed in range(6):
        theirs.copy_(mine.normal_())
        results = [(torch.manual_seed(seed), net(x), x)[1:] for net, x in ((ours, mine), (plain, theirs))]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert taken(ours) == 6


@torch.no_grad()
def test_copies_pickles_and_remove(tmp_path):
    ours, plain = applied(tmp_path, "cpu", "blocks.*", [])
    x = torch.empty(2, 5, 8)
    assert_alike(ours, plain, x, 1)
    twin, other = copy.deepcopy(ours), copy.deepcopy(plain)
    for net in twin, other:
        net.blocks[0].up.weight.mul_(2)
    assert_alike(twin, other, x, 1)
    assert_alike(loaded := pickle.load(io.BytesIO(pickle.dumps(ours))), plain, x, 1)
    assert (taken(ours), taken(loaded)) == (4, 2)
    assert ours.state_dict().keys() == plain.state_dict().keys()
    assert type(autokernel_ci.remove(ours).blocks[0]) is Block and autokernel_ci.hits(ours) == {}


@pytest.mark.parametrize(("window", "dropped"), [(None, [True, True]), (2, [False, False, True])])
@torch.no_grad()
def test_only_a_needless_mask_is_dropped(tmp_path, compiled_graphs, window, dropped):
    ours, plain = applied(tmp_path, "cpu", "", ["drop-masks"])
    for block in (*ours.blocks, *plain.blocks):
        block.window = window
    for length in 5, 7, 2, 9:  # a window of two hides nothing more at a length of two
        assert_alike(ours, plain, torch.empty(2, length, 8), 1)
    assert ["is_causal = True" in graph.code for graph in compiled_graphs] == dropped


def test_a_recipe_for_another_size_of_model_is_not_used(tmp_path):
    write_recipe(tmp_path, recipe_for(Net(), "blocks.*"))
    with pytest.warns(autokernel_ci.BindingWarning, match="w.recipe: it is for another size of Block"):
        assert autokernel_ci.hits(autokernel_ci.apply(Net(width=4), root=tmp_path)) == {}
    with warnings.catch_warnings(action="error"):
        autokernel_ci.apply(torch.nn.Linear(2, 2), root=tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "upgrade autokernel-ci"),
        ('"options": []', '"options": ["post_grad_custom_pass"]', "the options are"),
        ('"step": "inference"', '"step": 3', "step must be"),
        ('"class"', '"kind"', "lacks the key 'class'"),
        ('"path": "blocks.*"', '"path": null', "must be strings"),
        ("{", "", "not valid JSON"),
    ],
)
def test_a_damaged_recipe_is_named_and_the_model_runs_as_before(tmp_path, old, new, cause):
    path = write_recipe(tmp_path, recipe_for(Net(), "blocks.*"))
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.warns(autokernel_ci.BindingWarning, match=cause):
        assert type(autokernel_ci.apply(Net(), root=tmp_path).blocks[0]) is Block


def test_a_recipe_reads_alike_however_it_was_saved():
    recipe = recipe_for(Net(), "blocks.*", ["cuda-graphs", "drop-masks"])
    saved = recipe.dumps().replace("\n", "\r\n")
    assert parse_recipe(saved.encode("utf-8-sig")) == parse_recipe(saved.encode("utf-16")) == recipe


@torch.no_grad()
def test_a_patch_of_one_of_torchs_layers_counts(tmp_path, monkeypatch):
    ours, plain = applied(tmp_path, "cpu", "blocks.*", [])
    assert_alike(ours, plain, x := torch.empty(2, 5, 8), 1)
    monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: 3 * x)
    assert_alike(ours, plain, x, 1)
    assert taken(ours) == 4


def test_a_compilation_leaves_another_threads_calls_and_random_numbers_alone(tmp_path):
    ours, _ = applied(tmp_path, "cpu", "", [])
    call, x, draws, done = torch.no_grad()(ours), torch.randn(2, 5, 8), [], threading.Event()
    others = [torch.randn(3, 4, 8), torch.randn(1, 1, 8)]
    call(x)

    def serve():
        while not done.wait(0.005):
            call(x)
            draws.append(torch.rand((), dtype=torch.float64).item())

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        for other in others:
            time.sleep(0.1)
            call(other)
        time.sleep(0.1)
        done.set()
        serving.result()
    assert len(set(draws)) == len(draws) > 3


@each_way
@torch.no_grad()
def test_remove_frees_what_a_recipe_holds(tmp_path, compiled_graphs, device, path, options):
    ours, plain = applied(tmp_path, device, path, [*options, "cuda-graphs"])
    assert_alike(ours, plain, torch.empty(2, 5, 8, device=device))
    running = attached(ours.get_submodule(path.replace("*", "0"))).steps[0][1].running
    held = [weakref.ref(each) for each in (running, running.graphs) if each]
    del running, compiled_graphs[:]
    autokernel_ci.remove(ours)
    gc.collect(), gc.collect()
    assert not any(reference() for reference in held)
