"""`extract` and `bench`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autokernel_ci.cli.running import DeviceOption, JsonOption, Report, command
from autokernel_ci.project.config import load_project, project_if_configured
from autokernel_ci.project.formatting import duration, interval
from autokernel_ci.project.library import STARTER_FOLDERS, backends_for, starter_path
from autokernel_ci.runtime.errors import CannotRun

if TYPE_CHECKING:
    from autokernel_ci.judge.stages import Verdict


def extract(
    site: Annotated[str, typer.Argument(help="An id from `profile`.")],
    backend: Annotated[
        str | None, typer.Option(help="triton, cuda or cpu. Default: the device's first.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Default: a folder under .autokernel/extracted.")] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a site's starter kernel, reference and cases to a folder."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import find_problem, held_device
        from autokernel_ci.search.extract import problem_files, write_problem

        if backend is not None and backend not in STARTER_FOLDERS:
            raise CannotRun(f"--backend takes {', '.join(STARTER_FOLDERS)}, not {backend!r}")
        project = load_project(Path.cwd())
        with held_device(device) as chosen:
            problem = find_problem(project, site, chosen)
        backend = backend or backends_for(chosen.type)[0]
        folder = out or project.scratch("extracted", problem.id, backend)
        files = problem_files(problem, backend)
        edited = write_problem(folder, files)
        report.data = {
            "site": problem.id,
            "kernel": str(folder / "kernel.py"),
            "files": [str(folder / n) for n in files],
        }
        report.lines = [
            f"{'Kept your edited' if name in edited else 'Wrote'} {folder / name}" for name in files
        ]
        is_generated = problem.generated and problem.generated.items() <= files.items()
        if not (is_generated or starter_path(problem.family, backend, problem.needs_gradients)):
            report.lines.append(f"No {backend} starter suits this site, so kernel.py is plain PyTorch.")
        report.lines.append(f"Judge it with: autokernel-ci bench {folder / 'kernel.py'} --site {problem.id}")


def bench(
    file: Annotated[
        Path, typer.Argument(help="A kernel file, its C++ or CUDA source, or a merged kernel's folder.")
    ],
    site: Annotated[str | None, typer.Option(help="Judge it at this site of your model.")] = None,
    family: Annotated[str | None, typer.Option(help="Judge it against this family's reference.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="Replay the trials of an earlier verdict.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds that one build or one call may take.")
    ] = 60,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    backward: Annotated[
        bool, typer.Option("--backward", help="With --family: check the gradients too, and time both passes.")
    ] = False,
) -> None:
    """Check one kernel against the original, and time both."""
    with command(as_json) as report:
        from autokernel_ci.cli.context import find_problem, held_device
        from autokernel_ci.judge.candidate import Candidate
        from autokernel_ci.judge.policy import check_may_run, isolation_notes
        from autokernel_ci.judge.problem import family_problem
        from autokernel_ci.judge.site_judge import open_judge
        from autokernel_ci.measure.card import CardWatch

        if (site is None) == (family is None):
            raise CannotRun("give either --site or --family")
        if backward and site:
            raise CannotRun("--backward goes with --family; a site has one if its workload trains")
        candidate = Candidate.read(file)
        project = load_project(Path.cwd()) if site else project_if_configured(Path.cwd())
        if project is not None:
            check_may_run(project, candidate)
        with held_device(device) as chosen, tempfile.TemporaryDirectory(prefix="autokernel-") as scratch:
            problem = (
                find_problem(project, site, chosen)
                if project and site
                else family_problem(family or "", chosen, backward)
            )
            card = CardWatch(chosen)
            with open_judge(problem, Path(scratch), project.visible() if project else (), timeout) as judge:
                verdict = judge.judge(candidate, seed=seed)
            card.sample()
        _describe(
            verdict, candidate.backend, problem.roofline.floor_us, [*card.notes(), *isolation_notes()], report
        )


def _describe(verdict: "Verdict", backend: str, floor_us: float, notes: list[str], report: Report) -> None:
    speedup = verdict.speedup
    report.status = int(verdict.correctness != "PASS")
    report.data = {
        "correctness": verdict.correctness,
        "reason": verdict.reason,
        "speedup": speedup and speedup.ratio,
        "interval": speedup and [speedup.low, speedup.high],
        "latency_us": speedup and speedup.after_us,
        "original_us": speedup and speedup.before_us,
        "pct_peak": speedup and 100 * floor_us / speedup.after_us,
        "peak_vram_mb": verdict.peak_mb,
        "backend": backend,
        "declined": verdict.declined,
        "seed": verdict.seed,
        "seconds": verdict.seconds,
        "notes": notes,
    }
    report.lines = [f"{verdict.correctness} ({backend}, seed {verdict.seed}): {verdict.reason}"]
    if speedup:
        report.lines.append(
            f"{interval(speedup)}: {duration(speedup.after_us)} against the original's "
            f"{duration(speedup.before_us)}, {floor_us / speedup.after_us:.0%} of the device's ceiling"
        )
    report.lines += [*(f"declined: {trial}" for trial in verdict.declined[:5]), *notes]
