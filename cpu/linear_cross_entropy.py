"""Mean cross-entropy of x @ weight.T + bias on the CPU, over the targets other than -100.

The logits exist for one chunk of rows at a time, which stays in the cache. PyTorch does the products, and
the .cpp file beside this one turns a chunk into its losses and its gradient. So the gradients are made with
the loss, and the backward only scales them.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from autokernel_ci import load_native

CHUNK = 4194304  # logits held at once
TUNABLES = {"CHUNK": [1048576, 2097152, 4194304, 8388608]}

BACKWARD = True
MIN_ROWS = 128  # of a chunk, since each chunk reads all of the weight
library = load_native(__file__)


def _run(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, needed: list[bool]) -> list[Tensor]:
    """The loss, the count of targets, and the summed loss's needed gradients among x, weight and bias."""
    rows, classes, targets = len(x), len(weight), targets.contiguous()
    step = max(CHUNK // classes, MIN_ROWS)
    buffer, losses = x.new_empty(min(rows, step), classes // 16 * 16 + 16), x.new_empty(rows)
    shapes = x.shape, weight.shape, (classes,)
    dx, dweight, dbias = (
        x.new_zeros(shape if need else 0) for shape, need in zip(shapes, needed, strict=True)
    )
    for start in range(0, rows, step):
        part = slice(start, start + step)
        chunk = buffer[: min(step, rows - start)]
        z = chunk[:, :classes]
        if bias is None:
            torch.mm(x[part], weight.T, out=z)
        else:
            torch.addmm(bias, x[part], weight.T, out=z)
        library.losses(chunk, targets[part], classes, any(needed))
        losses[part] = chunk[:, classes]
        if needed[0]:
            torch.mm(z, weight, out=dx[part])
        if needed[1]:
            dweight.addmm_(z.T, x[part])
        if needed[2]:
            dbias += z.sum(0)
    count = (targets != -100).sum()
    return [losses.sum() / count, count, *compress((dx, dweight, dbias), needed)]


# A graph calls the loop as one operator, whatever the number of rows.
_operator = torch.library.custom_op(f"{__name__.replace('.', '_')}::loss", _run, mutates_args=())


@_operator.register_fake
def _(x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, needed: list[bool]) -> list[Tensor]:
    shapes = x.shape, weight.shape, weight.shape[:1]
    gradients = [x.new_empty(shape) for shape in compress(shapes, needed)]
    return [x.new_empty(()), targets.new_empty(()), *gradients]


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, needed: list[bool]
    ) -> Tensor:
        loss, *saved = _operator(x, weight, targets, bias, needed)
        ctx.save_for_backward(*saved)
        ctx.needed = needed
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this cross-entropy kernel has no second derivative")
        count, *saved = ctx.saved_tensors
        factor = dloss / count.clamp(min=1)
        return *[saved.pop(0) * factor if need else None for need in ctx.needed], None, None


def supports(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, upcast: bool = False
) -> bool:
    return (
        all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in (x, weight, bias))
        and targets.is_cpu
        and targets.dtype == torch.int64
        and x.ndim == weight.ndim == 2
        and targets.shape == x.shape[:1]
        and x.shape[1] == weight.shape[1]
        and weight.shape[0] > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cpu")
    )


def kernel_fn(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, upcast: bool = False
) -> Tensor:
    needed = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)]
    if any(needed):
        return LinearCrossEntropy.apply(x, weight, bias, targets, needed)
    return _operator(x, weight, targets, bias, needed)[0]
