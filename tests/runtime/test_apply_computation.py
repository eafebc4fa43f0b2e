"""A kernel runs only where the user's code computes what the kernel was judged on."""

import contextlib
import copy
import cProfile
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import editable_model as editable
import numpy as np
import pytest
import torch
from binding_helpers import MARK, kernel_source, profiled, run
from editable_model import CHANGES, EDITS, NET, REWORDINGS, load, values
from torch import nn
from torch.testing import assert_close

from autokernel_ci import BindingWarning, apply, hits, remove
from autokernel_ci.runtime.admission import MAX_VARIANTS
from autokernel_ci.runtime.binding import read_binding

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")
may_warn = pytest.mark.usefixtures("binding_warnings_ignored")
X = values(3, 10)
ALL = {"w.Norm": 2, "w.MLP": 1}
START = "        gain = "


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return editable.bind(tmp_path_factory.mktemp("traced"))


@pytest.fixture(scope="module")
def untraced(tmp_path_factory):
    """As version 1 stored them."""
    return editable.bind(tmp_path_factory.mktemp("untraced"), traced=False)


@pytest.fixture(params=["traced", "untraced"])
def root(request):
    return request.getfixturevalue(request.param)


def taken(model, plain, x=X, function=None):
    """The calls that kernels take for one input, once the result is seen to be the plain model's."""
    before = hits(model)
    assert_close(run(function or model, (x,)), run(plain, (x,)))
    return {site: count - before[site] for site, count in hits(model).items() if count > before[site]}


def pair(source, root):
    return apply(source.build(), root=root), source.build()


def test_unchanged_code_runs_its_kernels_from_the_first_call(root, tmp_path):
    model, plain = pair(load(tmp_path), root)
    assert taken(model, plain) == taken(model, plain) == taken(model, plain, values(1, 1)) == ALL


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_lets_go_of_the_kernel_with_one_warning(edit, traced, tmp_path):
    model, plain = pair(load(tmp_path, EDITS[edit]), traced)
    with pytest.warns(BindingWarning, match="w.Norm: it does not compute") as caught:
        assert taken(model, plain) == taken(model, plain, values(2, 30)) == {"w.MLP": 1}
    assert len(caught) == 1


@may_warn
@pytest.mark.parametrize("edit", EDITS)
def test_with_no_trace_an_edit_that_changes_a_result_shows_in_the_comparison(edit, untraced, tmp_path):
    model, plain = pair(load(tmp_path, EDITS[edit]), untraced)
    run(model, (torch.zeros_like(X),))
    assert ("w.Norm" in taken(model, plain)) == (edit == "a constant by a hair")


@pytest.mark.parametrize("edit", REWORDINGS)
def test_other_words_for_the_same_maths_keep_the_kernel(edit, traced, tmp_path):
    assert taken(*pair(load(tmp_path, REWORDINGS[edit]), traced)) == ALL


@may_warn
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_has_its_effect(change, root, tmp_path):
    source, (make, site) = load(tmp_path), CHANGES[change]
    model = apply(source.build(), root=root)
    before = run(model, (X,))
    make(source, model)
    make(other := load(tmp_path), plain := other.build())
    assert taken(model, plain).get(f"w.{site}", 0) < ALL[f"w.{site}"]
    assert not torch.equal(run(model, (X,)), before)


def test_the_kernel_returns_with_the_old_value(traced, tmp_path):
    source = load(tmp_path)
    model, plain = pair(source, traced)
    for source.MODE, expected in [("rms", ALL), ("layer", {"w.MLP": 1}), ("rms", ALL)]:
        assert taken(model, plain) == expected


def test_an_entry_that_the_site_never_reads_may_change_on_every_call(traced, tmp_path):
    source = load(tmp_path)
    model, plain = pair(source, traced)
    for source.settings.TABLE["step"] in range(MAX_VARIANTS + 5):
        assert taken(model, plain) == ALL


def test_values_that_never_settle_end_in_one_warning(traced, tmp_path, monkeypatch):
    monkeypatch.setattr("autokernel_ci.runtime.admission.MAX_VARIANTS", 4)
    model, plain = pair(load(tmp_path), traced)
    with pytest.warns(
        BindingWarning, match="w.Norm: the Python values that it reads keep changing"
    ) as caught:
        for model[0].config.rope.longest in range(50, 60):
            ran = taken(model, plain)
    assert ran == {"w.Norm": 1, "w.MLP": 1} and len(caught) == 1


def test_a_patch_through_an_instances_class_outlasts_remove_and_can_be_undone(traced, tmp_path):
    source = load(tmp_path)
    model, plain = pair(source, traced)
    forward, before = source.Norm.forward, run(model, (X,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model[0]), "forward", lambda self, x: x)
        assert_close(run(model, (X,)), run(model[1], (X,)))
        assert_close(run(remove(copy.deepcopy(model)), (X,)), run(model[1], (X,)))
    assert source.Norm.forward is forward
    assert taken(model, plain) == ALL and torch.equal(run(model, (X,)), before)


