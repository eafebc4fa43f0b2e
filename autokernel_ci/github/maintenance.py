"""Maintenance branches remove a kernel or a recipe, or accept a device's figures as its baseline."""

import hashlib
import re
from collections.abc import Sequence

from autokernel_ci.github.branches import KINDS, PREFIX, branch_name, folder_of
from autokernel_ci.project.baselines import Baseline, baseline_path, comparable_baseline, drifts
from autokernel_ci.project.config import Project
from autokernel_ci.project.formatting import duration, number
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Night, Unbinding
from autokernel_ci.project.stored import dump_record
from autokernel_ci.reporting.gate_report import LABEL
from autokernel_ci.reporting.markdown import code, plain, prose
from autokernel_ci.runtime.errors import CannotRun

_AFTER_UNBINDING = {
    "kernel": "`apply` runs your own code there again",
    "recipe": "the job runs as your own code runs it, and the kernels that were judged under this recipe no "
    "longer run. If you removed a `torch.compile` line or a CUDA graph capture for the recipe, put it back",
}


def unbind_name(device: str, site: str) -> str:
    return f"{PREFIX}unbind/{device}/{site}"


def baseline_name(device: str) -> str:
    return f"{PREFIX}baselines/{device}"


def unbind_branch(repository: Repository, project: Project, night: Night, unbinding: Unbinding) -> str:
    own, subject = branch_name(night.device, unbinding.site), unbinding.subject
    folders = [folder_of(repository, project.root, kind, own) for kind in KINDS]
    tree = repository.git("ls-tree", night.commit, "--", folders[0])
    if not tree:
        raise CannotRun(f"there is no {folders[0]} to unbind")
    body = [
        f"The merged {subject} for {code(unbinding.site)} has to go: {prose(unbinding.reason, 2000)}",
        f"With this change, {_AFTER_UNBINDING[subject]}. A later night may find a new {subject}.",
        f"If the gate finds the model slower without it, add the label `{LABEL}`.",
        _setup(night),
    ]
    title = f"Unbind the {subject} for {plain(unbinding.site)} on {plain(night.device_name)}"
    # Figures and seeds differ from night to night, so they are left out of the cause.
    cause = [tree, re.split("[:0-9]", unbinding.reason)[0], repr(night.versions)]
    name = unbind_name(night.device, unbinding.site)
    repository.commit_files(name, night.commit, {}, _message(title, body, cause), replace=folders)
    return name


def baseline_branch(repository: Repository, project: Project, night: Night) -> str:
    measured = {workload.name: workload.figures for workload in night.workloads if workload.figures}
    if not measured:
        raise CannotRun("no workload was measured, so there are no figures to accept")
    try:
        accepted = comparable_baseline(project, night)[0]
    except CannotRun:  # accepting new figures is the way to mend a damaged file
        accepted = None
    before = accepted.workloads if accepted else {}
    baseline = Baseline.of(night, {name: before[name] for name in before if name in project.config.workloads})
    found = [
        (name, drift)
        for name, figures in measured.items()
        for drift in (
            drifts(accepted, name, figures, night, project.config.threshold_of(name)) if accepted else ()
        )
    ]
    rows = [
        f"| {code(name)} | {duration(before[name].step_us if name in before else None)} "
        f"| {duration(now.step_us)} ± {now.noise:.1%} | {number(now.peak_mb)} |"
        for name, now in measured.items()
    ]
    body = [
        "\n".join(f"- {code(name)}: {prose(drift.words)}" for name, drift in found),
        "\n".join(["| workload | accepted | now | peak MiB |", "|---|--:|--:|--:|", *rows]),
        "Merge this to hold later nights against these figures. If a slowdown is not meant, mend it instead.",
        _setup(night),
    ]
    slower = any(drift.kind in ("slower", "more") for _, drift in found)
    title = f"Accept {'worse' if slower else 'new'} figures for {plain(night.device_name)}"
    cause = [repr(accepted), *(f"{name} {drift.kind}" for name, drift in found)]
    cause += [str(night.started)] * night.accept_baseline
    path, name = repository.relative(baseline_path(project, night.device)), baseline_name(night.device)
    repository.commit_files(
        name, night.commit, {str(path): dump_record(baseline)}, _message(title, body, cause)
    )
    return name


def wants_baseline(night: Night, previous: Night | None) -> bool:
    """One night's drift may be noise. A workload that drifts on two nights in a row gets a pull request."""
    return night.accept_baseline or bool(previous and _drifted(night) & _drifted(previous))


def obsolete_branches(night: Night, previous: Night | None) -> dict[str, str]:
    """The branches whose cause this night has shown to be gone, with the reason."""
    reason = "it is right and faster again"
    lapsed = {unbind_name(night.device, site): reason for site in night.cleared}
    measured = {workload.name for workload in night.workloads if workload.figures}
    before = _drifted(previous) if previous else set()
    if before and before <= measured and not (_drifted(night) or night.accept_baseline):
        lapsed[baseline_name(night.device)] = "the figures are back at those that were accepted"
    return lapsed


def _drifted(night: Night) -> set[str]:
    return {workload.name for workload in night.workloads if workload.drift}


def _setup(night: Night) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in night.versions.items())
    return f"Measured at {prose(night.commit[:12])} on {prose(night.device_name)}, with {prose(versions)}."


def _message(title: str, paragraphs: Sequence[str], cause: Sequence[str]) -> str:
    """The trailer holds a digest of `cause`. An open pull request is pushed again when that changes."""
    digest = hashlib.sha256(repr(cause).encode()).hexdigest()[:16]
    return "\n\n".join([title, *filter(None, paragraphs), f"Autokernel-News: {digest}\n"])
