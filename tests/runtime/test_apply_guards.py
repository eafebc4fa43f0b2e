"""A kernel runs only on what it was judged on. Anything else gives what the original gives."""

import copy
import functools
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import MARK, kernel_source, plain_llama, profiled, run, unsettle
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from autokernel_ci import BindingWarning, apply, hits, remove
from autokernel_ci.runtime.adapter import Adapter, Call, Value, const
from autokernel_ci.runtime.guard import Form, Guard, TensorSlot

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))
        self.eps = 1e-6
        self.config = SimpleNamespace(offset=0.0)

    def forward(self, x):
        return (
            x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (self.weight + self.config.offset)
        )


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24, bias=False), nn.Linear(24, 16)
        self.act = functools.partial(F.gelu, approximate="tanh")
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.down(self.act(self.up(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), MLP()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x.sum(-1, keepdim=True)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


X = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def found():
    return profiled(Net().eval(), (X,))


@pytest.fixture
def pair(found, tmp_path):
    found.bind(tmp_path, "Norm", "MLP")
    model = unsettle(Net()).eval()
    twin = copy.deepcopy(model)
    return apply(model, root=tmp_path), twin


def taken(model, earlier_calls=0):
    return {site.removeprefix("w.") for site, count in hits(model).items() if count > earlier_calls}


def new_data(change):
    return lambda net: setattr(net.norm.weight, "data", change(net.norm.weight.data))


def widen(net):
    net.mlp.up.weight, net.mlp.down.weight = (
        nn.Parameter(torch.ones(40, 16)),
        nn.Parameter(torch.ones(16, 40)),
    )


CHANGES = {
    "nothing": (lambda net: None, {"Norm", "MLP"}),
    "hook on the site": (lambda net: net.mlp.register_forward_hook(lambda m, a, y: -y), {"Norm", "MLP"}),
    "pre-hook on the site": (
        lambda net: net.norm.register_forward_pre_hook(lambda m, a: -a[0]),
        {"Norm", "MLP"},
    ),
    "hook on a child": (lambda net: net.mlp.up.register_forward_hook(lambda m, a, y: -y), {"Norm"}),
    "pre-hook on a child": (lambda net: net.mlp.down.register_forward_pre_hook(lambda m, a: -a[0]), {"Norm"}),
    "child wrapped": (lambda net: setattr(net.mlp, "up", Lora(net.mlp.up)), {"Norm"}),
    "child's forward patched": (lambda net: setattr(net.mlp.dropout, "forward", torch.neg), {"Norm"}),
    "bias added": (lambda net: setattr(net.mlp.up, "bias", nn.Parameter(torch.ones(24))), {"Norm"}),
    "bias dropped": (lambda net: setattr(net.mlp.down, "bias", None), {"Norm"}),
    "weights resized": (widen, {"Norm"}),
    "data doubled": (new_data(lambda data: 2 * data), {"Norm", "MLP"}),
    "data resized": (new_data(lambda data: data[:1]), {"MLP"}),
    "data in bf16": (new_data(torch.Tensor.bfloat16), {"MLP"}),
    "data with a sign to apply": (new_data(lambda data: torch.complex(data, data).conj().imag), {"MLP"}),
    "activation": (
        lambda net: setattr(net.mlp, "act", functools.partial(F.gelu, approximate="none")),
        {"Norm"},
    ),
    "activation as a module": (lambda net: setattr(net.mlp, "act", nn.ReLU()), {"Norm"}),
    "eps": (lambda net: setattr(net.norm, "eps", 0.5), {"MLP"}),
    "eps as a tensor": (lambda net: setattr(net.norm, "eps", torch.full((16,), 0.5)), {"MLP"}),
    "config": (lambda net: setattr(net.norm.config, "offset", 1.0), {"MLP"}),
    "training": (lambda net: net.train(), {"Norm"}),
    "dropout alone in training": (lambda net: net.mlp.dropout.train(), {"Norm"}),
    "child parametrized": (
        lambda net: parametrize.register_parametrization(net.mlp.up, "weight", Doubled()),
        {"Norm"},
    ),
}


@pytest.mark.parametrize("earlier_calls", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_apply_has_its_effect(change, earlier_calls, pair, request):
    if not earlier_calls:  # then no call has matched the binding
        request.getfixturevalue("binding_warnings_ignored")
    results = []
    for net in pair:
        if earlier_calls:
            run(net, (X,))
        CHANGES[change][0](net)
        torch.manual_seed(0)
        results.append(run(net, (X,)))
    assert_close(*results, rtol=1e-5, atol=1e-4)
    assert taken(pair[0], earlier_calls) == CHANGES[change][1]


def test_a_change_after_compiling_has_its_effect(pair):
    torch._dynamo.reset()
    model, twin = pair
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(run(compiled, (X,)), run(twin, (X,)))
    assert taken(model) == {"Norm", "MLP"}
    for net in pair:
        net.norm.config.offset, net.mlp.up = 1.0, Lora(net.mlp.up)
    assert_close(run(compiled, (X,)), run(twin, (X,)))


@pytest.mark.parametrize("change", ["hook on a child", "pre-hook on a child"])
def test_a_hook_after_compiling_has_its_effect_if_dynamo_guards_hooks(change, pair):
    torch._dynamo.reset()
    model, twin = pair
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        run(compiled, (X,))
        assert taken(model) == {"Norm", "MLP"}
        for net in pair:
            CHANGES[change][0](net)
        assert_close(run(compiled, (X,)), run(twin, (X,)))


def test_a_global_hook_sees_the_children(pair):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        run(pair[0], (X,))
    assert pair[0].mlp.up in seen


@pytest.mark.usefixtures("binding_warnings_ignored")
def test_remove_reaches_a_site_that_was_parametrized_after_apply(pair):
    for net in pair:
        parametrize.register_parametrization(net.norm, "weight", Doubled())
    assert_close(run(pair[0], (X,)), run(pair[1], (X,)))
    assert hits(remove(pair[0])) == {}
    assert_close(run(pair[0], (X,)), run(pair[1], (X,)), rtol=0, atol=0)


def test_dropout_that_was_off_in_a_training_site_must_stay_off(tmp_path):
    model = Net().train()
    model.mlp.dropout.eval()
    profiled(model, (X,)).bind(tmp_path, "MLP")
    run(apply(model, root=tmp_path), (X,))
    run(model.train(), (X,))
    assert hits(model) == {"w.MLP": 1}


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (X[:1, :1], {"Norm", "MLP"}),
        (X.transpose(0, 1), {"Norm", "MLP"}),
        (X[0], set()),
        (X[:, :0], set()),
        (X.bfloat16(), {"MLP"}),
    ],
    ids=["one row", "transposed", "another rank", "empty", "bf16 with fp32 weights"],
)
def test_other_inputs(x, expected, pair):
    assert_close(run(pair[0], (x,)), run(pair[1], (x,)))
    assert taken(pair[0]) == expected


def test_a_wrong_input_raises_what_the_original_raises(pair):
    with pytest.raises(RuntimeError, match="must match the size"):
        run(pair[0], (X[..., :7],))


def test_autocast_gives_the_originals_values_and_dtype(pair):
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(run(net.mlp, (X,)) for net in pair), rtol=0, atol=0)
    assert not taken(pair[0])


