"""An applied model is an ordinary model to torch's tools and to other libraries."""

import copy
import json
import shutil
import sys

import pytest
import stock_models
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from binding_helpers import CPU, import_file, kernel_source, profiled, run, unsettle
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autokernel_ci import apply, hits, remove
from autokernel_ci.project.library import LIBRARY

pytestmark = pytest.mark.filterwarnings("error::autokernel_ci.BindingWarning", "ignore::DeprecationWarning")
X = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))
SOURCE = """
import math

import torch
import torch.nn.functional as F
from torch import nn


def halved(x):
    return x * math.sqrt(0.25)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + math.pow(10.0, -6)))


class Block(nn.Module):
    def forward(self, x):
        return x + halved(F.gelu(x))
"""
# Its result is contiguous whatever it is given, and no tracer sees how it is made.
OPAQUE = """
import numpy, torch

def kernel_fn(x, weight, eps):
    values = numpy.ascontiguousarray(x.detach().numpy())
    result = values / numpy.sqrt((values**2).mean(-1, keepdims=True) + eps) * weight.detach().numpy()
    return torch.from_numpy(result)
"""
ALL = {"w.Norm": 1, "w.Sequential-2": 1, "w.halved": 1, "w.gelu": 1}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    return import_file(tmp_path / "net.py", "ordinary_net")


@pytest.fixture
def pair(source, tmp_path):
    plain = nn.Sequential(source.Norm(), nn.Sequential(nn.Tanh(), nn.Linear(16, 16)), source.Block()).eval()
    found = profiled(plain, (X,))
    found.bind(tmp_path, "Norm", source=OPAQUE)
    found.bind(tmp_path, "Sequential-2")
    found.bind(tmp_path, "halved", source="kernel_fn = lambda x: x / 2\n")
    found.bind(tmp_path, "gelu", source="import torch\nkernel_fn = lambda x: torch.nn.functional.gelu(x)\n")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    assert_close(run(model, (X,)), run(plain, (X,)))
    assert hits(model) == ALL
    yield model, plain
    remove(model)


def test_a_slice_and_a_new_instance_are_plain_modules(pair):
    model, plain = pair
    assert_close(run(model[1][:1], (X,)), X.tanh())
    assert_close(run(type(model[1])(nn.ReLU()), (X,)), X.relu())
    assert_close(run(model[:2], (X,)), run(plain[:2], (X,)))
    assert hits(remove(type(model[0])())) == {}
    assert hits(model) == ALL | {"w.Norm": 2, "w.Sequential-2": 2}


HOOKED_SUBCLASSES = """
class Residual(nn.Module):
    def __init_subclass__(cls, gain=1):
        forward, cls.gain = cls.forward, gain
        cls.forward = lambda self, x: x + self.gain * forward(self, x)


class Branch(Residual, gain=3):
    def forward(self, x):
        return halved(x.sin())


class Net(Residual):
    def __init__(self):
        super().__init__()
        self.branch = Branch()

    def forward(self, x):
        return self.branch(x).cos()
"""


def test_a_hook_on_subclasses_is_not_applied_to_the_model_again(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(SOURCE + HOOKED_SUBCLASSES)
    source = import_file(tmp_path / "net.py", "hooked_net")
    plain = source.Net()
    profiled(plain, (X,)).bind(tmp_path, "halved", source="kernel_fn = lambda x: x / 2\n")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    assert_close(run(model, (X,)), run(plain, (X,)))
    assert hits(model) == {"w.halved": 1}
    monkeypatch.setattr(source.Branch, "forward", lambda self, x: 3 * x)
    assert_close(run(model, (X,)), run(plain, (X,)))
    remove(model)


def test_from_pretrained_on_the_class_of_an_applied_model(tmp_path):
    plain, inputs = stock_models.llama(CPU)
    profiled(unsettle(plain), inputs).bind(tmp_path, "ForCausalLMLoss")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    model.save_pretrained(tmp_path / "saved")
    assert type(model) is not type(plain)
    for other in (type(model).from_pretrained(tmp_path / "saved"), model):
        assert_close(run(other, inputs), run(plain, inputs))
    assert hits(model) == {"w.ForCausalLMLoss": 1}
    remove(model)


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic", "_allow_non_fake_inputs": True}]
)
def test_make_fx_sees_the_original(options, pair):
    model, plain = pair
    with torch.no_grad():
        assert_close(make_fx(model, **options)(X)(X + 1), plain(X + 1), rtol=0, atol=0)
    assert hits(model) == ALL


