"""An operator that gives a tensor other strides where Inductor would not have to.

Inductor chooses its own layouts, whatever strides a graph's tensors have in eager. Between two convolutions
it keeps an image with its channels last, and a plain `contiguous` around a kernel would make it copy twice.
"""

from collections.abc import Sequence

import torch
from torch._inductor.lowering import register_lowering

from autokernel_ci.runtime.layout import dense_strides


def _empty(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, tuple(order)))


_operators = torch.library.Library("autokernel_ci", "FRAGMENT")
_operators.define("relaid(Tensor tensor, int[] order) -> Tensor")
_operators.impl(
    "relaid", lambda tensor, order: _empty(tensor, order).copy_(tensor), "CompositeExplicitAutograd"
)
torch.library.register_fake("autokernel_ci::relaid", _empty, lib=_operators)
relaid = torch.ops.autokernel_ci.relaid.default
register_lowering(relaid, type_promotion_kind=None)(lambda tensor, order: tensor)
