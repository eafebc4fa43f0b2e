"""Patterns: the ops of a region, as data that can be stored, matched in a graph, and run."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from autokernel_ci.runtime.device import dtype_name, named_dtype
from autokernel_ci.runtime.tensors import leaves

ATTENTION = "F.scaled_dot_product_attention"
_MODULES = {"F": F, "torch": torch, "torch.linalg": torch.linalg, "operator": operator}
_NAMES = {
    "pointwise": "add sub mul div truediv neg abs pow square sqrt rsqrt reciprocal exp expm1 log log1p "
    "sin cos erf tanh sigmoid relu relu6 leaky_relu elu gelu silu mish softplus hardswish hardsigmoid "
    "hardtanh glu clamp clip clamp_min clamp_max maximum minimum where masked_fill addcmul lerp "
    "eq ne lt le gt ge __eq__ and_ or_ invert logical_not logical_and logical_or",
    "cast": "to type type_as float half bfloat16 bool",
    "view": "view reshape expand flatten unflatten contiguous transpose permute unsqueeze getitem "
    "chunk split unbind cat stack",
    "reduction": "layer_norm group_norm rms_norm normalize softmax log_softmax mean sum amax var norm "
    "vector_norm adaptive_avg_pool2d",
    "product": "linear addmm mm matmul bmm baddbmm",
    "other": "cross_entropy nll_loss scaled_dot_product_attention repeat_interleave",
}
# None of these changes a tensor in place, unless it is asked to. Methods are spelt with a leading dot.
KINDS = {
    f"{prefix}.{name}": kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for prefix, holder in {**_MODULES, "": torch.Tensor}.items()
    if callable(vars(holder).get(name) if prefix else getattr(holder, name, None))
}
METHODS = tuple(op for op in KINDS if op.startswith("."))
FUNCTIONS = {
    op: getattr(_MODULES[op.rpartition(".")[0]], op.rpartition(".")[2]) for op in KINDS if op not in METHODS
}
RESHAPES = (".view", ".reshape", ".expand")
IMPORTS = "import operator\n\nimport torch\nimport torch.nn.functional as F\n"


@dataclass(frozen=True)
class Ref:
    """A tensor. The pattern's inputs are numbered first, then its steps."""

    index: int


@dataclass(frozen=True)
class Size:
    """A size of the step's first argument, or of an input that this is made from."""

    dim: int
    of: int | None = None


@dataclass(frozen=True)
class Mask:
    """An attention mask that is the same whatever the model's inputs."""

    causal: bool  # or else all true


@dataclass(frozen=True)
class Step:
    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dtype: torch.dtype  # of its result, in which autocast shows


