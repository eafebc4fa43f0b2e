"""How the night's commands tell what happened."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from autokernel_ci.cli.running import Report, cause_of
from autokernel_ci.project.actions_files import append_to
from autokernel_ci.project.formatting import dollars, interval, percent
from autokernel_ci.project.nothing_tried import tried_nothing
from autokernel_ci.project.records import Night, WorkloadOutcome
from autokernel_ci.reporting.night import failure_summary
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from autokernel_ci.github.delivery import Delivery

SHOWN_SHARE = 0.005


def tell_workload(report: Report, workload: WorkloadOutcome, cut_short: bool = False) -> None:
    together = workload.together
    report.data.setdefault("sites", []).extend(
        {"id": site.id, "outcome": site.outcome, "cost": site.cost and site.cost.model_dump()}
        for site in workload.sites
    )
    report.data.setdefault("workloads", []).append(
        {
            "name": workload.name,
            "speedup": together and together.ratio,
            "interval": together and [together.low, together.high],
            "figures": workload.figures and workload.figures.model_dump(),
            "drift": workload.drift,
            "run_advice": None,  # recipes took its place, and scripts may still read the key
        }
    )
    shown = [
        [site.id, percent(site.share), site.outcome] for site in workload.sites if site.share >= SHOWN_SHARE
    ]
    report.table(["site", "share", "outcome"], shown, (1,))
    nothing = "the search was cut short; see above" if cut_short else "nothing made the whole model faster"
    verdict = f"{interval(together)} with all that was found" if together else nothing
    report.lines += ["", *(f"{workload.name}: {words}." for words in (verdict, *workload.drift))]
    costs = [site.cost for site in workload.sites if site.cost]
    if tokens := sum(cost.input_tokens + cost.output_tokens for cost in costs):
        amount = sum(cost.dollars or 0 for cost in costs)
        report.lines.append(f"Spent: {tokens:,} tokens" + (f", {dollars(amount)}" if amount else ""))
    report.lines.append("")


def tell_delivery(report: Report, delivery: "Delivery", nights: Sequence[Night]) -> None:
    improvements = report.data.setdefault("improvements", [])
    for branch in delivery.branches:
        gain = branch.members[0]
        speedup, over_free = gain.over_today, gain.over_free
        improvements.append(
            {
                "branch": branch.name,
                "kind": gain.subject,
                "site": gain.site,
                "sites": gain.sites,
                "speedup": speedup.ratio,
                "interval": [speedup.low, speedup.high],
                "over_best_free": over_free and over_free.ratio,
                "report": str(branch.report),
            }
        )
        report.lines += [
            f"Branch {branch.name}: {interval(speedup)} on the whole model",
            *[f"  with its recipe, on top of which it gains {interval(gain.own_speedup)}"]
            * gain.carries_recipe,
            *([f"  over the best free way: {interval(over_free)}"] if over_free else []),
            *[f"  proved together, not alone: {', '.join(gain.sites)}"] * (len(gain.sites) > 1),
            f"  report: {branch.report}",
        ]
    report.data |= {"chores": delivery.maintenance, "memory": delivery.data_status}
    report.lines += [f"To unbind, {u.site}: {u.reason}" for night in nights for u in night.unbindings]
    report.lines += [f"Branch {name}" for name in delivery.maintenance]
    report.lines += [note for night in nights for note in night.notes]
    if delivery.data_status["pushed"]:
        report.lines.append(f"{delivery.data_status['branch']}: up to date on origin")
    if delivery.published is not None:
        report.data["pull_requests"] = [vars(item) for item in delivery.published]
        report.lines += [f"{item.branch}: {item.action}, {item.url}" for item in delivery.published]
    elif delivery.branches:
        report.lines.append("With no GITHUB_TOKEN, each pull request's text is beside its report.")


@contextmanager
def failure_in_summary(report: Report) -> Iterator[None]:
    """Under Actions, an error that ends the command before the night's summary goes on the run's page."""
    try:
        yield
    except Exception as error:
        if os.environ.get("GITHUB_STEP_SUMMARY") and not report.summarised:
            with suppress(OSError):  # the error itself matters more
                append_to("GITHUB_STEP_SUMMARY", failure_summary(cause_of(error)))
        raise


def fail_night(report: Report, *failures: str) -> None:
    """If nothing could be tried, both the report and the error start with the cause."""
    causes = list(filter(tried_nothing, failures))
    report.lines[:0] = [line for cause in causes for line in (cause, "")]
    fail_with(*causes, *failures)


def fail_with(*failures: str) -> None:
    if failures:
        raise CannotRun("\n".join(dict.fromkeys(failures)))
