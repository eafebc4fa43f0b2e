"""Records the discrete choices that a step makes from floats, and makes another step repeat them.

A right kernel may tip a near-tie between two tokens, and all later tokens then differ. So a step with
kernels is given the original's choices, and the floats that each was chosen from are compared instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict

import torch

from autokernel_ci.judge.correctness.outcome import Outcome, is_discrete
from autokernel_ci.project.workload import LoadedWorkload, seed_everything
from autokernel_ci.runtime.errors import describe
from autokernel_ci.runtime.modes import Observer, Operation
from autokernel_ci.runtime.tensors import sample

SAMPLED_ELEMENTS = 1 << 15  # of the floats behind one choice
# These give values and their indices. The number is the position of the `dim` argument.
_PICKS = {"topk": 2, "kthvalue": 2} | dict.fromkeys(("sort", "max", "min", "median", "cummax", "cummin"), 1)
_TO_INTEGERS = (
    *("argmax", "argmin", "argsort", "multinomial", "bucketize", "searchsorted"),
    *("gt", "ge", "lt", "le", "eq", "ne", "greater", "greater_equal", "less", "less_equal"),
    *("to", "type", "long", "int", "short", "char", "byte", "bool"),
)
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "bernoulli")  # their results are whole numbers in floats


def _functions(names: list[str]) -> dict[Any, str]:
    holders = (torch, torch.Tensor, torch._C.TensorBase)
    found = {getattr(holder, name, None): name.strip("_") for name in names for holder in holders}
    return {function: name for function, name in found.items() if callable(function)}


_OPERATORS = [f"__{name}__" for name in ("gt", "ge", "lt", "le", "eq", "ne")]
_CHOOSERS = _functions([*_PICKS, *_TO_INTEGERS, *_STEPS, *_OPERATORS])
# These hand floats to code outside torch, which may choose in any way. It gets the original's floats.
_EXITS = _functions(["item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"])

# For each kind of call, its results in order, flat. The key names the function, its shapes and its options.
Script = dict[str, torch.Tensor]


class Followed(TypedDict):
    """A step that followed a script. It can cross from a worker to the judge."""

    outcome: dict[str, Any]
    sources: dict[str, torch.Tensor]  # by the script's keys: the floats that were chosen from
    flips: dict[str, int]  # likewise: how many results the step would have chosen otherwise
    count: int  # of all the results that it chose, which grows with each token that it generates


class Choices(TypedDict):
    script: Script
    original: Followed
    other: Followed  # the original in higher precision, or else with its weights moved by a rounding error
    is_nudged: bool
    is_replayed: bool  # the job is one CUDA graph, so a step that is fed choices runs other code


def record(workload: LoadedWorkload, seed: int) -> tuple[Script, Followed, bool]:
    """Last, whether the step draws random numbers other than for its choices."""
    mode = _ChoiceRecorder(seed, workload.device)
    followed = mode.run(workload, workload.step)
    script = {key: torch.cat(results) for key, results in mode.results.items()}
    return script, followed, mode.draws or not torch.equal(mode.generator, _generator(workload.device))


def follow(workload: LoadedWorkload, step: Callable[[], list[Any]], script: Script, seed: int) -> Followed:
    """A kind of call that the step makes more or less often than the script is left to the step.

    That happens when a kernel replaces some of the code that chooses.
    """
    while True:
        mode = _Follower(seed, script)
        followed = mode.run(workload, step)
        misaligned = {key for key, used in mode.used.items() if used != len(script[key])}
        if not misaligned:
            return followed
        script = {key: results for key, results in script.items() if key not in misaligned}


def follow_with_kernels(
    workload: LoadedWorkload,
    step: Callable[[], list[Any]],
    script: Script,
    seed: int,
    kernels: Sequence[Any],
    recipes: Sequence[Any] = (),
) -> Followed | str:
    """For a worker. A step that fails, or that leaves out one of these kernels or recipes, gives the reason.

    Where a recipe's code makes no choice, it runs as it was compiled, with its kernels, which count no call.
    """
    before = {each: each.hits for each in (*recipes, *kernels)}
    try:
        followed = follow(workload, step, script, seed)
    except Exception as error:
        return f"the step raises {describe(error)}"
    unchanged = {recipe.digest for recipe in recipes if not recipe.was_observed}
    counting = [*recipes, *(kernel for kernel in kernels if not unchanged or kernel.recipe not in unchanged)]
    if idle := [each for each in counting if each.hits == before[each] > 0]:
        name = "the recipe" if idle[0] in recipes else f"the kernel for {idle[0].binding.site}"
        return f"{name} does not run then"
    return followed


class _Mode(Observer):
    """Dynamo traces through it, so a compiled step stays compiled, with a graph break at each choice."""

    def __init__(self, seed: int) -> None:
        from torch._dynamo.eval_frame import skip_code  # the import takes a second

        super().__init__()
        skip_code(_Mode.__torch_function__.__code__)  # between graphs, it must not be compiled for each op
        self._seed, self._count = seed, 0
        self._sources: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._flips: dict[str, int] = defaultdict(int)

    def run(self, workload: LoadedWorkload, step: Callable[[], list[Any]]) -> Followed:
        workload.reset()
        seed_everything(0)
        with self:
            results = step()
        outcome = Outcome.of(workload.outputs(results), self._seed)
        workload.model.zero_grad(set_to_none=True)
        sources = {key: torch.cat(parts) for key, parts in self._sources.items()}
        return Followed(outcome=vars(outcome), sources=sources, flips=dict(self._flips), count=self._count)

    def watches_any(self, operations: Iterable[Operation]) -> bool:
        return any(map(_may_choose, operations))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _EXITS and _is_float(args[0]):
            return func(self._chosen(_EXITS[func], args[:1], {}, args[0]), *args[1:], **kwargs)
        result = func(*args, **kwargs)
        if func not in _CHOOSERS or not args or not _is_float(args[0]) or "out" in kwargs:
            return result
        name = _CHOOSERS[func]
        if isinstance(result, tuple):
            return self._picked(name, args, kwargs, result)
        if isinstance(result, torch.Tensor) and (name in _STEPS or is_discrete(result)):
            return self._chosen(name, args, kwargs, result)
        return result

    @torch._disable_dynamo
    def _picked(self, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        """The values stay the step's own, taken at the script's indices."""
        indices, x = self._chosen(name, args, kwargs, result[1]), args[0]
        if indices is result[1]:
            return result
        dim = args[_PICKS[name]] if len(args) > _PICKS[name] else kwargs.get("dim", kwargs.get("axis", -1))
        values = x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))
        return type(result)((values.reshape(indices.shape), indices))

    @torch._disable_dynamo
    def _chosen(self, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> torch.Tensor:
        if not result.numel() or args[0].is_meta or args[0].is_nested or args[0].layout != torch.strided:
            return result
        options = [*map(_shown, args), *(f"{word}={_shown(value)}" for word, value in kwargs.items())]
        key = f"{name}({', '.join(options)})"
        with torch._C.DisableTorchFunction():
            own = result.detach()
            self._count += own.numel()
            if (wanted := self._wanted(key, own)) is None:
                return result
            floats = [x.detach() for x in (*args, *kwargs.values()) if _is_float(x) and x.numel()]
            self._sources[key] += [part.cpu() for x in floats for part in _source(name, x, self._seed)]
            flips = int(((wanted != own) & (wanted == wanted)).sum())
            self._flips[key] += flips
            if not flips:
                return result
            return wanted + (result - own) if result.requires_grad else wanted

    def _wanted(self, key: str, own: torch.Tensor) -> torch.Tensor | None:
        raise NotImplementedError


class _ChoiceRecorder(_Mode):
    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__(seed)
        self.results: dict[str, list[torch.Tensor]] = defaultdict(list)
        seed_everything(0)
        self._device, self.generator, self.draws = device, _generator(device), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _CHOOSERS.get(func) != "multinomial":
            self.draws |= (kwargs or {}).get("generator") is not None  # its own, whose state we do not see
            return super().__torch_function__(func, types, args, kwargs)
        self.draws |= not torch.equal(self.generator, _generator(self._device))
        result = super().__torch_function__(func, types, args, kwargs)
        self.generator = _generator(self._device)
        return result

    def _wanted(self, key: str, own: torch.Tensor) -> torch.Tensor:
        self.results[key].append(own.flatten().to("cpu", copy=True))
        return own


class _Follower(_Mode):
    def __init__(self, seed: int, script: Script) -> None:
        super().__init__(seed)
        self._script = script
        self.used: dict[str, int] = defaultdict(int)

    def _wanted(self, key: str, own: torch.Tensor) -> torch.Tensor | None:
        if key not in self._script:
            return None
        start = self.used[key]
        self.used[key] += own.numel()
        results = self._script[key][start : self.used[key]]
        return torch.empty_like(own).copy_(results.view(own.shape)) if len(results) == own.numel() else None


def _may_choose(operation: Operation) -> bool:
    name, gives_floats = operation.name.strip("_"), operation.gives and operation.gives.is_floating_point
    is_watched = name in _CHOOSERS.values() or name in _EXITS.values()
    return operation.takes.is_floating_point and is_watched and (name in _STEPS or not gives_floats)


def _source(name: str, x: torch.Tensor, seed: int) -> list[torch.Tensor]:
    """A sample could miss the one element that decides, so each row's extremes go with it."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if name in _EXITS.values():  # all of them, since they may be the job's result
        return [x.flatten().clone()]
    if name == "multinomial":  # a few large probabilities would hide all the rest
        x = torch.log1p(100 * x / x.mean(-1, keepdim=True))
    parts = [x, *x.aminmax(dim=-1)] if x.numel() > SAMPLED_ELEMENTS else [x]
    return [sample(part, SAMPLED_ELEMENTS, seed) for part in parts]


def _shown(value: Any) -> str:
    """The same in every precision and process."""
    if isinstance(value, torch.Tensor):
        return str(list(value.shape))
    return repr(value) if isinstance(value, (bool, int, float, str, torch.dtype)) else type(value).__name__


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _generator(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
