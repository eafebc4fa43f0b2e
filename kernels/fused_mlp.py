"""down(activation(gate(x)) * up(x)), in two variants. Products and the activation are in fp32.

split: cuBLAS computes gate and up, and one elementwise kernel joins them in place.
fused: the product template computes both and joins them in registers, so only the hidden tensor is written:
       one trip of it through memory, where split makes five. It needs sm_80 or later, and either few rows or
       layouts that TMA can read. Other calls run as split.

cuBLAS computes the down product, unless the rows are few. For the backward, x, gate and up are kept, and one
elementwise step gives dgate, dup and the hidden tensor again. In the fused variant that step is the epilogue
of dhidden = dy @ w_down, which so never goes through memory. cuBLAS computes the other products.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autokernel_ci.fusion.templates.linear import (
    ACTIVATIONS,
    DTYPES,
    activate,
    activation_kernel,
    allows_tf32,
    as_operator,
    biased,
    contiguous,
    is_linear,
    linear_epilogue,
    odds,
)
from autokernel_ci.fusion.templates.pointwise import MIN_SHARED_MEMORY, card, ceil_div, normal_cdf
from autokernel_ci.fusion.templates.product import (
    GROUP,
    THIN_ROWS,
    by_tma,
    multiply,
    tiles_fit,
)
from autokernel_ci.fusion.templates.tiles import columns_of, tile_at, tile_sums


@triton.jit
def gated_epilogue(
    data: tl.tensor, m: tl.tensor, n: tl.tensor, first: tl.tensor, second: tl.tensor
) -> tuple[tl.tensor, ...]:
    """`data` is the activation, the width and both biases."""
    gate, up = biased(first, data[2], n, data[1]), biased(second, data[3], n, data[1])
    return activate(gate, data[0]) * up, gate, up


@triton.jit
def _through(dy: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """dy times the activation's slope at x."""
    if ACTIVATION == "silu" or ACTIVATION == "gelu_tanh":
        share = 1 / (1 + odds(x, ACTIVATION))
        rate = 1.0 if ACTIVATION == "silu" else 1.59576912 + 0.214064449 * x * x
        dx = dy * (share + x * share * (1 - share) * rate)
    elif ACTIVATION == "gelu":
        dx = dy * (normal_cdf(x) + x * 0.398942280 * tl.exp2(-0.721347520 * x * x))
    else:
        dx = tl.where(x <= 0, 0.0, dy * 2 * x if ACTIVATION == "relu2" else dy)
    return dx


