"""The model as it is merged: its figures, and the kernels that should no longer be in it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from autokernel_ci.judge.verify import ModelJudge, Side, Verifier
from autokernel_ci.judge.workers import Rejected
from autokernel_ci.project.records import Figures, Unbinding
from autokernel_ci.reporting.figures import interval

GLANCE_SECONDS = 2.0  # the fewest pairs are taken however long they take
log = logging.getLogger(__name__)


def without_wrong_kernels(
    judge: ModelJudge, merged: Sequence[Path], deadline: float
) -> tuple[list[Path], list[Unbinding]]:
    """Adds them one by one, each time in a fresh worker, since a kernel may take its worker down."""
    with judge.verifier(deadline) as verifier:
        verifier.add("original", [])  # no kernel is to blame if this fails
    sound: list[Path] = []
    wrong = []
    for path in merged:
        try:
            with judge.verifier(deadline) as verifier:
                fault = verifier.add("merged", [*sound, path]).comparison.fault
        except Rejected as error:
            fault = str(error)
        if fault:
            wrong.append(Unbinding(site=path.parent.name, reason=f"{judge.name} is wrong with it: {fault}"))
        else:
            sound.append(path)
    return sound, wrong


def figures(judge: ModelJudge, verifier: Verifier, base: Side, seconds: float) -> Figures:
    gain = (
        verifier.speedup(verifier.add("original", []), base, seconds).ratio if any(base.hits.values()) else 1
    )
    step_us, noise = verifier.time(base, min(seconds, GLANCE_SECONDS))
    return Figures(
        run=judge.run,
        inputs=judge.inputs,
        step_us=step_us,
        noise=noise,
        original_us=step_us * gain,
        peak_mb=verifier.peak_mb(base),
    )


def why_slower(
    verifier: Verifier, base: Side, merged: Sequence[Path], path: Path, margin: float, seconds: float
) -> str:
    """Empty, unless the model is faster by `margin` without this kernel in two measurements."""
    site = path.parent.name
    without = verifier.add(f"without {site}", [other for other in merged if other != path])
    for box in min(seconds, GLANCE_SECONDS), seconds:
        gain = verifier.speedup(base, without, box)
        if gain.low <= 1 or gain.ratio < margin:
            return ""
    log.info("  %s: the model is %s as fast without it", site, interval(gain))
    return f"it is slower than the original: without it, the whole model is {interval(gain)} as fast"
