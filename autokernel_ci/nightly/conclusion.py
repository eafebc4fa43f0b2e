"""The end of a workload's night: from its sites' turns to proposals, figures and drift."""

import gc
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.policy import check_may_run, isolation_notes
from autokernel_ci.judge.whole_job.verifier import ModelJudge, Side, Verifier
from autokernel_ci.measure.card import CardWatch, machine_versions
from autokernel_ci.nightly.audit import GLANCE_SECONDS
from autokernel_ci.nightly.other_runs import OtherRuns, advise, with_compile, worth_timing
from autokernel_ci.nightly.whole_model import Findings, WholeModel
from autokernel_ci.project.baselines import Baseline, comparable_baseline, drifts, time_drift
from autokernel_ci.project.config import Project
from autokernel_ci.project.devices import software_versions
from autokernel_ci.project.formatting import interval
from autokernel_ci.project.plans import NO_TIME, Finished, SiteFacts, Turn, WorkloadPlan, words_for
from autokernel_ci.project.records import (
    UNCHECKED,
    UNTIMED,
    Figures,
    Improvement,
    Night,
    Unbinding,
    WorkloadOutcome,
)
from autokernel_ci.project.runs import compiles
from autokernel_ci.project.work_folder import work_folder
from autokernel_ci.runtime.binding import binding_files
from autokernel_ci.runtime.device import device_name, device_slug
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import BINDING_FILE
from autokernel_ci.sandbox.workers import OutOfTime, Rejected

MOVED = "Compiled, this model does not give eager's outputs, so the error is against the compiled model's."
DIFFERS = "With torch.compile alone, this model's outputs are not eager's. Dropout can cause that."
log = logging.getLogger(__name__)


def begin_night(device: torch.device, commit: str) -> Night:
    return Night(
        started=datetime.now(UTC),
        commit=commit,
        device=device_slug(device),
        device_name=device_name(device),
        versions=software_versions(device) | machine_versions(device),
    )


@dataclass
class Conclusion:
    outcome: WorkloadOutcome
    plan: WorkloadPlan
    turns: dict[str, Turn]
    improvements: list[Improvement] = field(default_factory=list)
    unbindings: list[Unbinding] = field(default_factory=list)
    cleared: list[str] = field(default_factory=list)
    obsolete: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def cut_short(self) -> bool:
        """Whether some site's search ended, or never began, before it could show anything."""
        ended = any(turn.cut_short or turn.failure or turn.hindrance for turn in self.turns.values())
        return ended or bool(self.failures) or NO_TIME in self.plan.skipped.values()

    def added_to(self, night: Night) -> Night:
        unbound = {unbinding.site: unbinding for unbinding in [*self.unbindings, *night.unbindings]}
        return night.extended(self.failures, self.notes, self.obsolete).model_copy(
            update={
                "workloads": [*night.workloads, self.outcome],
                "improvements": [*night.improvements, *self.improvements],
                "unbindings": list(unbound.values()),
                "cleared": [site for site in [*night.cleared, *self.cleared] if site not in unbound],
            }
        )


