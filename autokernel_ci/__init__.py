"""Faster kernels for PyTorch models, found nightly and merged as pull requests.

The names below and the command line are the public interface. Submodules are internal.
"""

from autokernel_ci.runtime.apply import apply, hits, remove
from autokernel_ci.runtime.errors import BindingWarning
from autokernel_ci.runtime.native import load_native

__all__ = ["BindingWarning", "apply", "hits", "load_native", "remove"]
