"""Hands a region's kernel to the pass over the graph that Dynamo is tracing."""

from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling

from autokernel_ci.runtime.bound import BoundKernel, MissingKernel, live_kernels
from autokernel_ci.runtime.swap import DECLINED, scope, trace_time_constant


@trace_time_constant
def _enlist(key: str) -> None:
    from autokernel_ci.runtime import region_pass  # it imports Dynamo

    live_kernels[key].is_enlisted = True
    region_pass.enlist(live_kernels[key])


@dataclass(frozen=True)
class RegionKernel:
    """It takes no call. A graph that is traced through its module gets the pass that looks for its region."""

    kernel: BoundKernel | MissingKernel

    def offer(self, *call: Any) -> Any:
        kernel = self.kernel
        if is_dynamo_compiling() and isinstance(kernel, BoundKernel) and scope.recipe == kernel.recipe:
            _enlist(kernel.key)
        return DECLINED
