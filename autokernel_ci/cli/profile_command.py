"""`profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autokernel_ci.cli.running import DeviceOption, JsonOption, Report, WorkloadArgument, command
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from autokernel_ci.profiling.sites import Profile, Site

SHOWN_SHARE = 0.002


def profile(
    workload: WorkloadArgument = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace here.")] = None,
    memory_snapshot: Annotated[
        Path | None, typer.Option(help="Write a snapshot for pytorch.org/memory_viz here.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank the sites of a workload by their share of its time."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import held_device
        from autokernel_ci.profiling.memory import write_memory_snapshot
        from autokernel_ci.profiling.sites import profile_workload
        from autokernel_ci.project.config import load_project
        from autokernel_ci.project.under_recipe import as_merged
        from autokernel_ci.project.workload import load_workload

        project = load_project(Path.cwd())
        names = project.workload_names(workload)
        if len(names) > 1 and (trace or memory_snapshot):
            raise CannotRun(f"name the workload to export: {', '.join(names)}")
        for path in filter(None, (trace, memory_snapshot)):
            if path.is_dir() or not path.parent.is_dir():
                raise CannotRun(f"cannot write {path}: it must be a file in a folder that exists")
        profiles = []
        with held_device(device) as chosen:
            for name in names:
                loaded = as_merged(project, load_workload(project, name, chosen))
                profiles.append(profile_workload(loaded, trace))
                if memory_snapshot:
                    write_memory_snapshot(loaded, memory_snapshot)
                _describe(profiles[-1], report)
        report.data = {
            "sites": [_site_json(site, found.workload) for found in profiles for site in found.sites],
            "workloads": [
                {"name": p.workload, "step_us": p.step_us, "device_us": p.device_us, "uncovered": p.uncovered}
                | {
                    "graph_breaks": p.graph_breaks,
                    "compiled": p.is_compiled,
                    "why_eager": p.why_eager,
                }
                for p in profiles
            ],
        }


def _site_json(site: "Site", workload: str) -> dict[str, Any]:
    return {
        "id": site.id,
        "family": site.family,
        "share": site.share,
        "calls": site.calls,
        "workload": workload,
        "kind": site.target.kind,
        "name": site.name,
        "paths": site.target.paths,
        "total_share": site.total_share,
        "time_us": site.time_us,
        "fused": site.fused,
        "floor_us": site.roofline.floor_us,
        "bound": site.bound,
        "obstacle": site.obstacle or None,
        "cases": [case.to_json() for case in site.cases],
    }


def _describe(found: "Profile", report: Report) -> None:
    from autokernel_ci.project.formatting import count, duration

    shown = [site for site in found.sites if site.total_share >= SHOWN_SHARE]
    step = "a compiled step" if found.is_compiled else "an eager step"
    report.lines.append(f"{found.workload}: {duration(found.step_us)} {step}\n")
    rows = [
        [
            site.id,
            site.family or "-",
            f"{site.share:.1%}",
            f"{site.total_share:.1%}",
            str(site.calls),
            duration(site.time_us),
            duration(site.roofline.floor_us),
            site.bound,
            *[f"{site.fused:.0%}"] * found.is_compiled,
        ]
        for site in shown
    ]
    columns = ["site", "family", "share", "with nested", "calls", "a call", "floor", "bound"]
    report.table(columns + ["fused"] * found.is_compiled, rows, (2, 3, 4, 5, 6, 8))
    hidden = len(found.sites) - len(shown)
    more = f" --json lists {count(hidden, 'smaller site')} too." if hidden else ""
    report.lines.append(f"\nNo site covers {found.uncovered:.1%} of the time.{more}")
    if found.why_eager:
        report.lines.append(f"These are eager times, as the step cannot be compiled here: {found.why_eager}")
    report.lines += [f"The graph breaks at {place}: {cause}" for place, cause in found.graph_breaks.items()]
    if found.launch_bound:
        report.lines.append(
            f"The GPU works for only {duration(found.device_us)} of a step, and waits for the host."
        )