def test_threads_that_make_first_calls_at_once_keep_their_own_answers(traced, tmp_path):
    source = load(tmp_path)
    models = [apply(source.build(), root=traced)]
    models += [copy.deepcopy(models[0]) for _ in range(5)]
    for model in models[1::2]:
        model[0].sign = -1
    with ThreadPoolExecutor(6) as pool, warnings.catch_warnings(action="ignore", category=BindingWarning):
        for x in (X, values(3, 20)):
            results = list(pool.map(run, models, [(x,)] * 6))
            assert_close(results, [run(remove(copy.deepcopy(model)), (x,)) for model in models])


class Mix(nn.Module):
    branches = False

    def forward(self, x, other):
        return x * 3 if self.branches and (other is x or hasattr(x, "scale")) else x + other


def test_code_may_tell_one_tensor_from_two_and_read_its_attributes(tmp_path, monkeypatch):
    profiled(Mix(), (X, X.clone())).bind(tmp_path, "Mix", source="kernel_fn = lambda module, x, y: x + y\n")
    model, tagged = apply(Mix(), root=tmp_path), X.clone()
    tagged.scale = 2
    calls = [(X, X.clone()), (X, X), (tagged, X)]
    assert_close([run(model, call) for call in calls], [2 * X] * 3)
    monkeypatch.setattr(Mix, "branches", True)
    assert_close([run(model, call) for call in calls * 2], [2 * X, 3 * X, 3 * X] * 2)
    assert hits(model) == {"w.Mix": 5}


@may_warn
def test_a_branch_on_the_length_is_followed_within_one_bucket(root, tmp_path):
    model, plain = pair(load(tmp_path), root)
    for length in (33, 40, 41, 39, 64, 10, 2048):
        assert taken(model, plain, values(2, length)) == (ALL if length <= 40 else {"w.MLP": 1}), length


def test_a_constant_that_has_become_a_size_holds_at_that_size_alone(tmp_path):
    constant = NET, "y if self.sign", "y * 12 / 12 if self.sign"
    editable.bind(tmp_path, constant)
    model, plain = pair(load(tmp_path, (NET, "y if self.sign", "y * x.shape[1] / 12 if self.sign")), tmp_path)
    assert taken(model, plain, values(3, 12)) == ALL
    assert taken(model, plain, values(3, 13)) == {"w.MLP": 1}


def test_a_trace_holds_at_other_sizes_where_its_constants_follow_them(tmp_path):
    reshaped = NET, "y if self.sign", "y.view(x.shape[0] * x.shape[1], 16).view(x.shape) if self.sign"
    editable.bind(tmp_path, reshaped)
    (trace,) = read_binding(next(tmp_path.glob("kernels/*/w.Norm/binding.json"))).traces
    assert any("{x0_0*x0_1}" in line or "{x0_1*x0_0}" in line for line in trace)
    model, plain = pair(load(tmp_path, reshaped), tmp_path)
    assert all(
        taken(model, plain, values(*sizes)) == ALL for sizes in [(1, 1), (1, 7), (5, 1), (4, 9), (4, 11)]
    )


ALL_ONES = NET, '"keep", None', '"keep", torch.ones(16, dtype=torch.bool)'


def test_a_site_whose_buffer_the_family_would_ignore_is_of_no_family(tmp_path):
    assert profiled(load(tmp_path).build(), (X,)).site("Norm").family == "rmsnorm"
    assert profiled(load(tmp_path, ALL_ONES).build(), (X,)).site("Norm").family is None


@pytest.mark.parametrize("traced", [True, False])
def test_a_kernel_that_ignores_a_buffer_runs_while_the_buffer_keeps_its_values(traced, tmp_path):
    source = load(tmp_path, ALL_ONES)
    ignoring = "import torch\nkernel_fn = lambda module, x: torch.rms_norm(x, (16,), module.weight, 1e-6)\n"
    profiled(source.build(), (X,)).bind(tmp_path, "Norm", source=ignoring, traced=traced)
    model, plain = pair(source, tmp_path)
    assert taken(model, plain) == {"w.Norm": 2}
    for net in (model, plain):
        net[2].keep.data[3] = False
    assert taken(model, plain) == {"w.Norm": 1}


def test_a_kernel_that_reads_the_mode_runs_only_in_the_one_that_it_was_judged_in(tmp_path):
    source = load(tmp_path, ALL_ONES)
    kernel = "def kernel_fn(module, x):\n    assert not module.training\n    return module.forward(x)\n"
    profiled(source.build(), (X,)).bind(tmp_path, "Norm", source=kernel)
    model, plain = pair(source, tmp_path)
    for training in (False, True, False):
        assert taken(model.train(training), plain) == ({} if training else {"w.Norm": 2})


