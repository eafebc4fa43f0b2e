"""Recognises a site's family by what it computes. Names play no part."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autokernel_ci.profiling.cases import Case, TensorSpec
from autokernel_ci.profiling.families import Family, Probe, families
from autokernel_ci.profiling.inputs import Fill, call, make_tensors, randomise_weights
from autokernel_ci.project.devices import full_precision
from autokernel_ci.runtime.adapter import Adapter, Value
from autokernel_ci.runtime.fingerprint import reachable, settings
from autokernel_ci.runtime.layout import writable
from autokernel_ci.runtime.tensors import leaves

MAX_WEIGHTS = 8  # no family has more, so larger modules are never copied
# The two GELUs differ by 1e-4, which fp32 shows. Tiny inputs and zeros show eps, and where it is added.
_TOLERANCE = 3e-5
_FILLS: tuple[Fill, ...] = ("normal", "tiny", "large", "zeros")
_BOOST = 1024.0  # of weights and inputs, to show a clamp; a power of two, so that it can be undone exactly


def could_be_family(original: Callable[..., Any]) -> bool:
    return not isinstance(original, nn.Module) or len(list(original.parameters())) <= MAX_WEIGHTS


def recognise(
    original: Callable[..., Any], case: Case, device: torch.device, may_cast: bool = True
) -> tuple[Family, Adapter] | None:
    """The family whose reference gives the site's outputs, on fresh inputs with randomised weights."""
    outputs = _SiteOutputs.of(original, case, device)
    found = _confirmed(outputs, case, may_cast) if outputs else iter(())
    first = next(found, None)
    if first is None or 1 not in case.sizes:
        return first
    # At a size of 1, a wrong broadcast or a causal mask changes nothing. Longer axes tell such guesses apart.
    longer = _SiteOutputs.of(original, case.resized([max(size, 3) for size in case.sizes]), device)
    guesses = itertools.chain([first], found)
    return next((guess for guess in guesses if longer and longer.confirms(*guess)), first)


def _confirmed(outputs: "_SiteOutputs", case: Case, may_cast: bool) -> Iterator[tuple[Family, Adapter]]:
    for family in families().values():
        # Autocast may leave a site's last op in fp32, so a cast is only a guess.
        for dtype in dict.fromkeys([case.autocast if family.autocasts and may_cast else None, None]):
            for adapter in family.adapters(outputs.probe()):
                if outputs.confirms(family, adapter := adapter.cast_to(dtype)):
                    yield family, adapter


def fits(
    original: Callable[..., Any], case: Case, family: Family, adapter: Adapter, device: torch.device
) -> bool:
    outputs = _SiteOutputs.of(original, case, device)
    return outputs is not None and outputs.confirms(family, adapter)


def through(adapter: Adapter, kernel_fn: Callable[..., Any], module: Any) -> Callable[..., Any]:
    """`kernel_fn`, with the signature of the site."""
    adapted = adapter.caller(kernel_fn)
    return lambda *args, **kwargs: adapted(module, args, kwargs)


