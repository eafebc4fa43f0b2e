"""Sees each run of a module's forward. A hook would miss a call such as `child.forward(x)`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def forward_through(module: nn.Module, call: Callable[..., Any]) -> Iterator[None]:
    """In here, the module's forward is `call(forward, *args, **kwargs)`."""
    forward, own = module.forward, vars(module).get("forward")
    vars(module)["forward"] = functools.wraps(forward)(functools.partial(call, forward))
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own
