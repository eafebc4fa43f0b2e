"""Reads what a step returns: its values as tensors, and its loss."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.holders import slots_of
from autokernel_ci.runtime.tensors import named_tensors, sample

TEXT = "utf-8"  # the last part of the name of a text's bytes
_SAMPLED_ELEMENTS = 1 << 14


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    """As `named_tensors`, with those in an object's slots too."""
    return named_tensors(value, convert=_without_slots)


def _without_slots(value: Any) -> Any:
    slots = {} if isinstance(value, (torch.Tensor, tuple, Mapping)) or callable(value) else slots_of(value)
    return getattr(value, "__dict__", {}) | slots if slots else value


def named_values(value: Any) -> dict[str, torch.Tensor]:
    """As `tensors_in`, with arrays, images, numbers and text turned into tensors too."""
    return named_tensors(value, convert=_as_tensor)


def is_text(name: str) -> bool:
    return name.partition(" (inputs ")[0].rpartition(".")[2] == TEXT


def _as_tensor(value: Any) -> Any:
    """What is none of those stays as it is."""
    if isinstance(value, str):
        return {TEXT: _as_tensor(value.encode(errors="replace"))}
    if isinstance(value, (bytes, bytearray)):
        return _from_array(np.frombuffer(value, np.uint8))
    if isinstance(value, (torch.Tensor, type)):
        return value
    if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
        return _from_array(np.asarray(value))
    numbers = value if type(value) in (list, tuple) else [value]
    if numbers and all(isinstance(number, (int, float)) for number in numbers):
        # A Python float has 64 bits, but holds what torch computed in fewer, and is rounded like that.
        array = np.array(value)
        return _from_array(array.astype(np.float32) if array.dtype.kind == "f" else array)
    return _without_slots(value)


def _from_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biufc":  # of text or objects
        return {str(index): item for index, item in enumerate(map(str, array.flat))}
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # torch can do little with those
    return torch.from_numpy(np.array(array, np.int64 if is_wide_unsigned else array.dtype.type, order="C"))


def padding_in(inputs: Any) -> torch.Tensor | None:
    """Where each mask is 0. A mask is a matrix of 0 and 1 that is named so, or given by position.

    torch's own masks, such as `key_padding_mask`, are 1 at padding, and do not count.
    """
    masks = [
        x
        for name, x in named_tensors(inputs).items()
        if re.search(r"(?<!padding_)mask|\.\d+$", name)
        and x.dim() == 2
        and not x.is_nested
        and ((x == 0) | (x == 1)).all()
    ]
    if not masks or len({(x.shape, x.device) for x in masks}) > 1:
        return None
    padding = torch.stack([x == 0 for x in masks]).all(0)
    return padding if padding.any() and not padding.all() else None


def without_padding(outputs: Mapping[str, torch.Tensor], inputs: Any) -> dict[str, torch.Tensor]:
    """With zeros at the padding of those that have a value for each token, a KV cache's too."""
    if (padding := padding_in(inputs)) is None:
        return dict(outputs)

    def cleared(x: torch.Tensor) -> torch.Tensor:
        if x.shape[:2] == padding.shape:
            return x.masked_fill(padding.to(x.device)[(..., *[None] * (x.dim() - 2))], 0)
        is_cache = x.dim() == 4 and x.shape[::2] == padding.shape
        return x.masked_fill(padding.to(x.device)[:, None, :, None], 0) if is_cache else x

    return {name: cleared(x) for name, x in outputs.items()}


def sampled(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Small copies. The gradients go together, since some are zero but for rounding."""
    values = {name: sample(tensor, _SAMPLED_ELEMENTS).cpu() for name, tensor in outputs.items()}
    gradients = [values.pop(name) for name in outputs if name.startswith("gradient.")]
    return values | ({"a gradient": torch.cat(gradients)} if gradients else {})


def changed_output(
    first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor], dtypes: Iterable[torch.dtype]
) -> str:
    """The name of one that differs by far more than rounding in these dtypes, as a GPU's atomic sums may."""
    allowed = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point) ** 0.5
    for name in (*first, *second):
        if name not in first or name not in second or first[name].shape != second[name].shape:
            return name
        a, b = first[name], second[name]
        if a.is_floating_point() or a.is_complex():
            a, b = (x.to(torch.promote_types(x.dtype, torch.float64)).nan_to_num(0, 0, 0) for x in (a, b))
            if (a - b).norm() > allowed * a.norm():
                return name
        elif not torch.equal(a, b):
            return name
    return ""


def loss_of(result: Any, workload: str, outputs: Sequence[str] | None) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if isinstance(loss, (tuple, list)):
        loss = _only_scalar(loss, workload, outputs or ())
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = "; its loss is None, so the inputs may lack labels" * (loss is None)
        raise CannotRun(
            f"workload {workload}: a train step needs a scalar result, or one that holds a loss{found}"
        )
    if not loss.requires_grad:
        raise CannotRun(f"workload {workload}: the loss depends on no weight that requires a gradient")
    return loss


def _only_scalar(result: Sequence[Any], workload: str, outputs: Sequence[str]) -> torch.Tensor | None:
    """The loss of a result such as `(logits, loss)`. Of several scalars, `outputs` must name one."""
    scalars = {
        name: tensor
        for name, tensor in named_tensors(result).items()
        if tensor.numel() == 1 and tensor.requires_grad
    }
    named = [name for name in scalars if name.partition(".")[0] in outputs]
    if len(choices := named or list(scalars)) > 1:
        raise CannotRun(
            f"workload {workload}: the loss could be output {' or '.join(choices)}; "
            "name only one of them in `outputs`, or return the loss alone"
        )
    return scalars[choices[0]] if choices else None
