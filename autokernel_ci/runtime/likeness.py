"""Tells in one native call that tensors are like the last ones to pass a guard.

Python takes about 0.1 µs for each attribute of a tensor that it reads. Dynamo's `TensorGuards` compares the
type, dispatch keys, dtype, device and sizes of four tensors in the time of three such reads.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch._C._dynamo import guards

# While this holds, as it does beneath a dispatch mode, a negated view would match a plain tensor.
ignores_signs = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch._C.DispatchKey.Negative
)


class Likeness:
    """Both methods take dense tensors alone: a nested one would abort the process."""

    def __init__(self, shapes: Iterable[Sequence[int | None]]) -> None:
        self._sizes = [list(shape) for shape in shapes]  # None: any size
        self._strides = [[None] * len(sizes) for sizes in self._sizes]
        self.matches: Callable[..., bool] = lambda *tensors: False

    def learn(self, *tensors: torch.Tensor) -> bool:
        """Keeps no reference to them. Returns True, so that it can end a chain of conditions."""
        if len(set(map(id, tensors))) < len(tensors):  # it never matches a call with one tensor twice
            return True
        # It is private. A torch without it gives the same answers from the guard's own reads.
        if native := getattr(guards, "TensorGuards", None):
            self.matches = native(
                *tensors, dynamic_dims_sizes=self._sizes, dynamic_dims_strides=self._strides
            ).check
        return True
