"""Makes a problem's whole model a site, for the judge."""

import torch
from torch import nn

from autokernel_ci.interop.kernelbench.matching import Match
from autokernel_ci.interop.kernelbench.meta_problem import MetaProblem
from autokernel_ci.interop.kernelbench.models import SEED, blamed, build, draw_inputs
from autokernel_ci.judge.problem import Problem
from autokernel_ci.profiling.cases import NotReplayable, describe_call, with_samples
from autokernel_ci.profiling.ceilings import roofline
from autokernel_ci.profiling.record import Recorder
from autokernel_ci.project.devices import Settings
from autokernel_ci.runtime.binding import Target
from autokernel_ci.runtime.fingerprint import fingerprint, settings
from autokernel_ci.runtime.tensors import count_bytes, leaves


def as_site(meta: MetaProblem, device: torch.device, rows: int | None, match: Match | None = None) -> Problem:
    """Its one case has no free sizes, as the shapes are part of the problem. May raise NotReplayable."""
    if rows == 0:
        raise NotReplayable(f"it is too large for {device}, with the copies that the judge keeps")
    with blamed(meta.task, meta.module):
        model = build(meta.module, meta.module.Model, device)
        inputs = draw_inputs(meta.module, SEED, device, rows)
    case = with_samples(describe_call(inputs, {}, None), leaves(torch.Tensor, inputs))
    before = _attributes(model)
    for training in (True, False):  # eval mode only if it takes that to turn dropout off
        with blamed(meta.task, meta.module), torch.no_grad(), Recorder(device).meter as meter:
            result = model.train(training)(*inputs)
        if not meter.draws:
            break
    else:
        raise NotReplayable("it draws random numbers, even in eval mode")
    if _attributes(model) != before:
        raise NotReplayable("a call changes its attributes, and that state cannot be restored")
    nbytes = count_bytes([inputs, list(model.parameters()), result])
    family, adapter = match or (None, None)
    return Problem(
        id=meta.task.label.replace("/", "."),
        device=device,
        target=Target("module", type(model).__name__, ("",), (fingerprint(model),)),
        cases=[case],
        roofline=roofline(meter.flops, nbytes, torch.float32, device),
        settings=Settings.current(),
        family=family,
        adapter=adapter,
        module=model,
        owner=type(model),
    )


def _attributes(model: nn.Module) -> list[object]:
    """Its scalars, and the values of the tensors that are neither parameters nor buffers."""
    return [
        (settings(part), [x.double().nansum().item() for x in vars(part).values() if torch.is_tensor(x)])
        for part in model.modules()
    ]