@triton.jit
def _backward(
    dhidden: tl.tensor, both_ptr: tl.tensor, hidden_ptr: tl.tensor, gate_ptr: tl.tensor, up_ptr: tl.tensor,
    row: tl.tensor, n: tl.tensor, N: tl.tensor, mask: tl.tensor, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    # A row of `both` is dgate and then any dup, so that one product gives the gradients of both weights.
    at = row.to(tl.int64) * N
    gate = tl.load(gate_ptr + at + n, mask, eviction_policy="evict_first")
    up = 1.0 if up_ptr is None else tl.load(up_ptr + at + n, mask, eviction_policy="evict_first")
    dhidden, gate = dhidden.to(tl.float32), gate.to(tl.float32)
    hidden = activate(gate, ACTIVATION)
    both_ptr += at if up_ptr is None else 2 * at
    tl.store(both_ptr + n, _through(dhidden * up, gate, ACTIVATION), mask)
    if up_ptr is not None:
        tl.store(both_ptr + N + n, dhidden * hidden, mask)
    if hidden_ptr is not None:
        tl.store(hidden_ptr + at + n, hidden * up, mask)


@triton.jit
def backward_kernel(
    dhidden_ptr: tl.tensor, both_ptr: tl.tensor, hidden_ptr: tl.tensor, gate_ptr: tl.tensor,
    up_ptr: tl.tensor, N: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(N, BLOCK)
    row, n = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    dhidden = tl.load(dhidden_ptr + row.to(tl.int64) * N + n, n < N, eviction_policy="evict_first")
    _backward(dhidden, both_ptr, hidden_ptr, gate_ptr, up_ptr, row, n, N, n < N, ACTIVATION)


@triton.jit(do_not_specialize=["M"])
def dhidden_kernel(
    dy: tl.tensor, w_down: tl.tensor, both_ptr: tl.tensor, hidden_ptr: tl.tensor, gate_ptr: tl.tensor,
    up_ptr: tl.tensor, M: tl.tensor, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr,
    GROUP: tl.constexpr, STAGGER: tl.constexpr,
) -> None:  # fmt: skip
    # The epilogue moves five tiles. With plain loads and stores, only dhidden crosses shared memory.
    BLOCK_M: tl.constexpr = dy.block_shape[0]
    BLOCK_K: tl.constexpr = dy.block_shape[1]
    BLOCK_N: tl.constexpr = w_down.block_shape[1]
    PART: tl.constexpr = 64  # columns that the epilogue takes at a time
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tiles = row_tiles * column_tiles
    if STAGGER:  # programs with a tile fewer start late, so their epilogues meet the others' products
        spare = tl.program_id(0) > (tiles - 1) % tl.num_programs(0)
        nanoseconds = tl.where(spare, 4 * K, 0)
        tl.inline_asm_elementwise("nanosleep.u32 $1;", "=r,r", [nanoseconds], tl.int32, is_pure=False, pack=1)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = tile_at(tile, row_tiles, column_tiles, GROUP)
        m, n = top * BLOCK_M, left * BLOCK_N
        sums = tile_sums(dy, w_down, m, n, M, N, K, None, "tma", "plain", BLOCK_M, BLOCK_N, BLOCK_K)
        dhidden, row = sums.to(dy.dtype), m + tl.arange(0, BLOCK_M)[:, None]  # rounding frees registers
        for first in tl.static_range(0, BLOCK_N, PART):
            column = n + first + tl.arange(0, PART)[None, :]
            _backward(
                columns_of(dhidden, first, PART), both_ptr, hidden_ptr, gate_ptr, up_ptr,
                row, column, N, (row < M) & (column < N), ACTIVATION,
            )  # fmt: skip


VARIANT = "fused"
BLOCK = 2048
FUSED_BACKWARD = True  # or cuBLAS computes dhidden, and an elementwise kernel follows
TUNABLES = {  # most are the template's
    "BLOCK": [1024, 2048, 4096],
    "BLOCK_M": [64, 128, 256],
    "BLOCK_N": [128, 256],
    "BLOCK_K": [32, 64],
    "GROUP": [4, 8, 16, 32],
    "WARPS": [4, 8],
    "STAGES": [2, 3, 4, 5],
    "FUSED_BACKWARD": [False, True],
}
VARIANTS = {
    "fused": ["BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP", "WARPS", "STAGES", "FUSED_BACKWARD"],
    "split": ["BLOCK"],
}

BACKWARD = True


def fits(shared_memory: int, itemsize: int) -> bool:
    return VARIANT == "split" or shared_memory < MIN_SHARED_MEMORY or tiles_fit(shared_memory)


def _split(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor | None,
    b_gate: torch.Tensor | None, b_up: torch.Tensor | None, activation: str, keep: bool,
) -> list[torch.Tensor]:  # fmt: skip
    """The hidden tensor, and with `keep` the gate and any up after it."""
    gate = F.linear(x, w_gate, b_gate).contiguous()
    up = None if w_up is None else F.linear(x, w_up, b_up).contiguous()
    out = torch.empty_like(gate) if keep else None
    if (size := gate.numel()) and activation != "none":
        with torch.cuda.device(x.get_device()):
            activation_kernel[(ceil_div(size, BLOCK),)](
                out, gate, up, size, ACTIVATION=activation, BLOCK=BLOCK
            )
    return [tensor for tensor in (out, gate, up) if tensor is not None] if keep else [gate]


def _results(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor | None, *rest: Any
) -> list[torch.Tensor]:
    count = 1 if not rest[-1] else 2 if w_up is None else 3
    return [x.new_empty(x.shape[0], w_gate.shape[0]) for _ in range(count)]


def _fuses(x: torch.Tensor, *weights: torch.Tensor) -> bool:
    """With many rows and no TMA, cuBLAS is the faster."""
    if card(x)[1] < MIN_SHARED_MEMORY or allows_tf32(x) or not 0 < len(x) < 2**30:
        return False
    if len({weight.stride() for weight in weights}) > 1:
        return False
    is_read = by_tma(x, *weights) or (len(weights) == 1 and by_tma(x, weights[0].T))
    return len(x) <= THIN_ROWS or (is_read and len(weights[0]) % 8 == 0)


def _layer(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor | None,
    b_gate: torch.Tensor | None, b_up: torch.Tensor | None, activation: str, keep: bool,
) -> list[torch.Tensor]:  # fmt: skip
    """Returns what `_split` does."""
    weights = [w_gate] if w_up is None else [w_gate, w_up]
    if not _fuses(x, *weights):
        return _split(x, w_gate, w_up, b_gate, b_up, activation, keep)
    results = _results(x, w_gate, w_up, keep)
    data = tl.constexpr(activation), len(w_gate), contiguous(b_gate), contiguous(b_up)
    multiply(x, [w.T for w in weights], results, data, linear_epilogue if w_up is None else gated_epilogue)
    return results


def _gradient_results(
    dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor | None, w_gate: torch.Tensor, *rest: Any
) -> list[torch.Tensor]:
    (M, N), (wants_dx, wants_hidden) = gate.shape, rest[-2:]
    widths = N if up is None else 2 * N, w_gate.shape[1] if wants_dx else 0, N if wants_hidden else 0
    return [gate.new_empty(M, width) for width in widths]


def _gradients(
    dy: torch.Tensor, gate: torch.Tensor, up: torch.Tensor | None, w_gate: torch.Tensor,
    w_up: torch.Tensor | None, w_down: torch.Tensor | None, activation: str,
    wants_dx: bool, wants_hidden: bool,
) -> list[torch.Tensor]:  # fmt: skip
    """dgate beside any dup, then dx and the hidden tensor, which are empty unless wanted."""
    both, dx, hidden = _gradient_results(dy, gate, up, w_gate, wants_dx, wants_hidden)
    (M, N), tensors = gate.shape, (both, hidden if wants_hidden else None, gate, up)
    processors, shared_memory, _ = card(dy)
    stages = min(4, (shared_memory - 17 * 1024) // (2 * (128 + 256) * 64))
    fuses = (
        VARIANT == "fused" and FUSED_BACKWARD and dy.element_size() == 2 and stages > 1 and 128 <= M < 2**30
    )
    staggers = dy.is_cuda and not triton.knobs.runtime.interpret  # the interpreter runs no PTX
    with torch.cuda.device(dy.get_device()):
        if fuses and w_down is not None and by_tma(dy, w_down):
            dhidden_kernel[(min(ceil_div(M, 128) * ceil_div(N, 256), processors),)](
                TensorDescriptor.from_tensor(dy, [128, 64]), TensorDescriptor.from_tensor(w_down, [64, 256]),
                *tensors, M, N, dy.shape[1], ACTIVATION=activation, GROUP=GROUP, STAGGER=staggers,
                num_warps=8, num_stages=stages, maxnreg=255,
            )  # fmt: skip
        elif M:
            if w_down is not None:  # hidden then takes the place of its gradient
                dy = torch.mm(dy, w_down, out=hidden if wants_hidden else torch.empty_like(gate))
            backward_kernel[(M * ceil_div(N, BLOCK),)](dy, *tensors, N, ACTIVATION=activation, BLOCK=BLOCK)
    if wants_dx:
        torch.mm(both[:, :N], w_gate, out=dx)
        if w_up is not None:
            dx.addmm_(both[:, N:], w_up)
    return [both, dx, hidden]


_layer_op, _gradients_op = as_operator(_layer, _results), as_operator(_gradients, _gradient_results)


def _hidden(*arguments: Any) -> list[torch.Tensor]:
    if VARIANT == "split":
        return _split(*arguments)
    return _layer_op(*arguments) if torch.compiler.is_compiling() else _layer(*arguments)


class MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor | None,
        b_gate: torch.Tensor | None, b_up: torch.Tensor | None,
        w_down: torch.Tensor | None, b_down: torch.Tensor | None, activation: str,
    ) -> torch.Tensor:  # fmt: skip
        hidden, *kept = _hidden(x, w_gate, w_up, b_gate, b_up, activation, True)
        ctx.save_for_backward(x, kept[0], None if w_up is None else kept[1], w_gate, w_up, w_down)
        ctx.activation = activation
        return hidden if w_down is None else F.linear(hidden, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("this MLP kernel has no second derivative")
        x, gate, *saved = ctx.saved_tensors
        dy, N, needs = dy.contiguous(), gate.shape[1], ctx.needs_input_grad
        gradients: Any = _gradients_op if torch.compiler.is_compiling() else _gradients
        both, dx, hidden = gradients(dy, gate, *saved, ctx.activation, needs[0], needs[5])
        with torch.autocast(x.device.type, enabled=False):  # as in the forward
            down = dy.T @ hidden if needs[5] else None, dy.sum(0) if needs[6] else None
            del hidden
            dweights = (both.T @ x).split(N) if needs[1] or needs[2] else [None]
            dbiases = both.sum(0).split(N) if needs[3] or needs[4] else [None]
        found = (dx, dweights[0], dweights[-1], dbiases[0], dbiases[-1], *down, None)
        return tuple(value if needs[i] else None for i, value in enumerate(found))


def supports(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    w_down: torch.Tensor | None,
    activation: str = "silu",
    b_gate: torch.Tensor | None = None,
    b_up: torch.Tensor | None = None,
    b_down: torch.Tensor | None = None,
) -> bool:
    return (
        x.dtype in DTYPES
        and x.ndim > 0
        and activation in ACTIVATIONS
        and not torch.is_autocast_enabled(x.device.type)
        and is_linear(x, x.shape[-1], w_gate, b_gate)
        and is_linear(x, x.shape[-1], w_up, b_up)
        and (w_up is None or w_up.shape == w_gate.shape)
        and is_linear(x, w_gate.shape[0], w_down, b_down)
    )


def kernel_fn(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    w_down: torch.Tensor | None,
    activation: str = "silu",
    b_gate: torch.Tensor | None = None,
    b_up: torch.Tensor | None = None,
    b_down: torch.Tensor | None = None,
) -> torch.Tensor:
    layer = x.reshape(-1, x.shape[-1]), w_gate, w_up, b_gate, b_up
    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (*layer, w_down, b_down)
    )
    if trains and any(t is not None and t.requires_grad for t in layer):
        out = MLP.apply(*layer, w_down, b_down, activation)
    else:
        (out,) = _hidden(*layer, activation, False)
        if w_down is not None and not trains and out.shape[0] <= THIN_ROWS:
            (out,) = _hidden(out, w_down, None, b_down, None, "none", False)
        elif w_down is not None:
            out = F.linear(out, w_down, b_down)
    return out.view(*x.shape[:-1], out.shape[1])
