"""Inside a worker: tells the judge when the worker compiles, so that another can have the device."""

import functools
import importlib
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autokernel_ci.runtime import native
from autokernel_ci.sandbox import wire


class _Link:
    channel: socket.socket | None = None
    has_device = True
    before_dynamo = True  # whether it had the device when Dynamo began


def connect(channel: socket.socket) -> None:
    _Link.channel = channel


def release_device_while_compiling(device: torch.device) -> None:
    """Covers C++ and CUDA builds, Triton and torch.compile. It also starts CUDA, which is slow too."""
    triton = importlib.import_module("triton") if device.type == "cuda" else None
    compilers: list[tuple[Any, str]] = [(native, "build")]
    if triton:
        compilers += [
            (triton.JITFunction, "_do_compile"),
            (sys.modules.get("triton.runtime.build"), "_build"),
        ]
        with _holding(False):
            torch.empty(1, device=device)
    for owner, name in compilers:
        if hasattr(owner, name):  # Triton's are private. Without one, that step keeps the device
            setattr(owner, name, _holding(False)(getattr(owner, name)))
    callbacks = importlib.import_module("torch._dynamo.callback")
    callbacks.on_compile_start(_begin_dynamo)
    callbacks.on_compile_end(lambda _: _hold(_Link.before_dynamo))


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
    wire.send_reply(_Link.channel, {"wants_device": has_device})
    if has_device:
        wire.receive_request(_Link.channel)
    _Link.has_device = has_device
