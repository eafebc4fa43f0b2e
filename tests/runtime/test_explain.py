"""`explain` says what each binding did with its calls, and why."""

import copy
import gc
import json
import pickle
import re
import threading
import tracemalloc
import warnings

import pytest
import torch
from binding_helpers import kernel_source, profiled
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

from autokernel_ci import BindingWarning, apply, explain, remove
from autokernel_ci.runtime.declines import Reason, Refusal

X = torch.ones(3, 5, 16)
NORM = kernel_source("rmsnorm")


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(16) + 0.5), 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def net():
    return nn.Sequential(Norm(), nn.Tanh())


@pytest.fixture(autouse=True)
def _plain_start():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def found():
    return profiled(net(), (X,))


@pytest.fixture
def applied(found, tmp_path):
    def make(source=NORM, **guard):
        found.bind(tmp_path, "Norm", source=source, **{"elements": ((32, 1000),), **guard})
        return apply(net(), root=tmp_path)

    return make


def with_gradients(model):
    with torch.enable_grad():
        model(X)


def with_autocast(model):
    with torch.autocast("cpu"):
        model(X)


def with_new_eps(model):
    model[0].eps = 0.5
    model(X)


DECLINES = {
    "size is outside the judged range\n    the first: (float32[3, 50, 16])": lambda m: m(
        torch.ones(3, 50, 16)
    ),
    "size is below the judged range": lambda model: model(torch.ones(1, 1, 16)),
    "dtype is not the judged one\n    the first: (float64[3, 5, 16])": lambda model: model(X.double()),
    "the module's weight is torch.bfloat16, not torch.float32": lambda model: model.bfloat16()(X),
    "on another device": lambda model: model.to("meta")(X.to("meta")),
    "another layout": lambda model: model(torch.complex(X, X).conj().imag),
    "arguments are not the judged ones\n    the first: (x=float32[3, 5, 16])": lambda model: model[0](x=X),
    "under a tracer": lambda model: make_fx(model)(X),
    "gradient is needed": with_gradients,
    "autocast is not": with_autocast,
    "computes something else now": with_new_eps,
}


@pytest.mark.parametrize("words", DECLINES, ids=lambda words: words.partition("\n")[0])
def test_a_declined_call_has_its_reason_and_a_remedy(applied, words):
    model = applied()
    model(X)
    assert explain(model) == "w.Norm: 1 call taken, 0 declined"
    for _ in range(3):
        DECLINES[words](model)
    text = explain(model)
    assert text.startswith("w.Norm: 1 call taken, 3 declined\n  3 calls declined: ")
    assert words in text and text.count("to mend: ") == 1


@pytest.mark.filterwarnings("ignore::autokernel_ci.BindingWarning")
@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("def supports(*args): return False", "the kernel's `supports` said no"),
        ("def compute(*args): raise ValueError('no room')", "the kernel raised: ValueError: no room"),
        ("def compute(x, *args): return -x", "the kernel's result differed"),
    ],
)
def test_a_kernel_that_refuses_or_fails_says_so(applied, addition, words):
    model = applied(NORM + addition)
    model(X), model(X)
    assert explain(model).startswith(f"w.Norm: 0 calls taken, 2 declined\n  2 calls declined: {words}")


def test_a_kernels_own_call_of_the_original_is_not_counted(found, tmp_path):
    found.bind(tmp_path, "Tanh")
    model = apply(net(), root=tmp_path)
    assert "no call has reached it" in explain(model)
    model(X), torch.compile(model, backend="eager", fullgraph=True)(X)
    assert explain(model).startswith("w.Tanh: 2 calls taken, 0 declined")


def test_bindings_that_apply_left_out_are_listed_until_remove(found, tmp_path):
    found.bind(tmp_path, "Norm", source="import no_such_backend")
    file = found.bind(tmp_path, "Tanh")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"outputs": ["loss"]}))
    with pytest.warns(BindingWarning):
        model = apply(net(), root=tmp_path)
    text = explain(model)
    assert "w.Norm: not in use\n  it did not load: ModuleNotFoundError" in text
    assert "needs apply(model, outputs=['loss'])\n    to mend: pass that" in text
    assert explain(apply(nn.Linear(2, 2), root=tmp_path)).count("it matches nothing") == 2
    assert "no bindings" in explain(remove(model))


