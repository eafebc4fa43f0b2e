"""down(activation(gate(x)) * up(x)), in two variants. Both leave the down product to cuBLAS.

split: cuBLAS computes gate and up, and one elementwise kernel joins them in place.
fused: one tensor-core kernel computes both and joins them in registers, so only the hidden tensor is
       written: one trip of it through memory, where split makes five. It needs 16-bit values, a
       tile of rows, and layouts that TMA can read. Other calls run as split.

Products accumulate in fp32, and the activation is in fp32.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = x / (1 + tl.exp2(x * -1.44269504))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), with u = sqrt(2/π) * (x + 0.044715 x³).
        y = x / (1 + tl.exp2(x * (-2.30220820 - 0.102943240 * x * x)))
    elif ACTIVATION == "gelu":
        # x * Φ(x), with a minimax polynomial for log2 Φ(-|x|). Φ is within 1e-7, at half the cost of erf.
        a = tl.abs(x)
        p = -0.000247869768 + a * (-0.000132293961 + a * (2.63142275e-05 - a * 1.59684851e-06))
        p = -1.15110657 + a * (-0.459191307 + a * (-0.0525632593 + a * (0.00718396298 + a * p)))
        tail = tl.exp2(a * p - 1)
        y = x * tl.where(x < 0, tail, 1 - tail)
    else:
        y = tl.where(x < 0, 0.0, x)  # keeps NaN
        if ACTIVATION == "relu2":
            y *= y
    return y


@triton.jit
def activation_kernel(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, size: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    hidden = _activate(tl.load(gate_ptr + i, i < size).to(tl.float32), ACTIVATION)
    if up_ptr is not None:
        hidden *= tl.load(up_ptr + i, i < size).to(tl.float32)
    tl.store(gate_ptr + i, hidden, i < size)


@triton.jit
def _add_bias(values: tl.tensor, bias_ptr: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias_ptr is not None:
        column = n + tl.arange(0, values.shape[1])
        values += tl.load(bias_ptr + column, column < N).to(tl.float32)[None, :]
    return values


@triton.jit(do_not_specialize=["M"])
def hidden_kernel(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, b_gate_ptr: tl.tensor, b_up_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    ACTIVATION: tl.constexpr, LAYOUT: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # out, x and weights are TMA descriptors: reads past an edge give zeros, and writes there are dropped.
    # A tile has two halves: gate and up of the same columns, or without up, two blocks of columns.
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    HALF: tl.constexpr = out.block_shape[1]
    GATED: tl.constexpr = LAYOUT == "gate_up" or LAYOUT == "up_gate"
    COLUMNS: tl.constexpr = HALF if GATED else 2 * HALF
    row_tiles, column_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, COLUMNS)
    # Flattening lets the next tile's loads run during this tile's activation.
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        # Tiles sweep bands of GROUP row tiles, so those that run together share operands in L2.
        band, within = tile // (GROUP * column_tiles), tile % (GROUP * column_tiles)
        height = tl.minimum(row_tiles - band * GROUP, GROUP)
        m, n = (band * GROUP + within % height) * BLOCK_M, within // height * COLUMNS
        both = tl.zeros((BLOCK_M, 2 * HALF), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            if GATED:
                stacked = weights.load([0, n, k * BLOCK_K]).reshape(2 * HALF, BLOCK_K)
                both = tl.dot(x.load([m, k * BLOCK_K]), stacked.T, both)
            elif LAYOUT == "out_in":
                both = tl.dot(x.load([m, k * BLOCK_K]), weights.load([n, k * BLOCK_K]).T, both)
            else:
                both = tl.dot(x.load([m, k * BLOCK_K]), weights.load([k * BLOCK_K, n]), both)
        left, right = both.reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
        if LAYOUT == "up_gate":
            left, right = right, left
        left = _activate(_add_bias(left, b_gate_ptr, n, N), ACTIVATION)
        if GATED:
            out.store([m, n], (left * _add_bias(right, b_up_ptr, n, N)).to(out.dtype))
        else:
            out.store([m, n], left.to(out.dtype))
            right = _activate(_add_bias(right, b_gate_ptr, n + HALF, N), ACTIVATION)
            out.store([m, n + HALF], right.to(out.dtype))


VARIANT = "fused"
BLOCK = 2048
BLOCK_M = 128
BLOCK_N = 256  # gate and up together
BLOCK_K = 64
GROUP = 16
WARPS = 8
STAGES = 4
PROGRAMS_PER_SM = 1  # resident programs, which loop over the tiles
TUNABLES = {
    "BLOCK": [1024, 2048, 4096],
    "BLOCK_M": [64, 128, 256],
    "BLOCK_N": [128, 256],
    "BLOCK_K": [32, 64],
    "GROUP": [4, 8, 16, 32],
    "WARPS": [4, 8],
    "STAGES": [2, 3, 4, 5],
    "PROGRAMS_PER_SM": [1, 2],
}
VARIANTS = {
    "fused": ["BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP", "WARPS", "STAGES", "PROGRAMS_PER_SM"],
    "split": ["BLOCK"],
}

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fits(shared_memory: int, itemsize: int) -> bool:
    if VARIANT == "split" or itemsize != 2:
        return True
    in_registers = BLOCK_M * BLOCK_N <= 128 * 32 * WARPS  # at most 128 sums for each thread
    values = STAGES * (BLOCK_M + BLOCK_N) * BLOCK_K + BLOCK_M * BLOCK_N // 2
    return in_registers and PROGRAMS_PER_SM * (values * itemsize + 1024) <= shared_memory


def _tma_reads(matrix: torch.Tensor) -> bool:
    (step, unit), width = matrix.stride(), matrix.shape[1]
    return unit == 1 and step >= width and step % 8 == 0 and matrix.data_ptr() % 16 == 0


def _describe(w_gate: torch.Tensor, w_up: torch.Tensor | None) -> tuple[TensorDescriptor, str] | None:
    """One descriptor for the weights and the name of its layout, if TMA can read them."""
    if w_up is None:
        if _tma_reads(w_gate):
            return TensorDescriptor.from_tensor(w_gate, [BLOCK_N, BLOCK_K]), "out_in"
        if _tma_reads(w_gate.T):
            return TensorDescriptor.from_tensor(w_gate.T, [BLOCK_K, BLOCK_N]), "in_out"
        return None
    # Gate and up are read in place as one [2, N, K] tensor, whose first stride is the distance between
    # them. So a single wide product does both. Only their own elements are ever read.
    (N, K), step = w_gate.shape, w_gate.stride(0)
    gap = (w_up.data_ptr() - w_gate.data_ptr()) // w_gate.element_size()
    if not (_tma_reads(w_gate) and _tma_reads(w_up) and w_up.stride(0) == step):
        return None
    if not N * step <= abs(gap) < 2**39:  # a TMA stride is under 2⁴⁰ bytes
        return None
    if triton.knobs.runtime.interpret and w_gate.is_cuda:  # the interpreter would copy only the first
        return None
    first, layout = (w_gate, "gate_up") if gap > 0 else (w_up, "up_gate")
    return TensorDescriptor(first, [2, N, K], [abs(gap), step, 1], [2, BLOCK_N // 2, BLOCK_K]), layout


def _split(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    b_gate: torch.Tensor | None,
    b_up: torch.Tensor | None,
    activation: str,
) -> torch.Tensor:
    gate = F.linear(x, w_gate, b_gate).contiguous()
    up = None if w_up is None else F.linear(x, w_up, b_up).contiguous()
    if size := gate.numel():
        with torch.cuda.device(x.get_device()):
            activation_kernel[((size + BLOCK - 1) // BLOCK,)](
                gate, up, size, ACTIVATION=activation, BLOCK=BLOCK
            )
    return gate


def _fused(
    x: torch.Tensor,
    w_gate: torch.Tensor,
    w_up: torch.Tensor | None,
    b_gate: torch.Tensor | None,
    b_up: torch.Tensor | None,
    activation: str,
) -> torch.Tensor:
    (M, K), N = x.shape, w_gate.shape[0]
    described = BLOCK_M <= M < 2**30 and N % 8 == 0 and _tma_reads(x) and _describe(w_gate, w_up)
    if not described:
        return _split(x, w_gate, w_up, b_gate, b_up, activation)
    weights, layout = described
    out = x.new_empty(M, N)
    columns = BLOCK_N if w_up is None else BLOCK_N // 2
    tiles = ((M + BLOCK_M - 1) // BLOCK_M) * ((N + columns - 1) // columns)
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    with torch.cuda.device(x.get_device()):
        hidden_kernel[(min(tiles, PROGRAMS_PER_SM * processors),)](
            TensorDescriptor.from_tensor(out, [BLOCK_M, BLOCK_N // 2]),
            TensorDescriptor.from_tensor(x, [BLOCK_M, BLOCK_K]),
            weights,
            None if b_gate is None else b_gate.contiguous(),
            None if b_up is None else b_up.contiguous(),
            M, N, K, ACTIVATION=activation, LAYOUT=layout, GROUP=GROUP, num_warps=WARPS, num_stages=STAGES,
        )  # fmt: skip
    return out


# TMA needs aligned addresses, which torch.compile cannot see. So a graph calls _fused as one operator.
_fused_op = torch.library.custom_op(f"{__name__.replace('.', '_')}::hidden", _fused, mutates_args=())
_fused_op.register_fake(lambda x, w_gate, *rest: x.new_empty(x.shape[0], w_gate.shape[0]))


def _is_linear(x: torch.Tensor, width: int, weight: torch.Tensor | None, bias: torch.Tensor | None) -> bool:
    """Whether this layer, if it is there, takes `width` values like x's."""
    if weight is None:
        return bias is None
    return (
        (weight.ndim, weight.dtype, weight.device) == (2, x.dtype, x.device)
        and weight.shape[1] == width
        and weight.numel() > 0
        and (bias is None or (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], x.dtype, x.device))
    )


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
        and _is_linear(x, x.shape[-1], w_gate, b_gate)
        and _is_linear(x, x.shape[-1], w_up, b_up)
        and (w_up is None or w_up.shape == w_gate.shape)
        and _is_linear(x, w_gate.shape[0], w_down, b_down)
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
    arguments = x.reshape(-1, x.shape[-1]), w_gate, w_up, b_gate, b_up, activation
    if VARIANT == "split" or x.dtype == torch.float32:
        hidden = _split(*arguments)
    else:
        hidden = _fused_op(*arguments) if torch.compiler.is_compiling() else _fused(*arguments)
    out = hidden if w_down is None else F.linear(hidden, w_down, b_down)
    return out.view(*x.shape[:-1], out.shape[1])
