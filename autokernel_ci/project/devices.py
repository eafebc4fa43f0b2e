"""Chooses and drives the device that a command computes on."""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from autokernel_ci.runtime.errors import CannotRun

MODEL_LIBRARIES = ("transformers", "peft", "diffusers")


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


@dataclass(frozen=True)
class Settings:
    """The user's choices in torch that change results or times. Workers get the same."""

    matmul: str
    convolution_tf32: bool
    reduced_sums: tuple[bool, bool]
    cudnn_benchmark: bool
    threads: int

    @classmethod
    def current(cls) -> "Settings":
        backends: Any = torch.backends
        matmul = backends.cuda.matmul
        tf32, bf16 = matmul.fp32_precision == "tf32", backends.mkldnn.matmul.fp32_precision == "bf16"
        return cls(
            "medium" if bf16 else "high" if tf32 else "highest",
            backends.cudnn.conv.fp32_precision == "tf32",
            (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
            backends.cudnn.benchmark,
            torch.get_num_threads(),
        )

    def install(self) -> None:
        matmul: Any = torch.backends.cuda.matmul
        torch.set_float32_matmul_precision(self.matmul)
        torch.backends.cudnn.allow_tf32 = self.convolution_tf32
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        matmul.allow_fp16_reduced_precision_reduction = self.reduced_sums[0]
        matmul.allow_bf16_reduced_precision_reduction = self.reduced_sums[1]
        torch.set_num_threads(self.threads)


@contextmanager
def full_precision() -> Iterator[None]:
    """fp32 means fp32 in here, whatever the user allows elsewhere."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]
    lowered = [
        (switch, switch.fp32_precision) for switch in switches if switch.fp32_precision in ("tf32", "bf16")
    ]
    for switch, _ in lowered:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in lowered:
            switch.fp32_precision = precision


def uncompiled() -> AbstractContextManager[object]:
    """For code that runs under a dispatch mode, and may use torch.compile itself, as `flex_attention` does.

    Dynamo refuses such a mode, and torch 2.11's then fails on that code for good.
    """
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def software_versions(device: torch.device) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        versions |= {"triton": metadata.version("triton"), "cuda": str(torch.version.cuda)}
    else:
        versions["threads"] = str(torch.get_num_threads())
    return versions


def library_versions() -> dict[str, str]:
    """Of the installed libraries that hold users' model code.

    These are not among `software_versions`, a change in which starts every site's search afresh.
    """
    versions = {}
    for name in MODEL_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
