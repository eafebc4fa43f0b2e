"""Chooses and drives the device that a command computes on."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from autokernel_ci.runtime.errors import CannotRun


def choose_device(name: str | None) -> torch.device:
    kind, _, index = (name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise CannotRun(f"--device takes cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise CannotRun(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device


def synchronize(device: torch.device) -> None:
    """Waits for every stream."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def capture(run: Callable[[], Any], pool: Any, stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Record `run` in a CUDA graph. It must have run on `stream` before, so that lazy set-up is done."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool=pool)
        try:
            result = run()
        finally:
            graph.capture_end()
    return graph, result


def warm_up_on(stream: torch.cuda.Stream, run: Callable[[], Any]) -> None:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
    torch.cuda.synchronize()


def software_versions(device: torch.device) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions |= {"triton": metadata.version("triton"), "cuda": str(torch.version.cuda)}
    else:
        versions["threads"] = str(torch.get_num_threads())
    return versions