def test_it_takes_whatever_apply_takes(found, tmp_path):
    found.bind(tmp_path, "Norm")
    parts = apply({"encoder": net()}, root=tmp_path)
    parts["encoder"](X)
    assert explain(parts) == "w.Norm: 1 call taken, 0 declined"


def test_a_binding_that_declines_its_first_hundred_calls_warns_once(applied):
    idle, useful, large = applied(), applied(), torch.ones(3, 50, 16)
    useful(X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warned_by = []
        for _ in range(250):
            idle(large), useful(large)
            warned_by.append(len(caught))
    assert warned_by == [0] * 99 + [1] * 151 and caught[0].category is BindingWarning
    assert re.search("w.Norm has declined its first 100 calls: a size is outside", str(caught[0].message))


def test_memory_does_not_grow_with_the_shapes_that_are_declined(applied):
    model = applied()
    model(X), model(torch.ones(1, 99, 16))
    tracemalloc.start()
    for length in range(100, 600):
        model(torch.ones(1, length, 16))
    gc.collect()
    blocks = len(tracemalloc.take_snapshot().traces)  # one kept for each shape would make 500
    tracemalloc.stop()
    assert blocks < 250 and "501 calls declined" in explain(model)


def test_a_compile_gives_what_was_decided_as_it_traced(applied):
    model, counter, large = applied(), CompileCounter(), torch.ones(3, 50, 16)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    for _ in range(3):
        compiled(X), compiled(large), model(large)
    assert counter.frame_count == 2
    text = explain(model)
    assert "1 call given to the kernel when torch.compile traced the model" in text
    assert "1 call declined when torch.compile traced the model: a size is outside" in text
    assert "3 calls declined: a size is outside" in text


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decline_after_a_graph_break_in_supports_is_counted(applied, dynamic):
    model = applied(NORM + "def supports(x, *args): return bool(x.sum() != 0)")
    compiled = torch.compile(model, backend="eager", dynamic=dynamic)
    for x in (X, 0 * X):
        torch.testing.assert_close(compiled(x), Norm.forward(model[0], x).tanh())
    assert "`supports` said no" in explain(model)


def test_a_graph_break_in_the_sites_own_code_leaves_the_original(applied, monkeypatch):
    model, forward = applied(), Norm.forward

    def broken(self, x):
        torch._dynamo.graph_break()
        return forward(self, x)

    monkeypatch.setattr(Norm, "forward", broken)
    torch.testing.assert_close(torch.compile(model, backend="eager")(X), forward(model[0], X).tanh())
    assert "or its graph breaks there" in explain(model)


def test_counting_a_decline_adds_no_guard_on_the_kernel(applied):
    counter = CompileCounter()
    for model in (applied(compiles=False), applied(compiles=False)):
        torch.compile(model[0], backend=counter, fullgraph=True)(X)
    assert counter.frame_count == 1


def test_counting_is_not_compiled_beneath_a_frame_that_dynamo_skips(applied):
    model, large = applied(), torch.ones(3, 50, 16)
    (place,) = model[0]._autokernel.forwards
    refusal, frames = Refusal(Reason.SIZE), torch._dynamo.utils.counters["frames"]

    @torch.compiler.disable(recursive=False)
    def skipped():
        before = frames["total"]
        place.kernel._decline(refusal, model[0], (large,), {})
        return frames["total"] - before

    assert torch.compile(lambda x: (x + 1, skipped()), backend="eager")(X)[1] == 0
    assert "1 call declined" in explain(model)


def test_threads_and_copies(applied, tmp_path):
    model, large = applied(), torch.ones(3, 50, 16)
    model(X)
    twin, pickled = copy.deepcopy(model), pickle.dumps(model)
    threads = [threading.Thread(target=lambda: [twin(large) for _ in range(200)]) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert explain(model) == explain(twin) and "800 calls declined" in explain(twin)
    assert explain(pickle.loads(pickled)).startswith("w.Norm: 0 calls taken, 0 declined")
    next(tmp_path.rglob("kernel.py")).unlink()
    with pytest.warns(BindingWarning):
        assert "not in use\n  it did not load" in explain(pickle.loads(pickled))
