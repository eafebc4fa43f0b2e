"""`verify`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autokernel_ci.cli.running import DeviceOption, JsonOption, WorkloadArgument, command

if TYPE_CHECKING:
    import torch

    from autokernel_ci.project.config import Project

TIMING_SECONDS = 30
log = logging.getLogger(__name__)


def verify(
    workload: WorkloadArgument = None,
    root: Annotated[Path | None, typer.Option(help="Another folder of kernels, as for `apply`.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the whole model with and without its bindings."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import held_device
        from autokernel_ci.judge.candidate import Candidate
        from autokernel_ci.judge.policy import check_may_run, isolation_notes
        from autokernel_ci.measure.card import CardWatch
        from autokernel_ci.project.config import load_project
        from autokernel_ci.runtime.apply import kernels_folder
        from autokernel_ci.runtime.kernel_file import KERNEL_FILE
        from autokernel_ci.runtime.store import binding_files

        project = load_project(Path.cwd())
        kernels = kernels_folder(root.resolve()) if root else project.root / "kernels"
        if kernels != project.root / "kernels":  # nobody need have reviewed these
            for path in binding_files(kernels):
                check_may_run(project, Candidate.read(path.with_name(KERNEL_FILE)))
        with held_device(device) as chosen:
            card = CardWatch(chosen)
            results = [
                _verify(project, name, chosen, kernels, report.lines)
                for name in project.workload_names(workload)
            ]
            card.sample()
        notes = [*card.notes(), *isolation_notes()]
        # The top-level keys are those of a wrong workload, else an unchecked one, else the least gain.
        worst = min(results, key=lambda result: ((1, 2, 0).index(_status(result)), result["speedup"] or 0))
        report.data = worst | {"workloads": results, "notes": notes}
        report.lines += notes
        report.status = _status(worst)


def _verify(
    project: "Project", name: str, device: "torch.device", kernels: Path, lines: list[str]
) -> dict[str, Any]:
    from autokernel_ci.judge.timing import Untimed
    from autokernel_ci.judge.whole_job.job_judge import open_job_judge
    from autokernel_ci.project.formatting import duration, interval
    from autokernel_ci.project.records import UNCHECKED
    from autokernel_ci.runtime.store import kernel_folders, merged_files
    from autokernel_ci.sandbox.errors import Rejected

    result: dict[str, Any] = {"workload": name, "correct": False, "speedup": None, "interval": None}
    if fault := _unreadable(kernels):
        lines.append(f"{name}: FAILED: {fault}")
        return result | {"reason": fault}
    log.info("%s: checking and timing the whole model", name)
    counts: list[str] = []
    folders = [
        *dict.fromkeys(f for path in merged_files(kernels) for f in kernel_folders(path) if f.is_dir())
    ]
    with open_job_judge(project, name, device, folders) as judge, judge.verifier() as verifier:
        base = verifier.add("original", [])
        try:
            side = verifier.add("bound", merged_files(kernels))
            errors = side.comparison
            result |= {"hits": side.hits, "unused": side.unused}
            if errors.integers:
                result |= {"integer_outputs": errors.integers, "differing": errors.differing}
                counts = [f"  {errors.differing} of {errors.integers} tokens or other integer outputs differ"]
            if errors.fault:
                raise Rejected("FAIL", errors.fault)
            own = [hits for site, hits in side.hits.items() if site.startswith(f"{name}.")]
            if own and not any(own):
                raise Rejected("FAIL", "none of its kernels ran: their guards decline every call")
            speedup = verifier.speedup(base, side, TIMING_SECONDS)
        except Untimed as error:
            lines.append(f"{name}: {error}")
            is_busy = not (base.comparison.is_resized or errors.is_resized)
            result |= {"reason": str(error)} | ({"error": str(error)} if is_busy else {})
        except Rejected as error:
            is_doubt = str(error).startswith(UNCHECKED)
            lines += [f"{name}: {'' if is_doubt else 'FAILED: '}{error}", *counts]
            return result | {"reason": str(error)} | ({"error": str(error)} if is_doubt else {})
        else:
            before, after = duration(speedup.before_us), duration(speedup.after_us)
            lines.append(f"{name}: {interval(speedup)}, from {before} to {after} a step")
            result |= {"speedup": speedup.ratio, "interval": [speedup.low, speedup.high]}
            result |= {"before_us": speedup.before_us, "after_us": speedup.after_us}
    matched = (
        "with the original's choices fed back in, its floats match" if errors.is_forced else "outputs match"
    )
    lines += [
        f"  {matched}: off by {errors.error:.1e}, and the original by {errors.original_error:.1e}",
        *counts,
    ]
    lines += [f"  {site}: {'ran' if hits else 'NEVER RAN'}" for site, hits in side.hits.items()]
    lines += [f"  {site}: unused, as {reason}" for site, reason in side.unused.items()]
    lines += [] if side.hits or side.unused else [f"  there are no bindings under {kernels}"]
    return result | {"correct": True, "output_error": errors.error, "original_error": errors.original_error}


def _unreadable(kernels: Path) -> str:
    """Nothing tells which workload or device such a binding is for, so it fails them all."""
    from autokernel_ci.runtime.binding import read_binding
    from autokernel_ci.runtime.recipe import read_recipe
    from autokernel_ci.runtime.store import RECIPE_FILE, merged_files

    for path in merged_files(kernels):
        try:
            (read_recipe if path.name == RECIPE_FILE else read_binding)(path)
        except (OSError, ValueError) as error:
            return f"{path} does not load: {error}"
    return ""


def _status(result: dict[str, Any]) -> int:
    return 2 if "error" in result else int(not result["correct"])
