"""Sees each run of a module's forward. A hook would miss a call such as `child.forward(x)`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

Patch = tuple[dict[str, Any], str, Any]  # a dict, a key and its new value


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it leaves other keys as the code inside has set them."""
    with ExitStack() as undo:
        for table, key, value in patches:
            if key in table:
                undo.callback(table.__setitem__, key, table[key])
            else:
                undo.callback(table.pop, key, None)
            table[key] = value
        yield


def forward_through(module: nn.Module, call: Callable[..., Any]) -> AbstractContextManager[None]:
    """In here, the module's forward is `call(forward, *args, **kwargs)`."""
    forward = module.forward
    return patched([(vars(module), "forward", functools.wraps(forward)(functools.partial(call, forward)))])


@contextmanager
def outermost_calls(
    model: nn.Module, note: Callable[[nn.Module, Any], object] = lambda module, result: None
) -> Iterator[dict[nn.Module, None]]:
    """Collects the modules that run in here, other than from inside another. `note` sees every call's end."""
    found: dict[nn.Module, None] = {}
    running: list[nn.Module] = []

    def run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(module)
        found[running[0]] = None
        try:
            note(module, result := forward(*args, **kwargs))
            return result
        finally:
            running.pop()

    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(forward_through(module, functools.partial(run, module)))
        yield found