@dataclass
class Concluder:
    project: Project
    device: torch.device
    night: Night
    card: CardWatch
    deadline: float
    compares: bool = True  # with the accepted baseline, and with other ways of running

    def conclude(self, plan: WorkloadPlan, finished: Mapping[str, Finished]) -> Conclusion:
        turns = {site: item.turn for site, item in finished.items()}
        failures = [turn.failure for turn in turns.values() if turn.failure]
        baseline, notes = None, [*isolation_notes()]
        try:
            baseline, why_not = comparable_baseline(self.project, self.night) if self.compares else (None, [])
            notes += why_not
        except CannotRun as error:
            failures.append(str(error))
        if any(turn.tampered for turn in turns.values()):
            found = Findings()
        else:
            found = self._measure(plan, {s: item for s, item in finished.items() if item.kernel}, baseline)
        unbindings = _unbindings(found, turns)
        failures += [f"the merged kernel for {wrong.site} must go: {wrong.reason}" for wrong in found.wrong]
        if found.failure:
            failures.append(f"{plan.name} could not be checked as it is merged: {found.failure}")
        elif cause := _why_no_verdict(found, turns):
            failures.append(f"{plan.name} could not be run as a whole: {cause}")
        elif found.unfinished and not found.figures:
            notes.append(f"{plan.name} was not measured as it is merged: {found.unfinished}")
        words = {site.id: words_for(site.id, plan, turns) for site in plan.sites} | found.refused
        words |= {site: f"{interval(gain.speedup)} on the whole model" for site, gain in found.gains.items()}
        return Conclusion(
            outcome=WorkloadOutcome(
                name=plan.name,
                figures=found.figures,
                together=found.together,
                run_advice=found.advice,
                sites=[site.outcome(words[site.id], turns.get(site.id)) for site in plan.sites],
                drift=self._drift(plan.name, found.figures, baseline),
            ),
            plan=plan,
            turns=turns,
            improvements=[
                self._improvement(plan.name, site, finished[site.id], found)
                for site in plan.sites
                if site.id in found.gains
            ],
            unbindings=unbindings,
            cleared=sorted(
                site for site in found.helpful if site in turns and turns[site].merged_fault == ""
            ),
            obsolete=_disproved(plan, turns, found),
            notes=[*notes, *self.card.notes()],
            failures=failures,
        )

    def _measure(
        self, plan: WorkloadPlan, winners: Mapping[str, Finished], baseline: Baseline | None
    ) -> Findings:
        log.info("%s: verifying on the whole model", plan.name)
        gc.collect()
        config, merged = self.project.config, binding_files(self.project.root / "kernels")
        overlaps = {site.id: site.overlaps for site in plan.sites}
        with work_folder(self.project.scratch("work")) as folder:
            bindings = {site: self._unpack(folder, site, item.kernel) for site, item in winners.items()}
            with ModelJudge(self.project, plan.name, self.device) as judge:
                whole = WholeModel(judge, config, merged, bindings, self.deadline, overlaps)
                found = self._findings(whole, plan, baseline.workloads.get(plan.name) if baseline else None)
        self.card.sample()
        return found

    def _findings(self, whole: WholeModel, plan: WorkloadPlan, accepted: Figures | None) -> Findings:
        """Other ways of running go last, since one may take its worker down, or all the time that is left."""
        config, judge = self.project.config, whole.judge
        others = OtherRuns(judge, self.deadline)

        def drifted(now: Figures | None) -> bool:
            return bool(now and accepted and time_drift(accepted, now, config.threshold_of(plan.name)))

        def afterwards(verifier: Verifier, base: Side, found: Findings) -> None:
            if self.compares:
                others.waiting = worth_timing(judge.run, plan.idle, config.compare_compile)
            is_plain = judge.run == "eager" and not any(base.hits.values())
            if found.gains and not is_plain and "eager" not in others.waiting:
                others.waiting.insert(0, "eager")  # a pull request shows it
            if not drifted(found.figures):
                others.time_beside(verifier, base)

        found = whole.measure(afterwards)
        if found.figures and accepted and drifted(found.figures):
            found.figures = self._second_opinion(judge, whole.merged, found.figures, accepted)
        others.finish(whole.merged)
        found.other_runs, found.compile_differs = others.speedups, others.compile_differs
        if found.figures:
            alike = dict(others.speedups)
            if others.compile_differs:
                alike.pop("compile", None)
            found.advice = advise(alike, found.figures, found.together, config.min_speedup)
        return found

    def _unpack(self, folder: Path, site: str, files: Mapping[str, bytes]) -> Path:
        code = {name: content for name, content in files.items() if name != BINDING_FILE}
        check_may_run(self.project.config, Candidate(code))
        return write_folder(folder / "kernels" / self.night.device / site, files) / BINDING_FILE

    def _second_opinion(
        self, judge: ModelJudge, merged: Sequence[Path], now: Figures, accepted: Figures
    ) -> Figures:
        """Where buffers lie moves a whole process's times, so drift must show in a second process too."""
        try:
            with judge.verifier(self.deadline) as verifier:
                step_us, noise = verifier.time(verifier.add("base", merged), GLANCE_SECONDS)
        except (OutOfTime, Rejected):
            return now
        if abs(step_us - accepted.step_us) >= abs(now.step_us - accepted.step_us):
            return now
        original_us = now.original_us * step_us / now.step_us
        return now.model_copy(update={"step_us": step_us, "noise": noise, "original_us": original_us})

    def _drift(self, name: str, now: Figures | None, baseline: Baseline | None) -> list[str]:
        if now is None or baseline is None:
            return []
        return [
            d.words for d in drifts(baseline, name, now, self.night, self.project.config.threshold_of(name))
        ]

    def _improvement(self, name: str, site: SiteFacts, item: Finished, found: Findings) -> Improvement:
        gain, turn = found.gains[site.id], item.turn
        assert turn.winner is not None
        run, binding = self.project.config.workloads[name].run, json.loads(item.kernel[BINDING_FILE])
        caveats = [MOVED] * gain.comparison.is_moved + [DIFFERS] * found.compile_differs
        return Improvement(
            site=site.id,
            workload=name,
            run=run,
            kind=binding["target"]["kind"],
            outputs=binding.get("outputs"),
            **site.model_dump(exclude={"id", "time_us"}),
            **self.night.model_dump(include={"device", "device_name", "versions"}),
            **turn.winner.model_dump(include={"backend", "values", "guard"}),
            site_speedup=turn.winner.speedup,
            model_speedup=gain.speedup,
            together_speedup=found.together if len(found.gains) > 1 else None,
            compile_speedup=None if compiles(run) else found.other_runs.get(with_compile(run)),
            compile_run=with_compile(run),
            eager_speedup=found.other_runs.get("eager"),
            run_advice=found.advice,
            peak_mb=gain.peak_mb,
            original_peak_mb=found.figures.peak_mb if found.figures else None,
            error=gain.comparison.error,
            original_error=gain.comparison.original_error,
            stop_reason=turn.stop_reason,
            cost=turn.cost,
            notes=list(dict.fromkeys([*self.card.notes(), *isolation_notes(), *turn.notes, *caveats])),
            files=item.kernel,
            experiments=item.experiments,
        )