@pytest.mark.parametrize("needs", ["weights", "input"])
def test_gradients_come_from_the_original_when_the_kernel_has_none(needs, pair):
    gradients = []
    for net in pair:
        x = X.clone().requires_grad_(needs == "input")
        net.requires_grad_(needs == "weights")(x).sum().backward()
        gradients.append([x.grad, *(weight.grad for weight in net.parameters())])
    assert_close(*gradients, rtol=0, atol=0)
    assert not taken(pair[0])


def test_a_frozen_model_and_inference_mode_need_no_gradient(pair):
    model, _ = pair
    with torch.inference_mode():
        model(X)
    model.requires_grad_(False)(X)
    assert hits(model) == {"w.Norm": 2, "w.MLP": 2}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_and_tracers_see_the_original(pair):
    pair[0].requires_grad_(False)(X)

    def dual(net):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(
                net(torch.autograd.forward_ad.make_dual(X, X))
            ).tangent

    for transform in (
        dual,
        lambda net: torch.vmap(net)(X[None]),
        lambda net: torch.vmap(lambda scale: scale * net(X))(torch.ones(2)),
        lambda net: torch.jit.trace(net, X, check_trace=False)(X),
        lambda net: torch.fx.symbolic_trace(net)(X),
    ):
        assert_close(*(transform(net.requires_grad_(False)) for net in pair), rtol=0, atol=0)
    assert hits(pair[0]) == {"w.Norm": 1, "w.MLP": 1}