class _SiteOutputs:
    """What the site returned: as it is, for the dtypes, and as an fp32 copy with random weights."""

    def __init__(self, original: Callable[..., Any], case: Case, device: torch.device) -> None:
        self.original, self.device = original, device
        self.case = case.small()
        self.wide = original
        if isinstance(original, nn.Module):
            configs = [vars(module).get("config") for module in original.modules()]
            self.wide = copy.deepcopy(original, {id(config): config for config in configs}).float()
            randomise_weights(self.wide, 0)
            for buffer in self.wide.buffers():  # a checkpoint can change these too
                if buffer.is_floating_point():
                    buffer.detach().add_(0.25)
        specs = [
            replace(s, dtype=torch.float32) if s.dtype.is_floating_point else s for s in self.case.tensors
        ]
        self.wide_case = replace(self.case.with_tensors(specs), autocast=None)
        self.results = [self._run(self.wide, self.wide_case, fill) for fill in _FILLS]
        self.boosted = self._run_boosted(self.wide)
        self.result = self._run(
            original if self.wide is original else copy.deepcopy(original), self.case, "normal"
        )

    @classmethod
    def of(cls, original: Callable[..., Any], case: Case, device: torch.device) -> "_SiteOutputs | None":
        try:
            return cls(original, case, device)
        except Exception:  # a site that cannot be copied, or run in fp32, has no family
            return None

    def _run(self, function: Callable[..., Any], case: Case, fill: Fill) -> Any:
        tensors = make_tensors(case, self.device, fill, 1)
        with torch.no_grad(), full_precision():
            return call(function, case, tensors)

    def _run_boosted(self, function: Callable[..., Any]) -> Any:
        """None for a site with no weights: attention over such inputs is too sensitive to compare."""
        parameters = list(self.wide.parameters()) if isinstance(self.wide, nn.Module) else []
        weights = [weight.detach() for weight in parameters if weight.is_floating_point()]
        if not weights:
            return None
        case = self.wide_case.with_tensors([replace(s, scale=_BOOST) for s in self.wide_case.tensors])
        torch._foreach_mul_(weights, _BOOST)
        try:
            return self._run(function, case, "large")
        finally:
            torch._foreach_div_(weights, _BOOST)

    def _agrees_on_labels(self, guess: Callable[..., Any]) -> bool:
        """Tries labels that the real ones may lack, such as the one that a loss ignores.

        This runs on the CPU, where a label out of range raises and is not fatal to the process.
        """
        case = self.wide_case
        if all(spec.dtype != torch.int64 for spec in case.tensors):
            return True
        site = copy.deepcopy(self.wide).cpu() if isinstance(self.wide, nn.Module) else self.wide
        tensors = make_tensors(case, torch.device("cpu"), "normal", 1)
        own = _numbers(self.wide, case, int)
        for label in dict.fromkeys([0, -100, *(n for n in own if abs(n) < 2**63)]):
            for tensor in tensors:
                if tensor.dtype == torch.int64:
                    tensor[..., -1] = label
            ours, theirs = (_result_or_none(function, case, tensors) for function in (guess, site))
            if not _agree(ours, theirs, _TOLERANCE):
                return False
        return True

    @functools.cached_property
    def _rounds_its_inputs(self) -> bool:
        """Whether it reads no bit that a cast to autocast's dtype drops. It may turn autocast off."""
        case = replace(self.wide_case, autocast=self.case.autocast)
        site = copy.deepcopy(self.wide) if isinstance(self.wide, nn.Module) else self.wide
        tensors = make_tensors(case, self.device, "normal", 1)
        before = _result_or_none(site, case, tensors)
        for tensor in [*tensors, *(site.parameters() if isinstance(site, nn.Module) else ())]:
            if tensor.is_floating_point():
                writable(tensor).copy_(writable(tensor).to(case.autocast))
        return before is not None and _agree(_result_or_none(site, case, tensors), before, 0)

    def probe(self) -> Probe:
        filled = self.wide_case.with_tensors(make_tensors(self.wide_case, self.device, "normal", 1))
        arguments = [*enumerate(filled.args), *filled.kwargs.items()]
        weights = self.wide.named_parameters() if isinstance(self.wide, nn.Module) else ()
        nested = len(leaves(TensorSpec, [self.case.args, self.case.kwargs]))
        tensors = [(Value("arg", key), value) for key, value in arguments if isinstance(value, torch.Tensor)]
        return Probe(
            tensors if len(tensors) == nested else [],
            [(Value("attr", name), weight) for name, weight in weights],
            _numbers(self.wide, self.case, float),
            leaves(torch.Tensor, self.results[0]),
        )

    def confirms(self, family: Family, adapter: Adapter) -> bool:
        if adapter.casts and not (adapter == adapter.cast_to(self.case.autocast) and self._rounds_its_inputs):
            return False
        try:
            adapted = through(adapter.cast_to(None), family.reference, self.wide)
            for fill, expected in zip(_FILLS, self.results, strict=True):
                if not _agree(self._run(adapted, self.wide_case, fill), expected, _TOLERANCE):
                    return False
            if not _agree(self._run_boosted(adapted), self.boosted, _TOLERANCE):
                return False
            guess = self._run(through(adapter, family.reference, self.original), self.case, "normal")
        except Exception:  # most wrong guesses have shapes that do not fit
            return False
        return _agree(guess, self.result, None) and self._agrees_on_labels(adapted)


def _result_or_none(function: Callable[..., Any], case: Case, tensors: list[torch.Tensor]) -> Any:
    try:
        with torch.no_grad():
            result = call(function, case, tensors)
    except Exception:
        return None
    return None if isinstance(result, torch.Tensor) and result.isnan().all() else result


def _agree(guess: Any, expected: Any, tolerance: float | None) -> bool:
    if type(guess) is not type(expected):
        return False
    if guess is None:
        return True
    if isinstance(guess, tuple):
        return all(_agree(a, b, tolerance) for a, b in zip(guess, expected, strict=True))
    if (guess.shape, guess.dtype) != (expected.shape, expected.dtype):
        return False
    if tolerance is None:
        return True
    expected = expected.double()  # the squares of boosted results overflow fp32
    return bool((guess - expected).norm() <= tolerance * expected.norm())


def _numbers(site: Callable[..., Any], case: Case, kind: type) -> list[Any]:
    values, functions = [*case.args, *case.kwargs.values()], reachable(site, None)
    values += [value for config in case.objects for value in getattr(config, "__dict__", {}).values()]
    for module in site.modules() if isinstance(site, nn.Module) else ():
        values += [*settings(module).values(), *getattr(vars(module).get("config"), "__dict__", {}).values()]
        functions += reachable(type(module).forward, type(module))
    for function in functions:
        values += [*function.__code__.co_consts, *(function.__defaults__ or ())]
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
    return list(
        dict.fromkeys(value for value in values if isinstance(value, kind) and not isinstance(value, bool))
    )
