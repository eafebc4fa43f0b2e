"""The model as it is merged: its figures, and the kernels that should no longer be in it."""

import time
from collections.abc import Sequence
from pathlib import Path

from autokernel_ci.judge.whole_job.job_judge import JobJudge
from autokernel_ci.judge.whole_job.verifier import Side, Verifier
from autokernel_ci.measure.stopping import is_real
from autokernel_ci.project.records import Figures, Speedup, Unbinding
from autokernel_ci.runtime.store import RECIPE_FILE
from autokernel_ci.sandbox.errors import Rejected

GLANCE_SECONDS = 2.0  # the fewest pairs are taken however long they take
MOST_SECONDS = 20.0  # of timing, for one comparison


def timing_seconds(deadline: float, later: int) -> float:
    """For one comparison, with `later` still to come."""
    return min((deadline - time.monotonic()) / (later + 2), MOST_SECONDS)


def fault_of(verifier: Verifier, side: Side) -> str:
    """Empty too if it could not be checked, since that is no reason to take a merged kernel out."""
    comparison = side.comparison
    if not comparison.fault and any(side.hits.values()):
        comparison = verifier.check_after_steps(side, GLANCE_SECONDS)
    return comparison.fault if comparison.is_wrong else ""


def without_wrong_kernels(
    judge: JobJudge, merged: Sequence[Path], deadline: float
) -> tuple[list[Path], list[Unbinding]]:
    """Adds them one by one, each time in a fresh worker, since a kernel may take its worker down."""
    with judge.verifier(deadline) as verifier:
        verifier.add("original", [])  # no kernel is to blame if this fails
    sound: list[Path] = []
    wrong = []
    for path in sorted(merged, key=lambda path: path.name != RECIPE_FILE):  # a kernel may need its recipe
        try:
            with judge.verifier(deadline) as verifier:
                fault = fault_of(verifier, verifier.add("merged", [*sound, path]))
        except Rejected as error:
            fault = str(error)
        if fault:
            wrong.append(Unbinding(site=path.parent.name, reason=f"{judge.name} is wrong with it: {fault}"))
        else:
            sound.append(path)
    return sound, wrong


def figures(judge: JobJudge, verifier: Verifier, base: Side, seconds: float) -> Figures:
    gain = (
        verifier.speedup(verifier.add("original", []), base, seconds).ratio if any(base.hits.values()) else 1
    )
    step_us, noise = verifier.time(base, min(seconds, GLANCE_SECONDS))
    return Figures(
        run=judge.run,
        inputs=verifier.inputs(),
        step_us=step_us,
        noise=noise,
        original_us=step_us * gain,
        peak_mb=verifier.peak_mb(base),
    )


def gain_without(
    verifier: Verifier, base: Side, merged: Sequence[Path], path: Path, margin: float, seconds: float
) -> Speedup:
    """The model's speedup from dropping one kernel. Only the second of two measurements can show a gain."""
    without = verifier.add(f"without {path.parent.name}", [other for other in merged if other != path])
    gain = verifier.speedup(base, without, min(seconds, GLANCE_SECONDS))
    return verifier.speedup(base, without, seconds) if is_real(gain, margin) else gain
