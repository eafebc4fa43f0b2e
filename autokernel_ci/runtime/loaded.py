"""A binding with its kernel's code loaded. It runs any call; `bound` decides which ones it gets."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from autokernel_ci.runtime import rebind
from autokernel_ci.runtime.answers import Runner
from autokernel_ci.runtime.binding import read_binding
from autokernel_ci.runtime.declines import Declines, Reason, Refusal
from autokernel_ci.runtime.errors import BindingWarning
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.kernel_file import KERNEL_FILE, load_kernel
from autokernel_ci.runtime.store import source_files
from autokernel_ci.runtime.swap import DECLINED, scope, set_scope


class LoadedKernel:
    def __init__(self, path: Path, owner: type[nn.Module]) -> None:
        self.path, self.owner = path, owner
        self.binding = read_binding(path)
        self.site = self.binding.site
        files = source_files(path)
        self.launcher, native = files.pop(KERNEL_FILE), next(iter(files.values()), None)
        self.source = load_kernel(self.launcher, self.binding.values, native)
        self.kernel_fn: Callable[..., Any] = self.source.kernel_fn
        self.supports: Callable[..., Any] | None = getattr(self.source, "supports", None)
        self.locations = [rebind.locate(reference, owner) for reference in self.binding.target.references]
        self.original = self.locations[0].function if self.locations else None
        if pattern := self.binding.target.pattern:
            self.original = pattern.function()
        adapter = self.binding.adapter
        # With no guard, no count and no fallback.
        self.run: Runner = (
            adapter.caller(self.kernel_fn, self.supports, DECLINED) if adapter else self._run_unadapted
        )
        self.error: str | None = None  # once the kernel has raised or been wrong, the original runs
        self.fault: str | None = None  # the same as a sentence, even if the kernel still takes other calls
        self.retirement: Refusal | None = None  # the same as the reason for each call since
        self.declines = Declines()
        self.has_warned = False

    def invocation(
        self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Invocation:
        site: Any = self.original if module is None else module
        return Invocation(site, args, kwargs, is_module=module is not None)

    def retire(self, failure: str) -> None:
        self.error, self.fault = failure, f"it raises {failure}"
        self.retirement = Refusal(Reason.RAISED, failure)
        self.warn(f"the kernel for {self.binding.site} raised, so the original runs: {failure}")

    def report_difference(self, difference: str, retire: bool) -> None:
        is_first, self.fault = self.fault is None, f"it differs from the original: {difference}"
        if retire:
            self.error, self.retirement = difference, Refusal(Reason.DIFFERS, difference)
        if is_first:
            self.warn(f"the kernel for {self.binding.site} differs, so the original runs: {difference}")

    def warn(self, message: str) -> None:
        self.has_warned = True
        warnings.warn(message, BindingWarning, stacklevel=2)

    def _run_unadapted(self, module: nn.Module | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Such a kernel may call the code that it replaces, and must then reach the original."""
        site = self if module is None else module
        if scope.inside is site:
            return DECLINED
        positional = args if module is None else (module, *args)
        outer = scope.inside
        set_scope("inside", site)
        try:
            if self.supports is not None and not self.supports(*positional, **kwargs):
                return DECLINED
            return self.kernel_fn(*positional, **kwargs)
        finally:
            set_scope("inside", outer)
