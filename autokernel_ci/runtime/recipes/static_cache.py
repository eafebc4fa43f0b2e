"""Gives `generate` a static cache, so that each token's step has the same sizes and the same addresses."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from autokernel_ci.runtime.declines import REFUSALS, Reason, Refusal
from autokernel_ci.runtime.device import autocast_dtype
from autokernel_ci.runtime.recipes.decoding import decode, why_not_ahead
from autokernel_ci.runtime.recipes.state import RecipeState
from autokernel_ci.runtime.swap import DECLINED

PREPARE = "_prepare_cache_for_generation"  # `generate` calls it once it has settled its options and lengths
MOST_IDLE = 4  # caches that are kept between calls
STEP = 128  # tokens. A cache's length is a multiple of it
SHORT = 1024  # tokens. Attending to so many costs little, however few are in use
_SPARE = 2  # `generate` may run a step ahead of its stop check


def takes_static_cache(model: Any) -> bool:
    """Others may take a window or a position from the cache's length, and give other tokens."""
    wrapper = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", model)  # peft's, if any
    adds_tokens = getattr(
        getattr(wrapper, "active_peft_config", None), "is_prompt_learning", wrapper is not model
    )
    is_decoder = hasattr(type(model), PREPARE) and not model.config.is_encoder_decoder
    return is_decoder and bool(model._can_compile_fullgraph) and not adds_tokens


class _Lent(threading.local):
    """To this thread's call of `generate`."""

    is_generating = False
    cache: Any = None
    kind: Hashable = None
    room = 0


class StaticCaches:
    def __init__(self, state: RecipeState) -> None:
        self._state, self._lent, self._lock = state, _Lent(), threading.Lock()
        self._idle: list[tuple[Hashable, int, Any]] = []  # the longest unused first

    def is_decoding(self, kwargs: Mapping[str, Any]) -> bool:
        """Whether a call of the model is one token's step, on a cache of ours that holds the prompt."""
        cache: Any = self._lent.cache
        ids = kwargs.get("input_ids")
        if cache is None or ids is None or all(value is not cache for value in kwargs.values()):
            return False
        return all(layer.is_initialized for layer in cache.layers) and ids.shape[-1] == 1

    def generate(self, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        lent = self._lent
        if lent.is_generating:  # from inside a processor, say
            return DECLINED
        lent.is_generating = True
        try:
            result = stock(*args, **kwargs)
            if lent.cache is not None:
                with self._lock:
                    self._idle = [*self._idle, (lent.kind, lent.room, lent.cache)][-MOST_IDLE:]
            return result
        finally:
            lent.is_generating, lent.cache = False, None

    def sample(self, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Only with a cache of ours, which also shows that the call is a plain one."""
        if self._lent.cache is None or all(value is not self._lent.cache for value in kwargs.values()):
            return DECLINED
        if refusal := why_not_ahead(stock, args, kwargs):
            self._state.decline(refusal, (), {})
            return DECLINED
        return decode(stock.__self__, *args, **kwargs)  # type: ignore[attr-defined]

    def prepare(self, stock: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Where `generate` has made a growing cache of its own, a static one takes its place."""
        if kwargs or len(args) != 5 or not self._lent.is_generating or self._lent.cache is not None:
            return DECLINED
        settings, arguments, mode, rows, length = args
        before = dict(arguments)
        result, model = stock(*args), stock.__self__  # type: ignore[attr-defined]
        name = next((name for name, value in arguments.items() if value is not before.get(name)), None)
        if refusal := self._state.refusal() or self._refusal(
            model, settings, arguments.get(name), mode, length
        ):
            self._state.decline(refusal, (), {})
        else:
            layers, rows = len(arguments[name].layers), rows * settings.num_return_sequences
            kind = rows, layers, model.dtype, model.device, autocast_dtype(model.device.type)
            is_inference = torch.is_inference_mode_enabled()  # such tensors take no writes outside it
            arguments[name] = self._lend(model, (kind, is_inference), length)
            settings.disable_compile = True  # the settings are this call's own copy
        return result

    def _refusal(self, model: Any, settings: Any, made: Any, mode: Any, length: int) -> Refusal | None:
        from transformers import DynamicCache

        if not takes_static_cache(model):
            return Refusal(Reason.GENERATION, "the model, or a wrapper of it, is not made for one")
        if type(made) is not DynamicCache or settings.cache_implementation or settings.is_assistant:
            return Refusal(Reason.GENERATION, "the call has a cache of its own choice, or none")
        if mode.value not in ("greedy_search", "sample") or (settings.guidance_scale or 1) != 1:
            return Refusal(Reason.GENERATION, "it is neither plain greedy search nor plain sampling")
        if settings.return_dict_in_generate:
            return Refusal(Reason.GENERATION, "return_dict_in_generate hands the cache to the caller")
        return REFUSALS[Reason.SIZE] if length > self._state.recipe.static_cache else None

    def _lend(self, model: Any, kind: Hashable, length: int) -> Any:
        """Attention reads the whole cache, so a long one does not serve a short call."""
        from transformers import StaticCache

        lent, needed = self._lent, length + _SPARE
        with self._lock:
            fitting = [x for x in self._idle if x[0] == kind and needed <= x[1] <= max(2 * needed, SHORT)]
            if found := min(fitting, key=lambda idle: idle[1], default=None):
                self._idle = [idle for idle in self._idle if idle is not found]
        if found:
            found[2].reset()
        room = -(-needed // STEP) * STEP
        lent.kind, lent.room, lent.cache = found or (kind, room, StaticCache(model.config, room))
        return lent.cache
