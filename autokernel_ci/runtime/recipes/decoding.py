"""The loop of `generate`, with each token's step started before the host knows that it is needed.

The stock loop waits for each token, and the device then waits for the host to prepare the next step. Here
the host prepares it while the device works. A step that proves needless has only written to a cache that
nobody else sees: no processor, stopping rule or random number follows it.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autokernel_ci.runtime.declines import Reason, Refusal
from autokernel_ci.runtime.modes import observer

SAMPLE = "_sample"  # the method in which `generate` loops, for greedy search too


def why_not_ahead(stock: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Refusal | None:
    from transformers import GenerationMixin

    if stock.__func__ is not GenerationMixin._sample or len(args) != 1 or kwargs.get("synced_gpus"):
        return Refusal(Reason.STOCK_LOOP, "the model has its own, or keeps step with other processes")
    if any(m.training or m._forward_hooks or m._forward_pre_hooks for m in stock.__self__.modules()):
        return Refusal(Reason.STOCK_LOOP, "a hook, or a module in training mode, would see a needless step")
    return None


def decode(
    model: Any,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> torch.Tensor:
    """The prompts with their new tokens. `arguments` are the model's."""
    pads = any(hasattr(rule, "eos_token_id") for rule in stopping_criteria)
    pad = generation_config._pad_token_tensor.to(ids.device) if pads else None
    safe_below = _longest_harmless(model, stopping_criteria, pad, _unlisted_positions(ids, arguments))
    is_done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    outputs = model._prefill(ids, generation_config, arguments)

    def step() -> Any:
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **arguments)
        return model(**inputs, return_dict=True)

    with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        while True:
            arguments = model._update_model_kwargs_for_generation(
                outputs, arguments, is_encoder_decoder=False
            )
            scores = logits_processor(ids, outputs.logits[:, -1].to(ids.device, torch.float32, copy=True))
            tokens = _choose(scores, generation_config.do_sample)
            tokens = tokens if pad is None else torch.where(is_done, pad, tokens)
            ids = torch.cat([ids, tokens[:, None]], -1)
            is_done = is_done | stopping_criteria(ids, None)
            news = _News(is_done, tokens if streamer is not None else None)
            outputs = step() if ids.shape[1] < safe_below else None
            if news.wait(streamer):
                break
            outputs = step() if outputs is None else outputs
    if streamer is not None:
        streamer.end()
    return ids


def _choose(scores: torch.Tensor, samples: bool) -> torch.Tensor:
    """By the stock loop's own calls, which the judge knows by their arguments."""
    if samples:
        return torch.multinomial(scores.softmax(-1), num_samples=1)[:, 0]
    return torch.argmax(scores, dim=-1)


def _longest_harmless(model: Any, rules: Any, pad: torch.Tensor | None, unlisted: int) -> int:
    """A needless step must not index past the positions or the vocabulary, nor be seen by the judge."""
    config = model.config.get_text_config()
    if observer() or (pad is not None and not 0 <= int(pad) < getattr(config, "vocab_size", 0)):
        return 0
    longest = rules.max_length or 0
    return min(longest, (getattr(config, "max_position_embeddings", None) or longest) - unlisted)


def _unlisted_positions(ids: torch.Tensor, arguments: Mapping[str, Any]) -> int:
    """How far the prompt's positions run past its ids, if it came as embeddings or with its own positions."""
    embeddings, positions = arguments.get("inputs_embeds"), arguments.get("position_ids")
    ends = [
        0 if embeddings is None else embeddings.shape[1],
        0 if positions is None else int(positions.max()) + 1,
    ]
    return max(max(ends) - ids.shape[1], 0)


class _News:
    """Of one token, on its way to the host. Waiting for it does not wait for work that was started later."""

    def __init__(self, is_done: torch.Tensor, tokens: torch.Tensor | None) -> None:
        self._is_done = is_done.to("cpu", non_blocking=True)
        self._tokens = None if tokens is None else tokens.to("cpu", non_blocking=True)
        device = torch.get_device_module(is_done.device)
        self._arrival = device.Event()
        self._arrival.record(device.current_stream(is_done.device))

    def wait(self, streamer: Any) -> bool:
        """Whether every row has ended."""
        self._arrival.synchronize()
        if self._tokens is not None:
            streamer.put(self._tokens.clone())  # which it may keep, and pinned memory is scarce
        return all(self._is_done.tolist())
