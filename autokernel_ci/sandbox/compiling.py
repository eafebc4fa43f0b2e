"""Inside a worker: tells the judge when the worker compiles, so that another can have the device."""

import functools
import importlib
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autokernel_ci.project.devices import choose_device
from autokernel_ci.runtime import native
from autokernel_ci.sandbox import wire


class _Link:
    channel: socket.socket | None = None
    has_device = True
    before_dynamo = True  # whether it had the device when Dynamo began


def connect(channel: socket.socket) -> None:
    _Link.channel = channel


def open_device(name: str) -> torch.device:
    """From here on, the worker gives the device up during C++ and CUDA builds, Triton and torch.compile."""
    with _holding(name == "cpu"):  # starting CUDA takes half a second too
        device = choose_device(name)
        torch.empty(1, device=device)
    compilers: list[tuple[Any, str]] = [(native, "build")]
    if device.type == "cuda":
        compilers.append((importlib.import_module("triton").JITFunction, "_do_compile"))
        compilers.append((sys.modules.get("triton.runtime.build"), "_build"))
    for owner, function in compilers:
        if hasattr(owner, function):  # Triton's are private. Without one, that step keeps the device
            setattr(owner, function, _holding(False)(getattr(owner, function)))
    callbacks = importlib.import_module("torch._dynamo.callback")
    callbacks.on_compile_start(_begin_dynamo)
    callbacks.on_compile_end(lambda _: _hold(_Link.before_dynamo))
    return device


def _begin_dynamo(event: Any) -> None:
    _Link.before_dynamo = _Link.has_device
    if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
        _hold(False)
        _keep_device_for_autotuning()


@functools.cache
def _keep_device_for_autotuning() -> None:
    """Inductor chooses among kernels by timing them, in the middle of a compilation."""
    if torch.cuda.is_initialized():
        benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
        timer: Callable[..., Any] = benchmarker.benchmark_gpu
        benchmarker.benchmark_gpu = _holding(True)(timer)


@contextmanager
def _holding(has_device: bool) -> Iterator[None]:
    before = _Link.has_device
    _hold(has_device)
    try:
        yield
    finally:
        _hold(before)


def _hold(has_device: bool) -> None:
    if _Link.channel is None or has_device == _Link.has_device:
        return
    if not has_device and torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            return
        torch.cuda.synchronize()  # or its queued work would run beside the next timing
        torch.cuda.empty_cache()
    wire.send_reply(_Link.channel, {"wants_device": has_device})
    if has_device:
        wire.receive_request(_Link.channel)
    _Link.has_device = has_device
