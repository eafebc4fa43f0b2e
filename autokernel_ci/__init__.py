"""Faster kernels for PyTorch models, found nightly and merged as pull requests.

The names below and the command line are the public interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autokernel_ci.runtime.apply import apply, explain, hits, remove
    from autokernel_ci.runtime.errors import BindingWarning
    from autokernel_ci.runtime.native import load_native
    from autokernel_ci.runtime.workload import Workload

__all__ = ["BindingWarning", "Workload", "apply", "explain", "hits", "load_native", "remove"]
_HOMES = {"BindingWarning": "errors", "Workload": "workload", "load_native": "native"}


def __getattr__(name: str) -> Any:
    """On first use, since publishing and reporting run on machines that have no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.runtime.{_HOMES.get(name, 'apply')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
