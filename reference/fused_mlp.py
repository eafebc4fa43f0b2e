"""down(activation(gate(x)) * up(x)), with weights as in `nn.Linear`.

Without `w_up` it is ungated, and without `w_down` it stops after the activation.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from autokernel_ci.profiling.cases import Case, tensor
from autokernel_ci.profiling.families import DTYPES, Probe
from autokernel_ci.runtime.adapter import Adapter, Call, Value, const

AUTOCASTS = True
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def reference(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor | None,
    w_down: Tensor | None,
    activation: str = "silu",
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Tensor:
    hidden = ACTIVATIONS[activation](F.linear(x, w_gate, b_gate))
    if w_up is not None:
        hidden = hidden * F.linear(x, w_up, b_up)
    return hidden if w_down is None else F.linear(hidden, w_down, b_down)


def flops(x: Tensor, *args: object, **kwargs: object) -> float:
    return 2 * math.prod(x.shape[:-1]) * sum(w.numel() for w in args if isinstance(w, Tensor))


def cases(gpu: bool) -> Iterator[Case]:
    def case(
        dtype: torch.dtype, shape: tuple[int, ...], hidden: int, activation: str, gated: bool = True
    ) -> Case:
        width = shape[-1]
        into, out = (
            tensor(dtype, hidden, width, scale=width**-0.5),
            tensor(dtype, width, hidden, scale=hidden**-0.5),
        )
        return Case((tensor(dtype, *shape), into, into if gated else None, out, activation), count=0)

    timed = (
        case(torch.bfloat16, (8192, 2048), 8192, "silu")
        if gpu
        else case(torch.float32, (512, 128), 512, "silu")
    )
    yield replace(timed, count=1)
    for dtype in DTYPES:
        yield case(dtype, (33, 72), 200, "silu")
    for activation, gated in itertools.product(("silu", "gelu", "gelu_tanh", "relu2"), (True, False)):
        yield case(torch.float32, (2, 9, 40), 136, activation, gated)
    yield case(torch.float16, (1, 17), 51, "gelu", gated=False)
    yield case(torch.float32, (3, 0, 40), 136, "silu")
    yield case(torch.float32, (70001, 8), 8, "silu")
    plain = case(torch.bfloat16, (33, 72), 200, "silu")
    yield plain.with_tensors([replace(plain.tensors[0], scale=1e5), *plain.tensors[1:]])  # past fp16's range
    axes = (((0, 0),), ((1, 0), (2, 0), (3, 1)))
    yield replace(case(torch.float32, (300, 72), 400, "silu"), axes=axes)
    biases = {name: tensor(torch.float32, n) for name, n in (("b_gate", 200), ("b_up", 200), ("b_down", 72))}
    yield replace(case(torch.float32, (33, 72), 200, "silu"), kwargs=biases)
    if gpu:  # tensor-core kernels: many tiles with ragged edges, and any number of few rows
        yield replace(case(torch.bfloat16, (3000, 328), 1096, "gelu_tanh"), axes=(((0, 0),),))
        yield replace(case(torch.float16, (24, 520), 1096, "silu"), axes=(((0, 0),),))
        yield case(torch.bfloat16, (1, 520), 1096, "silu")


Layer = tuple[Value, Value | None]  # a weight and its bias


def adapters(probe: Probe) -> Iterator[Adapter]:
    if len(probe.weights) > 6 or not probe.is_map(*(weight.dim() for _, weight in probe.weights)):
        return
    x = probe.tensors[0][0]
    for gate, up, down in _roles(_layers(probe)):
        layers = {"b_gate": gate, "b_up": up, "b_down": down}
        biases = {name: layer[1] for name, layer in layers.items() if layer and layer[1]}
        for transposed, activation in itertools.product((False, True), ACTIVATIONS):
            weights = [_oriented(layer, transposed) for layer in layers.values()]
            yield Adapter((Call((x, *weights, const(activation)), biases),))


def _layers(probe: Probe) -> list[Layer]:
    """Each matrix, with the vector that was registered right after it."""
    layers: list[Layer] = []
    for value, weight in probe.weights:
        if weight.dim() == 2:
            layers.append((value, None))
        elif weight.dim() == 1 and layers and layers[-1][1] is None:
            layers[-1] = (layers[-1][0], value)
        else:
            return []
    return layers if len(layers) <= 3 else []


def _roles(layers: list[Layer]) -> Iterator[tuple[Layer, Layer | None, Layer | None]]:
    for order in itertools.permutations(layers):
        if len(order) == 1:
            yield order[0], None, None
        elif len(order) == 2:
            (weight, bias), down = order
            halves = [(weight.then("half", n), bias and bias.then("half", n)) for n in (0, 1)]
            yield order[0], None, down
            yield halves[0], halves[1], down  # gate and up in one matrix
            yield halves[1], halves[0], down
        elif len(order) == 3:
            yield order[0], order[1], order[2]


def _oriented(layer: Layer | None, transposed: bool) -> Value:
    if layer is None:
        return const(None)
    return layer[0].then("transpose") if transposed else layer[0]
