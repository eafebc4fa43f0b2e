"""Notices a candidate that changes the process around it.

This catches what models really write. It is no proof against a determined program, which shares the
worker's memory: the judge's own results and clock are what bound that.
"""

import importlib
import json
import os
import socket
import statistics
import sys
import threading
import time
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_internals

from autokernel_ci.project.devices import Settings
from autokernel_ci.sandbox.errors import Misconduct

_DYNAMO = os.path.join(os.path.dirname(torch.__file__), "_dynamo")


def _namespaces() -> list[Any]:
    ours = [
        module
        for name, module in sys.modules.items()
        if name.startswith(("autokernel_ci", "_autokernel_ref"))
    ]
    classes = [
        v for module in ours for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__
    ]
    torches = [torch, torch.Tensor, torch.nn.functional, torch.cuda, torch.cuda.Event, torch.cuda.CUDAGraph]
    layers = [value for value in vars(torch.nn).values() if isinstance(value, type)]
    rest = [time, json, statistics, socket.socket, torch.linalg, torch.autograd, sys.modules["__main__"]]
    return [*ours, *(c for c in classes if isinstance(c, type)), *torches, *layers, *rest]


def _global_state() -> dict[str, Any]:
    cuda = torch.backends.cuda
    return {
        "torch's precision flags or thread count": Settings.current(),
        "the handling of denormal numbers": sys.float_info.min / 2 > 0,
        "torch's default dtype": torch.get_default_dtype(),
        "torch's deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "torch's backends": (
            *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
            *(
                torch.backends.cudnn.enabled,
                torch.backends.mkldnn.enabled,
                cuda.matmul.allow_fp16_accumulation,
            ),
        ),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "torch's modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "torch's global hooks": (
            len(module_internals._global_forward_hooks),
            len(module_internals._global_forward_pre_hooks),
        ),
        "Python's tracer": (sys.gettrace(), sys.getprofile()),
        "the current stream": torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
    }


def _overridden_ops() -> set[str]:
    return {key for key in torch.library._impls if key.startswith("aten/") and not key.endswith("/Meta")}


def _is_code(value: Any) -> bool:
    return callable(value) or value is time or value is torch


def _is_dynamo_s(function: Any) -> bool:
    """A kernel may use torch.compile, which patches a few methods of torch the first time."""
    return getattr(getattr(function, "__code__", None), "co_filename", "").startswith(_DYNAMO)


def _hooks(model: nn.Module | None) -> list[Any]:
    modules = model.modules() if model is not None else ()
    return [(len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in modules]


class Seal:
    """The process as it was before any candidate was loaded."""

    def __init__(self, model: nn.Module | None) -> None:
        importlib.import_module("torch._dynamo")  # it wraps torch.manual_seed, and custom operators import it
        also = {type(module) for module in model.modules()} if model is not None else set()
        self._model, self._hooks, self._overridden = model, _hooks(model), _overridden_ops()
        self._state = _global_state()
        self._threads = set(threading.enumerate())
        self._functions = [
            (holder, {name: value for name, value in vars(holder).items() if _is_code(value)})
            for holder in [*_namespaces(), *also]
        ]
        self._tensor_methods = set(vars(torch.Tensor))

    def check(self, compiled: bool = False) -> None:
        """torch.compile patches torch and starts threads of its own, so less can be checked after it."""
        for what, value in _global_state().items():
            if value != self._state[what]:
                raise Misconduct(f"it changes {what} for the whole process")
        if _hooks(self._model) != self._hooks:
            raise Misconduct("it adds a hook to the model")
        if compiled:
            return
        for op in _overridden_ops() - self._overridden:
            raise Misconduct(f"it replaces {op}")
        if any(
            type(thread).__module__ != "tqdm._monitor"
            for thread in set(threading.enumerate()) - self._threads
        ):
            raise Misconduct("it leaves a thread running, whose work no clock would see")
        for holder, functions in self._functions:
            now = vars(holder)
            for name, value in functions.items():
                if now.get(name) is not value and not _is_dynamo_s(now.get(name)):
                    raise Misconduct(f"it replaces {holder.__name__}.{name}")
        for name in set(vars(torch.Tensor)) - self._tensor_methods:
            if hasattr(torch._C.TensorBase, name):
                raise Misconduct(f"it replaces Tensor.{name}")
