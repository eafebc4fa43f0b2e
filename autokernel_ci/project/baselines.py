"""A device's accepted figures, and how a night's differ from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime

from autokernel_ci.project.config import Project
from autokernel_ci.project.records import Figures, Night, Record, Slug
from autokernel_ci.project.stored import parse_record, read_limited

FOLDER = "baselines"
MAX_BYTES = 1 << 20
MIN_MEMORY_CHANGE_MB = 1.0
HARDWARE = ("processor", "threads")  # CPUs share a slug, but their times do not compare


class Baseline(Record):
    """Stored as `baselines/<device>.json`."""

    version: Literal[1] = 1
    device: Slug
    device_name: str
    commit: str
    measured: AwareDatetime
    versions: dict[str, str]
    workloads: dict[str, Figures]

    @classmethod
    def of(cls, night: Night, kept: dict[str, Figures]) -> Self:
        """The night's figures, with `kept` for the workloads that it did not measure."""
        measured = {workload.name: workload.figures for workload in night.workloads if workload.figures}
        return cls(
            device=night.device,
            device_name=night.device_name,
            commit=night.commit,
            measured=night.started.replace(microsecond=0),
            versions=night.versions,
            workloads=dict(sorted((kept | measured).items())),
        )

    def other_hardware(self, night: Night) -> str:
        """What it was measured on, if that is not what the night ran on."""
        if self.device != night.device:
            return self.device_name
        changed = [key for key in HARDWARE if self.versions.get(key) != night.versions.get(key)]
        return ", ".join(f"{key} {self.versions.get(key)}" for key in changed)


@dataclass(frozen=True)
class Drift:
    kind: str  # the same for as long as the news is the same
    words: str


def baseline_path(project: Project, device: str) -> Path:
    return project.root / FOLDER / f"{device}.json"


def read_baseline(path: Path) -> Baseline | None:
    return parse_record(Baseline, read_limited(path, MAX_BYTES), str(path)) if path.is_file() else None


def comparable_baseline(project: Project, night: Night) -> tuple[Baseline | None, list[str]]:
    """The baseline to hold a night against, or a note on why those that there are do not serve."""
    path = baseline_path(project, night.device)
    baseline = read_baseline(path)
    if baseline is None:
        others = ", ".join(sorted(other.stem for other in path.parent.glob("*.json")))
        return None, [f"There is no baseline for {night.device}, only for {others}."] if others else []
    if hardware := baseline.other_hardware(night):
        return None, [f"{FOLDER}/{path.name} is from other hardware ({hardware}), so it was not compared."]
    return baseline, []


def time_drift(accepted: Figures, now: Figures, threshold: float) -> float:
    """The relative change in a step's time, or 0 if the threshold and both days' noise allow for it."""
    if (accepted.run, accepted.inputs) != (now.run, now.inputs):
        return 0
    change = now.step_us / accepted.step_us - 1
    return change if abs(change) > threshold + accepted.noise + now.noise else 0


def drifts(baseline: Baseline, name: str, now: Figures, night: Night, threshold: float) -> list[Drift]:
    accepted = baseline.workloads.get(name)
    if accepted is None:
        return [Drift("new", "it has no accepted figures")]
    if (accepted.run, accepted.inputs) != (now.run, now.inputs):
        return [Drift(f"{now.run} {now.inputs}", "its inputs or its way of running have changed")]
    found = []
    if change := time_drift(accepted, now, threshold):
        way = "slower" if change > 0 else "faster"
        figures = f"{now.step_us / 1000:,.2f} ms against {accepted.step_us / 1000:,.2f} ms"
        found.append(Drift(way, f"a step is {abs(change):.1%} {way} than accepted: {figures}"))
    if accepted.peak_mb and now.peak_mb:
        growth = now.peak_mb - accepted.peak_mb
        if abs(growth) > max(threshold * accepted.peak_mb, MIN_MEMORY_CHANGE_MB):
            way = "more" if growth > 0 else "less"
            figures = f"{now.peak_mb:,.0f} MiB against {accepted.peak_mb:,.0f} MiB"
            found.append(Drift(way, f"a step needs {way} memory than accepted: {figures}"))
    for key, version in night.versions.items():
        if (before := baseline.versions.get(key, version)) != version:
            found.append(Drift(f"{key} {version}", f"{key} has gone from {before} to {version}"))
    return found
