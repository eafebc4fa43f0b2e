"""Checks what a contender generated. Right texts part at near-ties, so they cannot be compared with eager's.

The eager model reads the contender's own text instead, and must score each new token close to its best.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F

from autokernel_ci.judge.correctness.oracle import wider
from autokernel_ci.project.workload import LoadedWorkload

Text = list[list[int]]  # the result of one call of `generate`


@torch.no_grad()
def token_fault(workload: LoadedWorkload, texts: list[Text]) -> str:
    """Empty if there is none. `workload` is the eager one, and `texts` has an item for each set of inputs."""
    model: Any = workload.model
    precise = copy.deepcopy(model).to(wider([model.dtype]))
    for index, ((_, request), text) in enumerate(zip(workload.inputs, texts, strict=True)):
        tokens, prompt = torch.tensor(text, device=workload.device), request["input_ids"]
        length, new = prompt.shape[1], request["max_new_tokens"]
        if not torch.equal(tokens[:, :length], prompt) or tokens.shape[1] != length + new:
            return f"result {index} is not its prompt and {new} new tokens"
        scores, own = _scores(precise, tokens, request), _scores(model, tokens, request)
        # Rounding may move the chosen token up and the best one down, each by eager's own worst error.
        allowed = 2 * float((own - scores).abs().max())
        if (ends := model.generation_config.eos_token_id) is not None:
            scores[..., ends] = -torch.inf  # as `min_new_tokens` has it
        gap = float((scores.amax(-1, keepdim=True) - scores.gather(-1, tokens[:, length:, None])).max())
        if not gap <= allowed:
            return (
                f"a token of result {index} scores {gap:.3g} below the best, where {allowed:.3g} is allowed"
            )
    return ""


def _scores(model: Any, tokens: torch.Tensor, request: dict[str, Any]) -> torch.Tensor:
    """The logits from which each new token is chosen."""
    new = request["max_new_tokens"]
    mask = F.pad(request["attention_mask"], (0, new - 1), value=1)
    positions = (mask.cumsum(1) - 1).relu()
    return model(tokens[:, :-1], mask, position_ids=positions, logits_to_keep=new, use_cache=False).logits