@dataclass(frozen=True)
class Pattern:
    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # several give a tuple
    channels_last: tuple[int, ...] = ()  # the inputs and outputs that a kernel has so, as convolutions do

    @property
    def is_one_expression(self) -> bool:
        """Whether its other outputs are steps on the way to the last."""
        read = {ref.index for step in self.steps for ref in leaves(Ref, (step.args, dict(step.kwargs)))}
        return read.issuperset(self.outputs[:-1])

    @property
    def has_extras(self) -> bool:
        """Whether it is more than one op of its inputs."""
        first, *others = self.steps
        return bool(others) or any(isinstance(value, Mask) for value in (*first.args, *first.kwargs.values()))

    def source(self, name: str) -> str:
        """A Python function that does what the ops do. It needs IMPORTS."""
        lines = [f"def {name}({', '.join(f't{index}' for index in range(self.inputs))}):"]
        for index, step in enumerate(self.steps, self.inputs):
            words = [_spelt(value, step) for value in step.args]
            words += [f"{key}={_spelt(value, step)}" for key, value in step.kwargs.items()]
            head = words.pop(0) + step.op if step.op in METHODS else step.op
            lines.append(f"t{index} = {head}({', '.join(words)})")
        relaid = ".contiguous(memory_format=torch.channels_last)"
        results = (f"t{index}{relaid * (index in self.channels_last)}" for index in self.outputs)
        return "\n    ".join([*lines, f"return {', '.join(results)}"]) + "\n"

    def function(self) -> Callable[..., Any]:
        return _compiled(self.source("region"))

    def to_json(self) -> dict[str, Any]:
        steps = [
            {"op": step.op, "args": _to_json(step.args), "dtype": dtype_name(step.dtype)}
            | (
                {"kwargs": {key: _to_json(value) for key, value in step.kwargs.items()}}
                if step.kwargs
                else {}
            )
            for step in self.steps
        ]
        layout = {"channels_last": self.channels_last} if self.channels_last else {}
        return {"inputs": self.inputs, "steps": steps, "outputs": self.outputs} | layout

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Pattern":
        inputs, outputs = operator.index(data["inputs"]), tuple(map(operator.index, data["outputs"]))
        steps = tuple(
            Step(
                step["op"],
                _from_json(step["args"], known),
                {key: _from_json(value, known) for key, value in step.get("kwargs", {}).items()},
                named_dtype(step["dtype"]),
            )
            for known, step in enumerate(data["steps"], inputs)
        )
        for step in steps:
            if step.op not in KINDS:
                raise ValueError(f"the op {step.op!r} needs a newer autokernel-ci")
            if not all(key.isidentifier() for key in step.kwargs):
                raise TypeError(f"a keyword of {step.op} is no name")
        if not (0 < inputs <= 64 and outputs and all(0 <= index - inputs < len(steps) for index in outputs)):
            raise TypeError("its pattern's inputs or outputs are out of range")
        return cls(inputs, steps, outputs, tuple(map(operator.index, data.get("channels_last", ()))))


@functools.cache
def _compiled(source: str) -> Callable[..., Any]:
    made: dict[str, Any] = {}
    exec(compile(source, "<autokernel-ci>", "exec"), globals(), made)
    return made["region"]


def _spelt(value: Any, step: Step) -> str:
    match value:
        case Ref(index):
            return f"t{index:d}"
        case Size(dim, of):
            return f"{_spelt(step.args[0] if of is None else Ref(of), step)}.shape[{dim:d}]"
        case float() if math.isinf(value):
            return f'float("{value}")'
        case Mask(causal):
            queries, keys = (_spelt(tensor, step) for tensor in step.args[:2])
            ones = (
                f"torch.ones({queries}.shape[-2], {keys}.shape[-2], dtype=torch.bool, device={keys}.device)"
            )
            return ones + ".tril()" * causal
        case tuple():
            return f"({', '.join(_spelt(item, step) for item in value)}{',' * (len(value) == 1)})"
        case slice():
            return f"slice{_spelt((value.start, value.stop, value.step), step)}"
    return repr(value)


def _to_json(value: Any) -> Any:
    match value:
        case Ref(index):
            return {"tensor": index}
        case Size(dim, of):
            return {"size": dim} | ({} if of is None else {"of": of})
        case float() if math.isinf(value):
            return {"infinity": "+" if value > 0 else "-"}
        case Mask(causal):
            return {"mask": "causal" if causal else "full"}
        case tuple():
            return list(map(_to_json, value))
        case slice():
            return {"slice": [value.start, value.stop, value.step]}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
    return {"ellipsis": True} if value is ... else value


def _from_json(data: Any, known: int) -> Any:
    """`known` is the number of tensors so far."""
    match data:
        case list():
            return tuple(_from_json(item, known) for item in data)
        case {"tensor": int(index)} if 0 <= index < known:
            return Ref(index)
        case {"size": int(dim), "of": int(index)} if 0 <= index < known:
            return Size(dim, index)
        case {"size": int(dim), **rest} if not rest:
            return Size(dim)
        case {"infinity": "+" | "-" as sign}:
            return float(f"{sign}inf")
        case {"mask": "causal" | "full" as kind}:
            return Mask(kind == "causal")
        case {"slice": list(ends)}:
            return slice(*_from_json(ends, 0))
        case {"dtype": str(name)}:
            return named_dtype(name)
        case {"ellipsis": True}:
            return ...
        case dict():
            raise ValueError(f"unknown pattern value {data}")
    return data
