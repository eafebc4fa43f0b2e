"""Checks the kernels and recipes that run at HEAD against HEAD's own model."""

import logging
import secrets
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from autokernel_ci.gate.checkout import Checkout
from autokernel_ci.gate.engagement import Calls, lost_sizes, main_reason
from autokernel_ci.gate.pairs import BUILT, Built
from autokernel_ci.gate.processes import Failed, GateSide
from autokernel_ci.judge.correctness.compare import Comparison, Expected
from autokernel_ci.judge.correctness.examiner import read_outcome
from autokernel_ci.judge.whole_job.compare import compare_compiled, compare_step
from autokernel_ci.reporting.gate import named
from autokernel_ci.reporting.gate_report import SubjectReport
from autokernel_ci.runtime.declines import Reason
from autokernel_ci.runtime.recipe import recipe_site
from autokernel_ci.runtime.store import kernel_folders, merged_files
from autokernel_ci.sandbox.errors import Rejected

_FAULTS = TypeAdapter(dict[str, str | None])
log = logging.getLogger(__name__)


def changed_kernels(head: GateSide, built: Built, changed: list[str]) -> dict[str, str]:
    """The kernels and recipes that ran, and whose files the change touches."""
    touched = _touched_kernels(head.checkout, changed)
    return {site: folder for site, folder in built.ran.items() if Path(folder) in touched}


def brings_recipe(head: GateSide, built: Built, changed: list[str]) -> bool:
    """Whether the change adds or edits a recipe that runs."""
    return bool(changed_kernels(head, built, changed).keys() - built.kernels)


def _touched_kernels(head: Checkout, changed: list[str]) -> list[Path]:
    """The folders of their bindings, and those of recipes."""
    touched = {(head.top / path).parent for path in changed}
    files = merged_files(head.project.root / "kernels")
    return [file.parent for file in files if not touched.isdisjoint(kernel_folders(file))]


def unchecked_kernels(head: Checkout, changed: list[str], subjects: list[SubjectReport]) -> list[str]:
    """Changed kernels and recipes that no workload ran, such as those for another device."""
    folders = _touched_kernels(head, changed)
    checked = {label for subject in subjects for label in subject.checked_kernels}
    wrong = {site for subject in subjects for site in subject.wrong_kernels}
    return [
        _label(folder) for folder in folders if _label(folder) not in checked and folder.name not in wrong
    ]