class Coarse(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.round(decimals=1) if function is torch.rsqrt else result


def test_a_function_mode_sees_the_original_but_a_default_device_is_none(pair):
    with Coarse():
        assert_close(*(run(net, (X,)) for net in pair), rtol=0, atol=0)
    assert hits(pair[0]) == ALL
    with torch.device("cpu"):
        assert_close(*(run(net, (X[:1],)) for net in pair))
    assert hits(pair[0]) == dict.fromkeys(ALL, 2)


def test_torchscript_compiles_the_original_and_the_model_keeps_its_kernels(pair):
    model, plain = pair
    for net in pair:
        assert_close(run(torch.jit.script(net), (X,)), run(plain, (X,)))
    run(model, (X,))
    assert hits(model) == dict.fromkeys(ALL, 2)


@pytest.mark.usefixtures("binding_warnings_ignored")
@pytest.mark.parametrize(
    "order", ["wrap apply remove", "apply wrap remove unwrap", "apply wrap unwrap remove apply"]
)
@pytest.mark.parametrize("offload", [False, True])
def test_accelerates_hooks(order, offload, pair, tmp_path):
    plain, model = pair[1], remove(pair[0])
    for step in order.split():
        for module in model.modules():
            if step == "wrap":
                add_hook_to_module(module, AlignDevicesHook(execution_device="cpu", offload=offload))
            elif step == "unwrap":
                remove_hook_from_module(module)
        {"apply": lambda: apply(model, root=tmp_path), "remove": lambda: remove(model)}.get(step, int)()
        assert_close(run(model, (X,)), run(plain, (X,)))


def test_accelerates_mixed_precision_wrapper(source, tmp_path):
    plain = source.Norm()
    profiled(plain, (X,)).bind(tmp_path, "Norm")
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = accelerator.prepare(apply(copy.deepcopy(plain), root=tmp_path))
    assert_close(run(model, (X,)), run(plain, (X,)))
    assert_close(run(remove(model), (X,)), run(plain, (X,)))
    assert_close(run(accelerator.unwrap_model(model, keep_fp32_wrapper=False), (X,)), run(plain, (X,)))


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 1, 2)])
def test_an_output_has_the_originals_strides(order, pair):
    model, plain = pair
    for length in (5, 7):
        x = torch.randn(3, length, 16).permute(order).contiguous().permute(order)
        assert run(model[0], (x,)).stride() == run(plain[0], (x,)).stride() == x.stride()
    assert hits(model)["w.Norm"] == 3


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(16, 32, bias=False)

    def forward(self, hidden, labels):
        return F.cross_entropy(self.out(hidden), labels)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(16, 16), Head()

    def forward(self, x, labels):
        return self.head(self.mix(x).tanh() * self.head.out.weight[0], labels)


INPUTS = X.flatten(0, 1), torch.arange(15)


def with_penalty(model, forward):
    loss = forward(model)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(gradient.square().sum() for gradient in gradients)).backward()
    return [weight.grad for weight in model.parameters()]


def with_other_weights(model):
    weights = {name: 2 * weight for name, weight in model.named_parameters()}
    return torch.func.functional_call(model, weights, INPUTS)


@pytest.mark.parametrize(
    "forward",
    [lambda net: net(*INPUTS), lambda net: checkpoint(net, *INPUTS, use_reentrant=False), with_other_weights],
    ids=["plainly", "checkpointed", "with other weights"],
)
def test_a_second_derivative_is_the_originals(forward, tmp_path):
    plain, starter = Tagger(), LIBRARY / "cpu" / "linear_cross_entropy.py"
    profiled(plain, INPUTS, step="train").bind(tmp_path, "Head", starter=starter)
    plain.zero_grad()
    model = apply(copy.deepcopy(plain), root=tmp_path)
    assert_close(with_penalty(model, forward), with_penalty(plain, forward))
    assert hits(model)["w.Head"] >= 1


def test_a_function_kernel_runs_after_a_graph_break_in_its_caller(pair, source, monkeypatch):
    def forward(self, x):
        torch._dynamo.graph_break()
        return source.halved(x)

    monkeypatch.setattr(source.Block, "forward", forward)
    torch.compiler.reset()
    assert_close(run(torch.compile(pair[0][2], backend="eager"), (X,)), X / 2)
    assert hits(pair[0])["w.halved"] == 2


def hooked(y):
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("reverse", [hooked, Reversal.apply], ids=["a hook", "a function"])
def test_a_backward_that_the_code_has_gained_is_run(reverse, source, tmp_path):
    def forward(self, x):
        return reverse(old(self, x))

    plain, x, old = nn.Sequential(source.Norm()), X.clone().requires_grad_(), source.Norm.forward
    plain.register_forward_hook(lambda module, args, result: result.square().sum())
    profiled(plain, (x,), step="train").bind(tmp_path, "Norm")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    model(x)
    source.Norm.forward = forward
    assert_close(*(torch.autograd.grad(net(x), net[0].weight) for net in (model, plain)))
    assert hits(model) == {"w.Norm": 1}


def test_a_gradient_that_the_code_now_stops_is_stopped(source, tmp_path):
    plain, x = nn.Sequential(source.Norm()), X.clone().requires_grad_()
    plain.register_forward_hook(lambda module, args, result: result.square().sum())
    profiled(plain, (x,), step="train").bind(tmp_path, "Norm")
    model = apply(copy.deepcopy(plain), root=tmp_path)
    model(x)
    assert hits(model) == {"w.Norm": 1}
    source.torch = type("Torch", (), {"rsqrt": staticmethod(lambda x: torch.rsqrt(x).detach())})
    assert_close(*(torch.autograd.grad(net(x).sum(), x) for net in (model, plain)))
    assert hits(model) == {"w.Norm": 1}


@pytest.mark.parametrize("traced", [True, False])
def test_the_work_of_apply_grows_linearly(traced, source, tmp_path):
    def python_calls(kernels):
        root = tmp_path / str(kernels)
        for index in range(kernels):
            folder = shutil.copytree(path.parent, root / path.parts[-3] / f"w.Norm-{index}")
            data["site"], data["target"]["paths"] = f"w.Norm-{index}", [f"block{index}.*"]
            (folder / "binding.json").write_text(json.dumps(data))
        model = nn.ModuleDict(
            {f"block{i}": nn.Sequential(source.Norm(), source.Norm()) for i in range(kernels)}
        )
        calls = []
        sys.setprofile(lambda frame, event, argument: calls.append(None) if event == "call" else None)
        try:
            apply(model, root=root)
        finally:
            sys.setprofile(None)
        assert len(hits(model)) == kernels
        return len(calls)

    found = profiled(nn.Sequential(source.Norm()), (X,))
    path = found.bind(tmp_path, "Norm", source=kernel_source("rmsnorm"), traced=traced)
    data = json.loads(path.read_text())
    python_calls(1)
    assert python_calls(80) < 8.2 * python_calls(10)