def test_a_kernel_that_reads_the_buffer_follows_it(tmp_path):
    source = load(tmp_path, ALL_ONES)
    profiled(source.build(), (X,)).bind(tmp_path, "Norm")
    model, plain = pair(source, tmp_path)
    assert taken(model, plain) == {"w.Norm": 2}
    for net in (model, plain):
        net[2].keep.data[3] = False
    assert taken(model, plain) == {"w.Norm": 2}


UNTRACEABLE = {
    "if x.abs().max() > 100: x = x / 100": "reads a tensor's values",
    "x = x * len(x[x > 100])": "reads a tensor's values",
    "x = torch.from_numpy(x.numpy())": "reads a tensor's values",
    "x = x * SCALE": "neither an argument nor an attribute",
    "SEEN.append(x)": "changes Python state",
    "self.calls = getattr(self, 'calls', 0) + 1": "changes Python state",
    "type(self).calls = getattr(self, 'calls', 0) + 1": "changes Python state",
    "COUNTS[0] += 1; x = x * int(COUNTS[0])": "changes Python state",
    "x = x * len(__import__('pathlib').Path(__file__).read_text())": "opens a file",
    "self.weight.data.mul_(2)": "changes a parameter",
}


@pytest.mark.parametrize("line", UNTRACEABLE)
def test_code_that_no_trace_stands_for_runs_as_it_is_and_only_once(line, traced, tmp_path):
    state = "SEEN, SCALE, COUNTS = [], torch.ones(16), __import__('numpy').ones(1)"
    edits = (NET, START, f"        {line}\n{START}"), (NET, "SEEN = []", state)
    source, other = load(tmp_path, *edits), load(tmp_path, *edits)
    model, plain = apply(source.build(), root=traced), other.build()
    with pytest.warns(BindingWarning, match=UNTRACEABLE[line]):
        assert taken(model, plain) == taken(model, plain, 1000 * X) == {"w.MLP": 1}
    assert len(source.SEEN) == len(other.SEEN)
    assert getattr(model[0], "calls", 0) == getattr(plain[0], "calls", 0)
    assert profiled(plain, (X,)).site("Norm").obstacle


@pytest.mark.parametrize(
    "draw", ["torch.rand(())", "__import__('random').uniform(0, 1)", "__import__('numpy').random.rand()"]
)
def test_the_checks_leave_the_random_generators_as_they_were(draw, traced, tmp_path):
    model, plain = pair(load(tmp_path, (NET, START, f"        x = x + {draw}\n{START}")), traced)
    results = []
    for net in (model, plain):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(5)
        results.append([run(net, (X,)), torch.rand(()).item(), random.random(), np.random.rand()])
    assert_close(*results)
    assert hits(model) == {"w.Norm": 0, "w.MLP": 1}


class Tracked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(10)

    def forward(self, x):
        return self.norm(x.mul_(2))


def test_the_checks_leave_buffers_and_arguments_to_the_one_real_call(tmp_path):
    plain = nn.Sequential(Tracked())
    profiled(copy.deepcopy(plain), (X.clone(),)).bind(tmp_path, "Tracked")
    model, x, y = apply(copy.deepcopy(plain), root=tmp_path), X.clone(), X.clone()
    assert_close([run(model, (x,)), x, model.state_dict()], [run(plain, (y,)), y, plain.state_dict()])
    assert hits(model) == {"w.Tracked": 1}


@pytest.mark.parametrize(
    "wrong", ["compute(*args).mul(1.001)", "compute(*args).clamp(max=2)", "compute(*args).double()"]
)
def test_a_kernel_that_differs_on_its_first_call_is_retired(wrong, tmp_path):
    source = load(tmp_path)
    kernel = kernel_source("rmsnorm").replace("compute(*args, **kwargs)", wrong)
    profiled(source.build(), (X,)).bind(tmp_path, "Norm", source=kernel)
    model, plain = pair(source, tmp_path)
    with pytest.warns(BindingWarning, match="w.Norm differs") as caught:
        assert taken(model, plain) == taken(model, plain, values(1, 1)) == {}
    assert len(caught) == 1


def test_each_bucket_gets_its_own_comparison(tmp_path):
    source = load(tmp_path)
    kernel = kernel_source("rmsnorm").replace(f".{MARK}()", ".mul(1 + (args[0].shape[1] > 16))")
    profiled(source.build(), (X,)).bind(tmp_path, "Norm", source=kernel)
    model, plain = pair(source, tmp_path)
    assert taken(model, plain) == {"w.Norm": 2}
    with pytest.warns(BindingWarning, match="w.Norm differs"):
        assert taken(model, plain, values(3, 17)) == {}


