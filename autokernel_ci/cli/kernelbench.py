"""`kernelbench eval`, `run` and `score`."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import AgentOption, DeviceOption, JsonOption, command, deadline_after
from autokernel_ci.interop.kernelbench.results import ProtocolResult, read_results
from autokernel_ci.interop.kernelbench.scores import THRESHOLDS, scores
from autokernel_ci.interop.kernelbench.tasks import find_tasks, gather_tasks, read_source, shard_of
from autokernel_ci.project.config import Config, Project, project_if_configured
from autokernel_ci.project.formatting import times
from autokernel_ci.runtime.errors import CannotRun

app = typer.Typer(help="Judge, optimise and score KernelBench problems.", no_args_is_help=True)
RESULTS = Path(".autokernel", "kernelbench", "results")
SourceOption = Annotated[
    Path | None, typer.Option(help="A checkout of KernelBench. Default: the Hugging Face data set.")
]


@app.command("eval")
def evaluate_solution(
    problem: Annotated[str, typer.Argument(help="A problem's file, or its level and number, as in 1/23.")],
    solution: Annotated[Path, typer.Argument(help="A file that defines ModelNew.")],
    source: SourceOption = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds that one build or one call may take.")
    ] = 600,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Judge one solution, by KernelBench's protocol and by our judge."""
    with command(as_json) as report:
        code, (task, *others) = read_source(solution, "solution"), find_tasks(problem, source)
        if others:
            raise CannotRun(f"eval takes one problem, such as {task.level}/{task.number}, not a level")

        from autokernel_ci.cli.context import held_device
        from autokernel_ci.interop.kernelbench.evaluate import evaluate, load_task
        from autokernel_ci.judge.policy import check_may_run_new_code, isolation_notes
        from autokernel_ci.measure.card import CardWatch

        project = project_if_configured(Path.cwd())
        check_may_run_new_code(project.config if project else Config.model_validate({}))
        with (
            held_device(device) as chosen,
            tempfile.TemporaryDirectory(prefix="autokernel-") as scratch,
            load_task(task, Path(scratch), project.visible() if project else ()) as ready,
        ):
            card = CardWatch(chosen)
            found = evaluate(ready, code, chosen, against_compile=False, patience=timeout)
            card.sample()
        ours, untimed = found.strict, {"speedup_vs_compile"}
        notes = [*([found.note] if ours and found.note else []), *card.notes(), *isolation_notes()]
        report.data = {
            "problem": task.label,
            **(ours.model_dump(exclude=untimed) if ours else {"correctness": None, "speedup": None}),
            "kernelbench": found.kernelbench.model_dump(exclude=untimed),
            "own_kernel": found.own_kernel,
            "notes": notes,
        }
        report.lines = [f"KernelBench's protocol: {_short(found.kernelbench)}: {found.kernelbench.reason}"]
        if ours and found.kernelbench.correctness == "PASS":
            report.lines.append(f"Our judge: {_short(ours)}: {ours.reason}")
        report.lines += ["It launches no kernel of its own."] * (found.own_kernel is False) + notes
        if ours is None:
            raise CannotRun(f"{task.label}: {found.note}")
        report.status = int(ours.correctness != "PASS")


@app.command()
def run(
    problems: Annotated[list[str], typer.Argument(help="Levels such as 1, problems such as 1/23, or files.")],
    source: SourceOption = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="The agent's time at each problem. Default: the config's site-minutes."),
    ] = None,
    agent: AgentOption = None,
    shard: Annotated[str, typer.Option(help="I/N: take every Nth problem, from the Ith.")] = "1/1",
    out: Annotated[Path, typer.Option(help="The folder of results and solutions.")] = RESULTS,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Optimise problems, and store a result for each. Those that are done are not run again."""
    with command(as_json) as report:
        tasks = shard_of(gather_tasks(problems, source), shard)
        try:  # now, and not after the first turn has been paid for
            out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            raise CannotRun(
                f"--out takes a folder that can be written to, and {out} is none: {error}"
            ) from error

        from autokernel_ci.cli.context import held_device
        from autokernel_ci.interop.kernelbench.runner import TaskRunner
        from autokernel_ci.interop.kernelbench.solve import briefed_agent
        from autokernel_ci.judge.policy import isolation_notes

        configured = project_if_configured(Path.cwd())
        project = configured or Project(Path.cwd().resolve(), Config.model_validate({}))
        minutes = project.config.site_minutes if minutes is None else minutes
        deadline_after(minutes)
        chosen_agent, visible = briefed_agent(project, agent), configured.visible() if configured else []
        with held_device(device) as chosen:
            runner = TaskRunner(project, visible, chosen_agent, chosen, minutes, out)
            results = [runner.run(task) for task in tasks]
        report.data = {
            "results": [result.model_dump(mode="json") for result in results],
            "out": str(out),
            "notes": isolation_notes(),
        }
        rows = [
            [task.label, r.family or "", r.status, _short(r.kernelbench), _short(r.strict), r.note[:120]]
            for task, r in zip(tasks, results, strict=True)
        ]
        report.table(["problem", "family", "status", "KernelBench", "ours", "note"], rows)
        report.lines += [f"Score them with: autokernel-ci kernelbench score {out}", *isolation_notes()]
        if results and all(result.status == "error" for result in results):
            raise CannotRun(results[0].note)


@app.command()
def score(
    folders: Annotated[list[Path] | None, typer.Argument(help=f"Of results. Default: {RESULTS}.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Give fast_p for each level, over all of its problems."""
    with command(as_json) as report:
        found = scores(read_results(folders or [RESULTS]))
        report.data = {"scores": list(map(asdict, found))}
        header = ["kernel", "protocol", "against", *(f"fast_{p:g}" for p in THRESHOLDS)]
        for one in found:
            counts = ", ".join(f"{count} {status}" for status, count in one.statuses.items() if count)
            report.lines += [""] * bool(report.lines) + [
                f"Level {one.level} on {one.device}, by {one.agent}: {one.problems} problems ({counts}). "
                f"Right solutions with no kernel of their own: {one.no_kernel}."
            ]
            kinds = {"own": one.fast_p} | ({"none": one.no_kernel_fast_p} if one.no_kernel else {})
            rows = [
                [kind, protocol, baseline, *("-" if s is None else f"{s:.0%}" for s in shares.values())]
                for kind, protocols in kinds.items()
                for protocol, baselines in protocols.items()
                for baseline, shares in baselines.items()
            ]
            report.table(header, rows, tuple(range(3, len(header))))
            report.lines += one.notes


def _short(finding: ProtocolResult | None) -> str:
    if finding is None:
        return ""
    return f"{finding.correctness}, {times(finding.speedup)}" if finding.speedup else finding.correctness
