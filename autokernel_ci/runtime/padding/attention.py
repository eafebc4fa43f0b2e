"""Self-attention on packed tokens, and the choice of tokens that leaves its results as they were."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from autokernel_ci.runtime.padding.tokens import Tokens, find_tokens

OTHER, FULL, CAUSAL = range(3)  # what a mask is among the chosen tokens


def choose_tokens(
    paddings: Sequence[torch.Tensor], reads: Sequence[torch.Tensor], masks: Sequence[torch.Tensor]
) -> Tokens:
    """A token is skipped if all `paddings` are 0 there, all `masks` hide it, and no `reads` has it."""
    masks = [mask[(None,) * (4 - mask.dim())] for mask in masks]
    shown = [(~hides(mask)).any(2).any(1) for mask in masks]
    chosen = functools.reduce(operator.or_, [*(each != 0 for each in paddings), *shown, *reads])
    # Under an added mask, a query with all of its keys hidden gets the mean of them all.
    for mask in filter(torch.is_floating_point, masks):
        is_blind = (mask <= torch.finfo(mask.dtype).min / 4).all(3).any(1)
        chosen = chosen | (chosen & is_blind).any(1, keepdim=True)
    chosen = chosen | ~chosen.any(1).any()
    return find_tokens(chosen, [_kind(mask, chosen) for mask in masks])


def hides(mask: torch.Tensor) -> torch.Tensor:
    return mask <= torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else ~mask


def _kind(mask: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    is_open = mask == 0 if mask.is_floating_point() else mask
    steps = torch.arange(chosen.shape[1], device=mask.device)
    is_skipped = ~(chosen[:, None, :, None] & chosen[:, None, None, :])
    # Row by row first: Inductor may give one block of threads a whole reduction whose size varies.
    is_full = (is_open | is_skipped).all(3).all(2).all()
    is_causal = (torch.where(steps <= steps[:, None], is_open, hides(mask)) | is_skipped).all(3).all(2).all()
    return torch.where(is_full, FULL, torch.where(is_causal, CAUSAL, OTHER))


def attend(
    inputs: Sequence[torch.Tensor],
    mask: torch.Tensor,
    number: int,
    scale: float | None,
    dtype: torch.dtype,
    tokens: Tokens,
) -> torch.Tensor:
    """`mask` has this `number` among those that chose the tokens. Autocast shows in `dtype`."""
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in inputs)
    mixed = _attention(q, k, v, mask, tokens.positions, tokens.starts, tokens.facts, number, scale)
    return mixed.transpose(0, 1)[None]


@torch.library.custom_op("autokernel_ci::packed_attention", mutates_args=())
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    positions: torch.Tensor,
    starts: torch.Tensor,
    facts: torch.Tensor,
    number: int,
    scale: float | None,
) -> torch.Tensor:
    """Q, K, V and the result are (tokens, heads, head size)."""
    longest, *kinds = facts.tolist()
    is_causal, inputs = kinds[number] == CAUSAL, (q, k, v)
    # With rows of one token, flash attention takes the batch for a step of decoding, which has no empty row.
    if kinds[number] != OTHER and q.is_cuda and longest > 1 and _suits_flash(q, k, v):
        flash = torch.ops.aten._flash_attention_forward.default
        return flash(q, k, v, starts, starts, longest, longest, 0.0, is_causal, False, scale=scale)[
            0
        ].contiguous()
    plain = functools.partial(_in_rows, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    with torch.autocast(q.device.type, enabled=False):
        if kinds[number] != OTHER and q.is_cpu:
            rows = (slice(*ends) for ends in itertools.pairwise(starts.tolist()) if ends[0] < ends[1])
            return torch.cat([plain([x[None, row] for x in inputs], is_causal=is_causal) for row in rows])
        batch, length = len(starts) - 1, mask.shape[-1]
        padded = (x.new_zeros(batch * length, *x.shape[1:]).index_copy_(0, positions, x) for x in inputs)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return plain([x.unflatten(0, (batch, length)) for x in padded], attn_mask=mask)[
            positions
        ].contiguous()


@_attention.register_fake
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: object) -> torch.Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


def _in_rows(inputs: Sequence[torch.Tensor], **options: Any) -> torch.Tensor:
    """From (rows, length, heads, head size) to (tokens, heads, head size)."""
    q, k, v = (x.transpose(1, 2) for x in inputs)
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(0, 1).contiguous()


def _suits_flash(*inputs: torch.Tensor) -> bool:
    """torch's own check leaves out what it would mend by padding or a copy."""
    is_aligned = all(
        x.data_ptr() % 16 == 0 and not any(n % 8 for n in (x.shape[2], *x.stride()[:2])) for x in inputs
    )
    q, k, v = (x.transpose(0, 1)[None] for x in inputs)
    return is_aligned and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))
