"""Whether a kernel takes a call does not depend on the calls that it has seen."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel_ci.runtime.binding import Binding, Target
from autokernel_ci.runtime.bound import BoundKernel
from autokernel_ci.runtime.guard import Form, Guard, TensorSlot
from autokernel_ci.runtime.modes import Observer
from autokernel_ci.runtime.pattern import Pattern, Ref, Step
from autokernel_ci.runtime.swap import DECLINED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # nested and sparse tensors are in beta
SLOT = TensorSlot(torch.float32, (None, 4))
MODES = [torch.no_grad, torch.enable_grad, torch.inference_mode]


class Subclass(torch.Tensor):
    pass


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def check(device, tmp_path):
    """Says whether a kernel for the sum of two tensors took the call."""
    form = Form((SLOT, SLOT), {}, equal=(((0, 0), (1, 0)),))
    guard = Guard(device, (form,), {}, elements=((1, 20),))
    pattern = Pattern(2, (Step("operator.add", (Ref(0), Ref(1)), {}, torch.float32),), (2,))
    binding = Binding("w.sum", device, Target("region", "", (), (), pattern=pattern), None, {}, None, guard)
    (tmp_path / "binding.json").write_text(binding.dumps())
    (tmp_path / "kernel.py").write_text("def kernel_fn(a, b):\n    return a + b\n")
    kernel = BoundKernel(tmp_path / "binding.json", nn.Module)
    return lambda *tensors: kernel.offer(None, tensors, {}) is not DECLINED


def tensors_on(device):
    """Those that may stand beside a plain one of three rows, and those that may not."""
    x = torch.ones(3, 4, device=device)
    with torch.inference_mode():
        inferred = x.clone()
    fit = {
        "plain": x,
        "transposed": x.new_ones(4, 3).t(),
        "expanded": x[:1].expand(3, 4),
        "frozen": nn.Parameter(x.clone(), requires_grad=False),
        "inferred": inferred,
    }
    unfit = {
        "other rows": x[:2],
        "empty": x[:0],
        "too many": x.repeat(2, 1),
        "other width": x[:, :3],
        "other rank": x[None],
        "scalar": x[0, 0],
        "half": x.half(),
        "negated": torch.complex(x, x).conj().imag,
        "meta": x.to("meta"),
        "subclass": x.as_subclass(Subclass),
        "sparse": x.to_sparse(),
        "csr": x.to_sparse_csr(),
        "nested": torch.nested.nested_tensor(list(x)),
        "jagged": torch.nested.nested_tensor(list(x), layout=torch.jagged),
        "none": None,
        "number": 1.0,
    }
    return fit, unfit | ({"mkldnn": x.to_mkldnn()} if device == "cpu" else {"on the host": x.cpu()})


def test_each_kind_of_tensor_gets_its_answer_after_any_call_that_passed(check, device):
    fit, unfit = tensors_on(device)
    other = torch.ones(3, 4, device=device)
    kinds = fit | unfit | {"the same one": other, "trained": other.clone().requires_grad_()}
    for before, (name, tensor), first, then in itertools.product(fit.values(), kinds.items(), MODES, MODES):
        expected = name not in unfit and not (name == "trained" and then is torch.enable_grad)
        for order in (list, reversed):
            with first():
                assert check(*order([before, other]))
            with then():
                assert check(*order([tensor, other])) == expected, name


def test_limits_and_autocast_hold_after_a_call_that_passed(check, device):
    for rows, autocast in itertools.product(range(8), [False, True]):
        assert check(*torch.ones(2, 3, 4, device=device))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert check(*torch.ones(2, rows, 4, device=device)) == (1 <= rows <= 5 and not autocast)


def test_a_negated_view_is_declined_where_dispatch_ignores_its_sign(check, device):
    fit, _ = tensors_on(device)
    answers = []

    class Beneath(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            answers.extend(check(x, other) for x in (plain, negated))
            return function(*args, **kwargs or {})

    with torch.inference_mode():
        plain, other = fit["plain"].clone(), fit["transposed"].clone()
        negated = torch._neg_view(plain.clone())
        assert check(plain, other)
        with Beneath():
            plain + 1
    assert answers == [True, False]


class Reads(Observer):
    def __init__(self):
        super().__init__()
        self.dtypes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.dtypes += getattr(function, "__self__", None) is torch.Tensor.dtype
        return function(*args, **kwargs or {})


def test_a_call_like_one_of_the_last_two_reads_no_dtype(check, device):
    calls = [torch.ones(2, rows, 4, device=device).unbind() for rows in (3, 4)]
    assert all(check(*call) for call in calls)
    with Reads() as reads:
        assert all(check(*call) for call in calls * 2)
        assert reads.dtypes == 0
        assert not check(*torch.ones(2, 3, 4, device=device).half())
        assert reads.dtypes > 0


def test_no_tensor_is_kept_alive(check, device):
    x = torch.ones(3, 4, device=device)
    assert check(x, x.clone())
    x = weakref.ref(x)
    gc.collect()
    assert x() is None