def test_a_profiler_keeps_running_through_the_checks(traced, tmp_path):
    model, plain = pair(load(tmp_path), traced)
    with cProfile.Profile() as profile:
        assert taken(model, plain) == ALL
        hits(plain)
    assert sum(entry.callcount for entry in profile.getstats() if entry.code is hits.__code__) == 3


class Compiled:
    def __init__(self, model, **options):
        torch.compiler.reset()
        self.function, self.code = torch.compile(model, fullgraph=True, backend=self.backend, **options), ""

    def backend(self, graph, inputs):
        self.code = graph.code
        return graph.forward


@may_warn
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_follows_branches_and_changes(dynamic, root, tmp_path):
    source = load(tmp_path)
    model, plain = pair(source, root)
    compiled = Compiled(model, dynamic=dynamic)
    assert taken(model, plain, X, compiled.function) == ALL
    assert (compiled.code.count(f".{MARK}("), compiled.code.count("rsqrt")) == (3, 0)
    assert taken(model, plain, values(3, 41), compiled.function) == {"w.MLP": 1}
    for source.settings.EPS in (0.5, 1e-6, 0.25):
        taken(model, plain, X, compiled.function)
        taken(model, plain, values(3, 11), compiled.function) if dynamic else None


def test_a_branch_that_only_compiled_code_takes_is_followed(traced, tmp_path):
    edit = NET, START, f"        x = x + 1 if torch.compiler.is_dynamo_compiling() else x\n{START}"
    model, plain = pair(load(tmp_path, edit), traced)
    assert taken(model, plain) == ALL
    assert taken(model, torch.compile(plain, backend="eager"), X, Compiled(model).function) == {"w.MLP": 1}


def test_a_change_made_inside_the_compiled_code_is_followed(traced, tmp_path):
    def shifted(net):
        def forward(x):
            net[0].options["unit_offset"] = True
            y = net(x)
            net[0].options["unit_offset"] = False
            return y

        return forward

    model, plain = pair(load(tmp_path), traced)
    assert taken(model, shifted(plain), X, Compiled(shifted(model)).function) == {"w.Norm": 1, "w.MLP": 1}


def test_a_size_that_depends_on_the_data_compiles_with_the_original(traced, tmp_path):
    def routed(net):
        return lambda x: net[1](x[x[:, 0, 0] > 0])

    model, plain = pair(load(tmp_path), traced)
    assert taken(model, routed(plain), X, Compiled(routed(model)).function) == {}


@pytest.mark.parametrize("seed", range(25))
def test_after_random_edits_the_applied_model_equals_the_plain_one(seed, traced, tmp_path):
    rng = random.Random(seed)
    pool = [*REWORDINGS.values(), *EDITS.values(), (NET, "longest=40", f"longest={rng.randint(2, 70)}")]
    edits, text = [], dict(editable.FILES)
    for name, old, new in rng.sample(pool, rng.choice([0, 0, 1, 1, 2])):
        if old in text[name]:
            text[name] = text[name].replace(old, new)
            edits.append((name, old, new))
    source, other = load(tmp_path, *edits), load(tmp_path, *edits)
    model, plain, changes = source.build(), other.build(), list(CHANGES.values())
    rng.shuffle(changes)
    applied_at = rng.randrange(3)
    with warnings.catch_warnings(action="ignore", category=BindingWarning):
        for step in range(8):
            if step == applied_at:
                apply(model, root=traced)
            is_pristine = len(changes) == len(CHANGES) and all(e in REWORDINGS.values() for e in edits)
            x = values(rng.choice([1, 2, 5]), rng.choice([1, rng.randint(2, 80)]))
            ran = taken(model, plain, x)
            assert ran == ALL or not (is_pristine and step >= applied_at and x.shape[1] <= 40)
            if rng.random() < 0.4:
                make = changes.pop()[0]
                with contextlib.suppress(AttributeError):  # an earlier change has taken its object away
                    make(source, model)
                    make(other, plain)


@pytest.mark.gpu
def test_a_capture_runs_the_original_for_a_bucket_that_has_not_been_checked(tmp_path):
    device, source = torch.device("cuda", 0), load(tmp_path)
    plain = source.build().to(device)
    profiled(plain, (X.to(device),), device=device).bind(tmp_path, "Norm", "MLP")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    assert taken(model, plain, X.to(device)) == ALL
    for length, expected in [(10, ALL), (11, ALL), (30, dict.fromkeys(ALL, 0))]:
        x, graph, before = values(3, length).to(device), torch.cuda.CUDAGraph(), hits(model)
        with torch.cuda.graph(graph):
            result = run(model, (x,))
        x.mul_(2).add_(1)
        graph.replay()
        assert_close(result, run(plain, (x,)))
        assert {site: count - before[site] for site, count in hits(model).items()} == expected
    assert taken(model, plain, x) == ALL
