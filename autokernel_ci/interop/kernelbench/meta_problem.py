"""A problem's shapes, and the memory that judging it takes, found with no allocation."""

import contextlib
import copy
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel_ci.interop.kernelbench.models import CPU, META, SEED, batch_size, blamed, build, draw_inputs
from autokernel_ci.interop.kernelbench.tasks import Task
from autokernel_ci.project.formatting import quantity
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.tensors import count_bytes, leaves
from autokernel_ci.sandbox.caps import memory_limit, read_proc

# Copies that are alive at once: of the weights, of the inputs, and of the largest result of one op.
_PROTOCOL_COPIES = (3, 2, 3)
_JUDGE_COPIES = (12, 13, 9)  # two processes, with saved, widened and nudged copies
_JUDGE_SHARE = 0.6  # of the memory; the rest is for what two allocators hold and cannot reuse


@dataclass(frozen=True)
class MetaProblem:
    """A problem on the meta device, where tensors have shapes and no memory."""

    task: Task
    module: ModuleType
    model: nn.Module
    inputs: list[Any]

    @classmethod
    def of(cls, task: Task, module: ModuleType) -> "MetaProblem":
        with blamed(task, module):
            try:
                with META:
                    model = build(module, module.Model, META)
            except Exception:  # its constructor reads values
                model = build(module, module.Model, CPU).to(META)
            try:
                inputs = draw_inputs(module, SEED, META)
            except (RuntimeError, TypeError):  # so does `get_inputs`
                inputs = [x.to(META) if torch.is_tensor(x) else x for x in draw_inputs(module, SEED, CPU)]
        if not leaves(torch.Tensor, inputs):
            raise CannotRun(f"{task.label}: get_inputs returns no tensor")
        return cls(task, module, model, inputs)

    def rows_that_fit(self, device: torch.device) -> int | None:
        """The batch at which our judge has room: None for the whole, and 0 for none.

        Raises CannotRun if KernelBench's protocol has no room either.
        """
        memory, sizes = _memory(device), self._sizes(self.inputs)
        if (needed := _bytes(sizes, _PROTOCOL_COPIES)) > memory:
            raise CannotRun(
                f"{self.task.label} is too large for {device}: it needs about {quantity(needed, 'B')}, "
                f"and there are {quantity(memory, 'B')}"
            )
        if _bytes(sizes, _JUDGE_COPIES) <= _JUDGE_SHARE * memory:
            return None
        rows = batch_size(self.inputs)
        while rows := rows // 2:
            sizes = self._sizes(draw_inputs(self.module, SEED, META, rows))
            if sizes[2] and _bytes(sizes, _JUDGE_COPIES) <= _JUDGE_SHARE * memory:
                break
        return rows

    def _sizes(self, inputs: list[Any]) -> tuple[int, int, int]:
        """The last is 0 if the model cannot be traced on these inputs."""
        largest = 0
        with contextlib.suppress(Exception), torch.no_grad():
            model = copy.deepcopy(self.model)
            with _Largest() as watch:
                model(*inputs)
            largest = max(watch.bytes, 1)
        return count_bytes(self.model.state_dict()), count_bytes(inputs), largest


class _Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.bytes = max(self.bytes, count_bytes(result))
        return result


def _bytes(sizes: tuple[int, int, int], copies: tuple[int, int, int]) -> int:
    return sum(size * count for size, count in zip(sizes, copies, strict=True))


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    available = re.findall(r"MemAvailable:\s*(\d+) kB", read_proc("/proc/meminfo"))
    return min([memory_limit(), *(int(kilobytes) << 10 for kilobytes in available)])