def _why_no_verdict(found: Findings, turns: Mapping[str, Turn]) -> str:
    """If there were winners, and the whole model broke off, or could neither check nor time any of them."""
    reasons = [found.refused.get(site, "") for site, turn in turns.items() if turn.winner]
    if not reasons:
        return ""
    if found.unfinished and not found.figures and all(found.unfinished in reason for reason in reasons):
        return found.unfinished
    return reasons[0] if all(UNCHECKED in reason or UNTIMED in reason for reason in reasons) else ""


def _unbindings(found: Findings, turns: Mapping[str, Turn]) -> list[Unbinding]:
    """A new kernel at such a site waits: the branches would conflict, and it was not timed against none."""
    found.wrong += [
        Unbinding(site=site, reason=f"it fails the judge at its site: {turn.merged_fault}")
        for site, turn in turns.items()
        if turn.merged_fault and site not in {wrong.site for wrong in found.wrong}
    ]
    unbindings = {unbinding.site: unbinding for unbinding in [*found.slower, *found.wrong]}
    for site in unbindings.keys() & found.gains.keys():
        del found.gains[site]
        found.refused[site] = "a new kernel will be proposed once the merged one is unbound"
        found.together = next(iter(found.gains.values())).speedup if len(found.gains) == 1 else None
    return sorted(unbindings.values(), key=lambda unbinding: unbinding.site)


def _disproved(plan: WorkloadPlan, turns: Mapping[str, Turn], found: Findings) -> dict[str, str]:
    """The sites whose open pull request holds a kernel that has now been shown wrong, or no gain."""
    reasons = {}
    for site in plan.proposed.keys() & turns.keys():
        digest, turn = plan.proposed[site], turns[site]
        if digest in turn.overturned:
            reasons[site] = f"its kernel is wrong when judged again: {turn.overturned[digest]}"
        elif site in found.disproved and turn.winner and turn.winner.digest == digest:
            reasons[site] = found.refused[site]
    return reasons
