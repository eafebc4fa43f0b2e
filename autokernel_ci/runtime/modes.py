"""torch's modes and transforms, under which tensors look plain but a kernel's work would go unseen."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext


class Operation(NamedTuple):
    """One kind of call in a compiled graph."""

    name: str
    takes: torch.dtype  # of its first argument
    gives: torch.dtype | None  # None if its result is no tensor


class Observer(TorchFunctionMode):
    """A function mode of ours that is meant to see a model with its kernels running."""

    def watches_any(self, operations: Iterable[Operation]) -> bool:
        """If not, a graph of these operations may run out of its sight."""
        return True


def observer() -> Observer | None:
    stack = _get_current_function_mode_stack()
    return stack[-1] if stack and isinstance(stack[-1], Observer) else None


def is_transformed() -> bool:
    """Under a tracer, a dispatch mode, vmap or forward-mode AD."""
    return (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def has_function_mode() -> bool:
    """One that may change what a function computes, as fake quantisation does."""
    return not all(isinstance(mode, (DeviceContext, Observer)) for mode in _get_current_function_mode_stack())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while observer():
            stack.enter_context(_pop_mode_temporarily())
        yield