def test_sizes_outside_the_guards_range_run_the_original(found, tmp_path):
    found.bind(tmp_path, "Norm", elements=((32, 64),))
    model = apply(Net().eval(), root=tmp_path)
    counts = []
    for rows in (1, 2, 4, 5):
        run(model, (X[:1, :rows],))
        counts.append(hits(model)["w.Norm"])
    assert counts == [0, 1, 2, 2]


def test_supports_declines_a_call(found, tmp_path):
    source = kernel_source("rmsnorm") + "supports = lambda x, *_: len(x) == 1\n"
    found.bind(tmp_path, "Norm", source=source)
    model = apply(Net(), root=tmp_path)
    run(model.norm, (X,))
    assert hits(model) == {"w.Norm": 0}
    run(model.norm, (X[:1],))
    assert hits(model) == {"w.Norm": 1}


def test_a_kernel_that_raises_falls_back_with_one_warning(found, tmp_path):
    found.bind(tmp_path, "Norm", source="def kernel_fn(*_):\n    raise ValueError('no such tile')\n")
    model = Net().eval()
    expected = run(model, (X,))
    apply(model, root=tmp_path)
    with pytest.warns(BindingWarning, match="w.Norm raised.*no such tile") as caught:
        assert_close([run(model, (X,)) for _ in range(3)], [expected] * 3)
    assert len(caught) == 1
    assert hits(model) == {"w.Norm": 0}


def test_a_kernel_of_no_family_can_call_the_original_eagerly_and_compiled(tmp_path):
    torch._dynamo.reset()
    model = nn.Sequential(Net()).eval()
    expected = run(model, (X,))
    profiled(model, (X,)).bind(tmp_path, "Net")
    apply(model, root=tmp_path)
    assert_close(run(model, (X,)), expected)
    assert_close(run(torch.compile(model, fullgraph=True, backend="eager"), (X,)), expected)
    assert hits(model) == {"w.Net": 2}


def test_a_kernel_that_raises_under_compile_falls_back_with_one_warning(found, tmp_path):
    torch._dynamo.reset()
    source = kernel_source("rmsnorm").replace(
        "    return compute(",
        "    if torch.compiler.is_dynamo_compiling(): raise ValueError\n    return compute(",
    )
    found.bind(tmp_path, "Norm", source=source)
    model = nn.Sequential(Net(), Net()).eval()
    expected = run(model, (X,))
    compiled = torch.compile(apply(model, root=tmp_path), fullgraph=True, backend="eager")
    with pytest.warns(BindingWarning, match="w.Norm raised under torch.compile") as caught:
        assert_close(run(compiled, (X,)), expected)
    assert [warning.category for warning in caught].count(BindingWarning) == 1


