"""What a user could have for free: stock code, PyTorch's own fused op, `torch.compile` and Liger."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from autokernel_ci.profiling.families import family_named
from benchmarks.kernel_clock import Contender


def _rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


# Stock code, where it is not the family's reference. That is PyTorch's fused op for most families.
STOCK: dict[str, Callable[..., Any]] = {"rmsnorm": _rmsnorm, "rotary_embedding": _rotary}
FUSED_OPS: dict[str, Callable[..., Any]] = {
    "rmsnorm": lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps),
    "cross_entropy": F.cross_entropy,  # with no copy of the logits in fp32
}


def torch_peers(family: str, args: Sequence[Any], compiled: bool = True) -> dict[str, Contender]:
    stock = STOCK.get(family, family_named(family).reference)
    peers = {"eager": Contender(stock, args)}
    if family in FUSED_OPS:
        peers["fused op"] = Contender(FUSED_OPS[family], args)
    if compiled:
        torch.compiler.reset()
        peers["compile"] = Contender(torch.compile(stock, dynamic=False, fullgraph=True), args)
    return peers


class KnownAnswers(TorchDispatchMode):
    """What the host reads from the device is noted, and given back while a CUDA graph records."""

    answers: list[Any]

    def __enter__(self) -> Any:
        self.recording = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
        self.answers = self.answers if self.recording else []
        self.next = iter(self.answers)
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._local_scalar_dense.default:
            return func(*args, **kwargs or {})
        if not self.recording:
            self.answers.append(func(*args))
        return next(self.next)


class LigerLoss(torch.autograd.Function):
    """Liger's cross-entropy waits for the device four times. This is its work alone, fit for a graph."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, known: KnownAnswers) -> Tensor:
        from liger_kernel.ops.cross_entropy import cross_entropy_forward

        with known:
            loss, *_, gradient = cross_entropy_forward(
                logits, targets, None, -100, 0.0, 0.0, "mean", None, False
            )
        ctx.gradient = gradient.detach()
        return loss

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient, None, None


def liger_autotuners() -> list[Any]:
    if importlib.util.find_spec("liger_kernel") is None:
        return []
    from liger_kernel.ops import mlp
    from triton.runtime import Autotuner

    return [value for value in vars(mlp).values() if isinstance(value, Autotuner)]


def liger_peers(family: str, args: Sequence[Any]) -> Iterator[Contender]:
    """Each of Liger's forms, with its defaults, on inputs in the layout that suits it."""
    if importlib.util.find_spec("liger_kernel") is None:
        return
    from liger_kernel import ops

    x, trains = args[0], args[0].requires_grad
    match family:
        case "rmsnorm":
            yield Contender(ops.LigerRMSNormFunction.apply, args, in_place=trains)
        case "layernorm":
            yield Contender(ops.LigerLayerNormFunction.apply, args)
        case "softmax":
            yield Contender(ops.LigerSoftmaxFunction.apply, args)
        case "cross_entropy":
            own = x.detach().clone().requires_grad_(trains), args[1], KnownAnswers()
            yield Contender(LigerLoss.apply, own, in_place=trains)
        case "rotary_embedding":  # it turns halves, of two tensors that lie as [batch, length, heads, dim]
            q, k = (half.transpose(1, 2).contiguous().transpose(1, 2) for half in x.detach().chunk(2, 1))
            tables = [torch.cat((table, table), -1)[None] for table in args[1:]]
            rope = ops.LigerRopeFunction.apply
            yield Contender(rope, (q.requires_grad_(trains), k.requires_grad_(trains), *tables), True)
        case "fused_mlp":
            join = ops.LigerSiLUMulFunction.apply
            yield Contender(
                lambda x, gate, up, down: F.linear(join(F.linear(x, gate), F.linear(x, up)), down), args[:4]
            )
            yield Contender(lambda x, *weights: ops.LigerMLPFunction.apply(x[None], *weights), args[:4])