def _label(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def check_kernels(
    subject: SubjectReport, sides: list[GateSide], built: dict[str, Built], changed: list[str]
) -> None:
    """`built` has no base if the workload is new, or broken there."""
    base, head = sides
    now, before = built["head"], built.get("base")
    edited = changed_kernels(head, now, changed)
    touched = {str(head.checkout.top / path) for path in changed}
    unreadable = {Path(key).parent.name: why for key, why in now.unused.items() if key in touched}
    touched_sites = {folder.name for folder in _touched_kernels(head.checkout, changed)}
    for site, fault in (now.broken | unreadable).items():
        if before and site in before.broken and site not in touched_sites:
            subject.notes.append(f"{named(site)} is broken at the base too: {head.tidy(fault)}")
        else:
            subject.wrong_kernels[site] = head.tidy(fault)
    if before:
        _note_stopped_bindings(subject, head, before, now)
    if brings_recipe(head, now, changed):
        _excuse_displaced_kernels(subject, now)
    _note_idle_recipe(subject, head, now)
    if not now.ran or subject.wrong_kernels:
        return
    if kernels := {site: folder for site, folder in edited.items() if site in now.kernels}:
        log.info("%s: judging the changed kernels: %s", subject.name, ", ".join(kernels))
        _examine(subject, head, kernels)
    subject.checked_kernels = [_label(Path(folder)) for folder in edited.values()]
    if subject.wrong_kernels:
        return
    comparison = _compare_model(head, subject.name, bound=True)
    if not (fault := comparison.fault):
        return
    if comparison.is_doubt and edited:  # a changed kernel may not come in unchecked
        subject.status, subject.reason = "crashed", f"in the whole model, the gate {head.tidy(fault)}"
    elif comparison.is_doubt:
        subject.doubts.append(f"in the whole model, the gate {head.tidy(fault)}")
    elif _compare_model(head, subject.name, bound=False).fault:
        subject.doubts.append(
            f"{_contents(now)} could not be checked: with none in it, the model differs between two "
            "processes."
        )
    elif not edited and before and before.ran and _compare_model(base, subject.name, bound=True).is_wrong:
        subject.doubts.append(f"with {_contents(before)}, it gives wrong outputs at the base too: {fault}")
    else:
        subject.wrong_kernels[" or ".join(edited or now.ran)] = f"in the whole model, {fault}"


def _contents(built: Built) -> str:
    kinds = {"recipe": built.ran.keys() - built.kernels, "kernels": built.kernels}
    return "its " + " and ".join(kind for kind, sites in kinds.items() if sites)


def _note_stopped_bindings(subject: SubjectReport, head: GateSide, before: Built, now: Built) -> None:
    for site in sorted(before.ran.keys() - subject.wrong_kernels.keys()):
        earlier, calls = before.calls.get(site, {}), now.calls.get(site, {})
        if site not in now.ran:
            subject.stopped_bindings[site] = head.tidy(_why_unused(site, earlier, now))
        elif reasons := lost_sizes(earlier, calls):
            subject.stopped_bindings[site] = head.tidy(next(iter(reasons.values())))
            subject.stopped_sizes[site] = {size: head.tidy(reason) for size, reason in reasons.items()}


def _why_unused(site: str, earlier: dict[str, Calls], now: Built) -> str:
    calls = now.calls.get(site)
    return main_reason(earlier, calls) if calls else now.unused.get(site, "it was removed")


def _excuse_displaced_kernels(subject: SubjectReport, now: Built) -> None:
    """Older kernels are meant to stand aside under a new recipe. The times show whether that is a loss."""
    sites = [
        site
        for site, reason in subject.stopped_bindings.items()
        if site in now.lack_recipe or reason.startswith(Reason.RECIPE.cause)
    ]
    if sites:
        subject.notes.append(
            "under the new recipe, these kernels stand aside until a night judges them again: "
            f"{', '.join(sites)}."
        )
    for site in sites:
        del subject.stopped_bindings[site]
        subject.stopped_sizes.pop(site, None)


def _note_idle_recipe(subject: SubjectReport, head: GateSide, now: Built) -> None:
    """One that is new, or that did not run at the base either."""
    site = recipe_site(subject.name)
    is_told = site in subject.stopped_bindings or site in subject.wrong_kernels
    if not (is_told or site in now.ran) and (site in now.calls or site in now.unused):
        subject.notes.append(f"its recipe takes no call: {head.tidy(_why_unused(site, {}, now))}.")


def excuse_unbinding(subject: SubjectReport, base: GateSide, before: Built) -> None:
    """The speed of a wrong kernel or recipe is no mark to hold its removal against."""
    found = _compare_model(base, subject.name, bound=True)
    if found.is_wrong and not _compare_model(base, subject.name, bound=False).fault:
        subject.status = "broken-base"
        subject.reason = f"with {_contents(before)}, it gives wrong outputs there: {found.fault}"


def _examine(subject: SubjectReport, head: GateSide, edited: dict[str, str]) -> None:
    """The judge's trials, which reach sizes and values that the workload's inputs do not."""
    with head.process() as process:
        faults = process.read(_FAULTS, "examine", subject.name, edited)
    for site in edited:
        if fault := faults.get(site):
            subject.wrong_kernels[site] = head.tidy(fault)
        elif fault is None:
            subject.notes.append(f"it has no site named {site}, so only the whole model checked that kernel.")


def _compare_model(side: GateSide, name: str, bound: bool) -> Comparison:
    seed = secrets.randbits(32)
    with side.process() as process:
        reference: Any = process.call("expected", name, seed)
    try:
        expected = Expected(**reference["rest"] | {"original": read_outcome(reference)})
        with side.process() as process:
            built = process.read(BUILT, "build", name, bound)
            got = read_outcome(process.call("outcome", seed))
            comparison = compare_step(
                got,
                expected,
                lambda script: process.call("follow", script, seed),
                lambda: read_outcome(process.call("outcome", seed, False)),
            )
        if not (comparison.is_wrong and built.is_compiled):
            return comparison
        if bound and comparison.integers and not _compare_model(side, name, bound=False).is_moved:
            return comparison
        with side.process() as process:  # compiled, even the plain model may differ from eager
            process.call("build", name, False)
            plain = read_outcome(process.call("outcome", seed))
        return compare_compiled(got, expected.around(plain))
    except (Rejected, TypeError, KeyError, AttributeError):
        raise Failed(side.name, "its process sent something that is no result") from None