def test_a_call_that_the_original_rejects_too_does_not_retire_the_kernel(tmp_path):
    model, inputs = plain_llama()
    profiled(model, inputs).bind(tmp_path, "cross_entropy")
    apply(model, root=tmp_path)
    with pytest.raises(IndexError, match="out of bounds"):
        run(model, inputs | {"targets": inputs["targets"] + 50})
    run(model, inputs)
    assert hits(model) == {"w.cross_entropy": 1}
    remove(model)


def test_sizes_that_were_varied_together_must_be_equal():
    slot = TensorSlot(torch.float32, (None, 16))
    guard = Guard("cpu", (Form((slot,), {"k": slot}, equal=(((0, 0), (1, 0)),)),), {})
    assert Guard.from_json(json.loads(json.dumps(guard.to_json()))) == guard
    assert guard.accepts((X[0],), {"k": X[1]})
    assert not guard.accepts((X[0, :1],), {"k": X[1]})


def test_a_constant_of_the_class_is_a_setting(tmp_path):
    class Shared(nn.LayerNorm):
        floor = 3e-4

        def forward(self, x):
            return F.layer_norm(x, (16,), self.weight, self.bias, self.floor)

    model = nn.Sequential(Shared(16))
    source = "from torch.nn.functional import layer_norm\n"
    source += "kernel_fn = lambda x, weight, bias, eps: layer_norm(x, (16,), weight, bias, eps)\n"
    profiled(model, (X,)).bind(tmp_path, "Shared", source=source)
    before = run(apply(model, root=tmp_path), (X,))
    Shared.floor = 0.5
    assert not torch.allclose(run(model, (X,)), before)
    assert hits(model) == {"w.Shared": 1}
    with pytest.warns(BindingWarning, match="w.Shared: it does not compute what the kernel was judged on"):
        run(apply(model, root=tmp_path), (X,))


def test_a_view_with_its_sign_still_to_apply_runs_the_original(pair):
    x = torch.complex(X, X).conj().imag
    assert_close(*(run(net, (x,)) for net in pair), rtol=1e-5, atol=1e-4)
    assert x.is_neg() and taken(pair[0]) == {"MLP"}


def test_a_replica_whose_weights_are_plain_attributes_runs_the_kernel(pair):
    """DataParallel makes such a replica."""
    model, twin = pair
    for module in model.modules():
        vars(module).update({name: w if w is None else w.detach() for name, w in module._parameters.items()})
        module._parameters = {}
    assert_close(run(model, (X,)), run(twin, (X,)), rtol=1e-5, atol=1e-4)
    assert taken(model) == {"Norm", "MLP"}


@pytest.mark.parametrize(
    "text", ["'] or True or ['", '"\nraise SystemExit\n', "\\", "{0}\0\ud800", "class", "ª"]
)
def test_names_and_constants_stay_text(text):
    guard = Guard("cpu", (Form((TensorSlot(torch.float32, (3, None, 16)),), {text: (text, 0.5)}),), {})
    assert guard.accepts((X,), {text: [text, 0.5]})
    assert not guard.accepts((X,), {text: ["other", 0.5]})
    assert not guard.accepts((X,), {"other": [text, 0.5]})
    adapter = Adapter((Call((const(text),), {text: Value("arg", text)}),))
    call = adapter.caller(lambda *args, **kwargs: (args, kwargs), None, None)
    assert call(None, (), {text: 1}) == ((text,), {text: 1})


def test_models_whose_checks_share_code_keep_their_own_under_compile(found, tmp_path):
    found.bind(tmp_path, "Norm", "MLP")
    nets, graphs = [apply(unsettle(Net()).eval(), root=tmp_path) for _ in range(2)], []
    nets.append(copy.deepcopy(nets[0]))
    nets[2].norm.eps = 0.5
    torch.compiler.reset()
    for net in nets:
        compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        assert_close(run(compiled, (X,)), run(remove(copy.deepcopy(net)), (X,)), rtol=1e-5, atol=1e-4)
    assert [graph.code.count(f".{MARK}(") for graph in graphs] == [2, 2, 1]
