"""Moves tensors between their padded form and a packed one, in which one row holds all chosen tokens.

The compiler traces these functions. A place is a pair of dimensions, as `places.Place` has them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from autokernel_ci.runtime.layout import in_order


class Tokens(NamedTuple):
    chosen: torch.Tensor  # (batch, length), of booleans
    positions: torch.Tensor  # of each chosen token, in the flattened batch
    slots: torch.Tensor  # for each position, where its token is in the packed row
    starts: torch.Tensor  # of each row's tokens in the packed row, and their end
    facts: torch.Tensor  # on the host: the longest row's tokens, then the kind of each attention mask


@torch.library.custom_op("autokernel_ci::find_tokens", mutates_args=())
def _find(chosen: torch.Tensor, facts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The one place where a call waits for the device."""
    return chosen.flatten().nonzero().flatten(), facts.to("cpu", copy=True)


@_find.register_fake
def _(chosen: torch.Tensor, facts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count = torch.library.get_ctx().new_dynamic_size(min=1)
    return chosen.new_empty(count, dtype=torch.int64), torch.empty_like(facts, device="cpu")


def find_tokens(chosen: torch.Tensor, kinds: Sequence[torch.Tensor]) -> Tokens:
    """At least one must be chosen."""
    counts = chosen.sum(1)
    starts = F.pad(counts.cumsum(0), (1, 0))
    slots = (starts[:-1, None] + chosen.cumsum(1) - 1).clamp(min=0)
    positions, facts = _find(chosen, torch.stack([counts.amax(), *kinds]))
    return Tokens(chosen, positions, slots, starts.int(), facts)


def pack(x: torch.Tensor, place: Sequence[int], tokens: Tokens) -> torch.Tensor:
    """`x` may be the same for all rows, or all along a row."""
    if place[0] == place[1]:
        return x.index_select(place[0], tokens.positions)
    batch, length = tokens.chosen.shape
    x = x[(None,) * (-min(place) - x.dim())].movedim(tuple(place), (0, 1))
    x = x.expand(batch, length, *x.shape[2:])[tokens.positions // length, tokens.positions % length]
    return x[None].movedim((0, 1), tuple(place))


def unpack(x: torch.Tensor, place: Sequence[int], order: tuple[int, ...], tokens: Tokens) -> torch.Tensor:
    """With zeros for the other tokens, and its dimensions in this order in memory."""
    is_flat = place[0] == place[1]
    rows = x.movedim(place[0], 0) if is_flat else x.movedim(tuple(place), (0, 1))[0]
    x = rows[tokens.slots].masked_fill(~tokens.chosen[(..., *[None] * (rows.dim() - 1))], 0)
    return in_order(
        x.flatten(0, 1).movedim(0, place[0]) if is_flat else x.movedim((0, 1), tuple(place)), order
    )


def resize(x: torch.Tensor, method: str, shape: Sequence[int | None], tokens: Tokens) -> torch.Tensor:
    """By `reshape` or `expand`. None stands for the number of tokens."""
    return getattr(x, method)([tokens.positions.shape[0] if size is None else size for size in shape])


def numbered(mask: torch.Tensor, place: Sequence[int], shape: Sequence[int | None]) -> torch.Tensor:
    """A tensor of this padded shape, in which each element is the position of its token."""
    numbers: Any = torch.arange(mask.numel(), device=mask.device)
    dims = tuple(dict.fromkeys(place))
    numbers = numbers.view(mask.shape) if dims[1:] else numbers
    numbers = numbers[(..., *[None] * (len(shape) - len(dims)))].movedim(tuple(range(len(dims))), dims)
    return numbers.expand([-1 if dim in dims else shape[dim] for dim in range(-len(shape), 0)])


def marked(numbers: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The positions that are among these numbers."""
    none = torch.zeros(mask.numel(), dtype=torch.bool, device=mask.device)
    return none.index_fill(0, numbers.flatten(), True).view(mask.shape)


def differing(x: torch.Tensor, value: Any, place: Sequence[int], mask: torch.Tensor) -> torch.Tensor:
    """The positions at which `x`, which broadcasts over a padded tensor, is not all `value`."""
    dims = tuple(dict.fromkeys(place))
    differs = (x != value)[(None,) * (-min(place) - x.dim())].movedim(dims, tuple(range(len(dims))))
    differs = differs[..., None].flatten(len(dims)).any(-1)
    return differs.expand(mask.shape) if dims[1:] else differs.expand(mask.numel()).reshape(mask.shape)
