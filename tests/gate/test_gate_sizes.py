"""A workload's sizes, and the calls that a kernel takes at each."""

import random

import pytest
import torch
import torch.nn.functional as F
from binding_helpers import profiled, workload_of
from torch import nn

from autokernel_ci import apply, explain
from autokernel_ci.gate.engagement import Calls, count_calls, lost_sizes, main_reason
from autokernel_ci.measure.sizes import MAX_SIZES, Sizes
from autokernel_ci.runtime.apply import match
from autokernel_ci.runtime.store import binding_files

SMALL = "float32[2, 16]"
INPUTS = [(torch.rand(rows, 16),) for rows in (8, 6, 2, 8, 7)]
pytestmark = pytest.mark.filterwarnings("ignore::autokernel_ci.BindingWarning")


def sizes_of(*inputs):
    return Sizes(workload_of(nn.Identity(), *inputs))


def test_inputs_of_equal_sizes_are_one_size_and_keep_their_order():
    short, long = torch.ones(2), torch.ones(10)
    sizes = sizes_of({"a": long, "b": short}, (short, short), (-short, short), {"b": short, "a": long})
    assert [*sizes.counts.items()] == [("2 of float32[2]", 2), ("float32[10], float32[2]", 2)]
    assert [(size[0], len(inputs)) for size, inputs in sizes.in_turn()] == [("f", 1), ("2", 2), ("f", 1)]


def test_a_job_s_texts_and_numbers_are_part_of_its_size():
    workload = workload_of(nn.Identity(), *({"prompt": "a cat", "steps": steps} for steps in (10, 9)), ())
    workload.call = print
    assert [*Sizes(workload).counts] == ["empty", "5-byte text, steps=9", "5-byte text, steps=10"]


@pytest.mark.parametrize("count", [MAX_SIZES + 1, 500])
def test_many_sizes_share_a_few_rows_whatever_their_order(count):
    inputs = [(torch.ones(length + 1),) for length in range(count)]
    rows = sizes_of(*inputs).counts
    assert len(rows) <= MAX_SIZES and sum(rows.values()) == count
    first, *_, last = rows
    assert first == "float32[1]" and last.endswith(f" to float32[{count}]")
    assert sizes_of(*random.Random(0).sample(inputs, count)).counts == rows


class Triple(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return x * (4 if self.change == "maths" and len(x) == 2 else 3)


class Net(nn.Module):
    """A change affects the smallest size alone."""

    def __init__(self, change=None):
        super().__init__()
        self.change, self.site, self.head = change, Triple(change), nn.Linear(16, 16)

    def forward(self, x):
        change = self.change if len(x) == 2 else None
        if change != "bypass":
            given = {"shape": x[None], "dtype": x.double(), "one of two": x.double()}.get(change, x)
            x = self.site(given.to_sparse() if change == "layout" else given).to_dense().float().view(-1, 16)
        if change not in ("bypass", "fewer calls"):
            x = self.site(x.double() if change == "dtype" else x[None] if change == "shape" else x).float()
        return self.head(x)


def calls_of(model, root, inputs=INPUTS, compiled=False):
    torch._dynamo.reset()
    workload, plan = workload_of(model.eval(), *inputs), match(model, binding_files(root / "kernels"))
    plan.engage()
    call = torch.compile(model, backend="eager") if compiled else None
    (calls,) = count_calls(workload, lambda: workload.step(call), Sizes(workload), plan.kernels).values()
    return {size: Calls(**each) for size, each in calls.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    profiled(Net().eval(), *INPUTS).bind(folder, "Triple", source="def kernel_fn(module, x): return x * 3")
    return folder


@pytest.mark.parametrize(
    ("change", "words", "compiled"),
    [
        ("shape", "a size is outside", False),
        ("dtype", "a dtype is not", False),
        ("layout", "another layout", False),
        ("maths", "computes something else", False),
        ("one of two", "a dtype is not", False),
        ("dtype", "a dtype is not", True),
    ],
)
def test_a_size_that_a_kernel_lost_has_the_reason_that_explain_gives(root, change, words, compiled):
    lost = lost_sizes(
        calls_of(Net(), root, compiled=compiled), calls_of(Net(change), root, compiled=compiled)
    )
    assert [*lost] == [SMALL] and words in lost[SMALL]
    model = apply(Net(change).eval(), root=root)
    with torch.no_grad():
        model(torch.rand(2, 16))
    assert lost[SMALL].partition(" (the first call")[0] in explain(model)


def test_a_site_that_is_not_reached_is_lost_and_one_with_fewer_calls_is_not(root):
    before = calls_of(Net(), root)
    assert lost_sizes(before, calls_of(Net("bypass"), root)) == {SMALL: "no call has reached it"}
    assert not lost_sizes(before, calls_of(Net("fewer calls"), root))


def test_a_size_that_was_declined_at_the_base_too_is_not_lost(root):
    assert not lost_sizes(calls_of(Net("dtype"), root), calls_of(Net("shape"), root))


def test_a_kernel_that_takes_no_call_has_the_reason_of_a_size_that_it_lost():
    def calls(taken=0, **declined):
        return Calls(taken=taken, declined=declined, idle="not reached")

    before = {"1": calls(small=1), "2": calls(1), "3": calls(1)}
    assert main_reason(before, {"1": calls(small=1), "2": calls(), "3": calls(maths=1)}) == "maths"
    assert main_reason(before, {"1": calls(small=1), "2": calls(), "3": calls()}) == "not reached"
    assert main_reason(before, {"another size": calls(dtype=1)}) == "dtype"


class Switched(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows, self.site = rows, Triple(None)

    def forward(self, x):
        return self.site(x.double() if self.rows and x.shape[0] == self.rows else x)


def test_a_size_that_reused_a_compiled_graph_at_the_base_can_be_lost(root):
    before, now = (calls_of(Switched(rows), root, compiled=True) for rows in (0, 2))
    assert [*lost_sizes(before, now)] == [SMALL]


class Attention(nn.Module):
    def __init__(self, changed_length=0):
        super().__init__()
        self.changed_length, self.q = changed_length, nn.Linear(16, 16)

    def forward(self, x):
        q = self.q(x).view(1, -1, 4, 4).transpose(1, 2)
        scale = 0.3 if x.shape[0] == self.changed_length else 0.4
        return F.scaled_dot_product_attention(q, q + 1, q + 2, is_causal=True, scale=scale).tanh()


def test_a_region_that_is_no_longer_met_at_one_size(tmp_path):
    profiled(Attention().eval(), *INPUTS, run="compile").bind(tmp_path, "Attention.attention_region")
    before, now = (calls_of(Attention(length), tmp_path, compiled=True) for length in (0, 2))
    assert lost_sizes(before, now) == {SMALL: "its region was never met in a compiled graph"}
