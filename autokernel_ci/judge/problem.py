"""A problem: the code to beat, with its cases. It is a site of the user's model, or a family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from autokernel_ci.fusion.provenance import Files
from autokernel_ci.profiling.cases import Case
from autokernel_ci.profiling.ceilings import roofline, with_backward
from autokernel_ci.profiling.families import family_named
from autokernel_ci.profiling.inputs import call
from autokernel_ci.profiling.sites import Profile, Site, obstacle_at
from autokernel_ci.profiling.traces import computes, site_traces
from autokernel_ci.project.devices import Settings
from autokernel_ci.project.records import Roofline
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.adapter import Adapter
from autokernel_ci.runtime.binding import Binding, Target
from autokernel_ci.runtime.device import device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.kernel_file import Scalar
from autokernel_ci.runtime.rebind import locate
from autokernel_ci.runtime.tensors import count_bytes
from autokernel_ci.runtime.trace import Lines


@dataclass(frozen=True)
class Problem:
    id: str
    device: torch.device
    target: Target
    cases: list[Case]  # the costliest first
    roofline: Roofline
    settings: Settings
    family: str | None
    adapter: Adapter | None = None
    module: nn.Module | None = None
    owner: type[nn.Module] = nn.Module
    run: str = "eager"
    launch_bound: bool = False
    gradients_enabled: bool = False
    outputs: tuple[str, ...] | None = None  # as in a binding
    traces: tuple[Lines, ...] | None = None
    recipe: str | None = None  # as in a binding
    host_ratio: float = 1.0  # as in the profile
    generated: Files | None = None  # as in the site

    @property
    def is_site(self) -> bool:
        return bool(self.target.paths)

    @property
    def compiled(self) -> bool:
        return compiles(self.run)

    @property
    def timed_cases(self) -> list[Case]:
        return [case for case in self.cases if case.count]

    @property
    def dtype(self) -> torch.dtype:
        return self.cases[0].autocast or self.cases[0].tensors[0].dtype

    @property
    def needs_gradients(self) -> bool:
        return self.gradients_enabled and (
            any(spec.requires_grad for case in self.cases for spec in case.tensors)
            or (self.module is not None and any(weight.requires_grad for weight in self.module.parameters()))
        )

    @property
    def original(self) -> Callable[..., Any]:
        if self.module is not None:
            return self.module
        if self.target.pattern:
            return self.target.pattern.function()
        if self.target.references:
            return locate(self.target.references[0], self.owner).function
        return family_named(self.id).reference

    def computes(self, traces: Sequence[Lines], case: Case) -> bool:
        """Whether the original runs one of these traces for such a call."""
        with torch.set_grad_enabled(self.gradients_enabled):
            return computes(self.original, self.target, case, self.device, traces)

    def branches(self, case: Case) -> bool:
        """Whether the original runs its traces at the recorded sizes, and something else for this case."""
        traces = self.traces or ()
        return self.computes(traces, self.cases[0]) and not self.computes(traces, case)

    def guard(self, tried: Sequence[Case] = ()) -> Guard:
        """With cases that a kernel has been `tried` on, no dimension may be larger than in one of them."""
        forms = {repr(case.form()): case.form(tried) for case in self.cases}
        weights = self.module.named_parameters(remove_duplicate=False) if self.module is not None else ()
        return Guard(
            self.device.type,
            tuple(forms.values()),
            {name: weight.dtype for name, weight in weights},
            training=self.module is not None and self.module.training,
            backward=self.needs_gradients,
            compiles=self.compiled,
            elements=((int(self.is_site), None),),  # what an empty input gives is the original's business
        )

    def as_bound_by(self, binding: Binding) -> "Problem":
        """With the call that the binding's kernel gets: the site's own, or the family's with its casts."""
        if self.adapter and not binding.adapter:
            return replace(self, family=None, adapter=None)
        if self.adapter and binding.adapter and self.adapter.cast_to(None) == binding.adapter.cast_to(None):
            return replace(self, adapter=binding.adapter)
        return self

    def binding(self, values: Mapping[str, Scalar], guard: Guard) -> Binding:
        device = device_slug(self.device)
        rest = self.adapter, guard, self.outputs, self.traces, self.recipe
        return Binding(self.id, device, self.target, self.family, values, *rest)

    def save(self, path: Path) -> None:
        """For workers to read. Nothing that a worker writes is ever unpickled."""
        torch.save(self, path, pickle_module=cloudpickle, pickle_protocol=5)

    @staticmethod
    def load(path: Path) -> "Problem":
        return torch.load(path, weights_only=False, mmap=True)


def site_problem(site: Site, profile: Profile, workload: LoadedWorkload) -> Problem:
    if obstacle := obstacle_at(site, workload):
        raise CannotRun(f"no kernel can be judged at {site.id}: {obstacle}")
    module = site.original if site.target.kind == "module" else None
    assert module is None or isinstance(module, nn.Module)
    cases = [*site.cases, *(other for case in site.cases for other in case.alternatives)]
    return Problem(
        id=site.id,
        device=workload.device,
        target=site.target,
        cases=cases,
        roofline=site.roofline,
        settings=Settings.current(),
        family=site.family,
        adapter=site.adapter,
        module=module,
        owner=site.owner,
        run=site.run,
        launch_bound=profile.launch_bound,
        gradients_enabled=workload.trains,
        outputs=site.outputs,
        traces=site_traces(site.builds, cases, site.target, workload),
        recipe=workload.recipe.digest if workload.recipe and compiles(site.run) else None,
        host_ratio=profile.host_ratio,
        generated=site.generated,
    )


def family_problem(name: str, device: torch.device, backward: bool = False) -> Problem:
    family = family_named(name)
    cases = list(family.cases(device.type == "cuda"))
    # A CPU's cases are small, and the first op on the meta device spends seconds on imports.
    where = "meta" if device.type == "cuda" else "cpu"
    shapes = [torch.zeros(spec.shape, dtype=spec.dtype, device=where) for spec in cases[0].tensors]
    nbytes: float = count_bytes([*shapes, call(family.reference, cases[0], shapes)])
    flops = call(family.flops, cases[0], shapes)
    if backward:
        flops, nbytes = with_backward(flops, nbytes)
    line = roofline(flops, nbytes, shapes[0].dtype, device)
    cases = [_trained(case, family.constants) if backward else case for case in cases]
    target = Target("function", "", (), (), name)
    return Problem(name, device, target, cases, line, Settings.current(), name, gradients_enabled=backward)


def _trained(case: Case, constants: Sequence[int]) -> Case:
    return case.with_tensors(
        [
            replace(spec, requires_grad=spec.dtype.is_floating_point and index not in constants)
            for index, spec in enumerate(case.tensors)
        ]
    )
