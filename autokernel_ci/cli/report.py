"""`report`."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from autokernel_ci.cli.running import JsonOption, command
from autokernel_ci.project.config import load_project
from autokernel_ci.project.formatting import count
from autokernel_ci.project.git import Repository
from autokernel_ci.project.stored import write_whole
from autokernel_ci.reporting.night import night_summary
from autokernel_ci.runtime.errors import CannotRun

ONE_NIGHT = timedelta(hours=20)  # devices whose last nights began this close together had the same night


def report(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where index.html goes. Default: .autokernel/dashboard."),
    ] = None,
    summary: Annotated[
        bool, typer.Option("--summary", help="Print the last night's Markdown summary.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Draw the dashboard of past nights: one HTML file, fit for GitHub Pages."""
    with command(as_json) as result:
        from autokernel_ci.github.data_branch import BRANCH, DataBranch
        from autokernel_ci.reporting.dashboard.page import GENERATOR, dashboard_page

        project = load_project(Path.cwd())
        history = DataBranch(Repository.open(project.folder), project).history()
        nights = history.nights
        page = (out or project.scratch("dashboard")).absolute() / "index.html"
        _write(page, dashboard_page(project.folder.name, nights, history.experiments), GENERATOR)

        latest = {night.device: night for night in nights}
        result.data = {"dashboard": str(page), "nights": len(nights), "devices": sorted(latest)}
        if summary:
            last = [night for night in latest.values() if nights[-1].started - night.started < ONE_NIGHT]
            result.data["summary"] = text = night_summary(last)
            result.lines = [text.rstrip()]
        elif nights:
            result.lines = [f"{count(len(nights), 'night')} on {count(len(latest), 'device')}: {page}"]
        else:
            result.lines = [
                f"No night is on {BRANCH} yet. Run `autokernel-ci nightly`, or fetch that branch.",
                f"Wrote {page}",
            ]


def _write(page: Path, text: str, mark: str) -> None:
    """In one step, and never over a page of the user's own, which lacks `mark`."""
    try:
        if page.exists():
            with page.open("rb") as old:
                if mark.encode() not in old.read(1024):
                    raise CannotRun(f"{page} is not a dashboard, so it is left alone; choose another --out")
        write_whole(page, text.encode())
    except OSError as error:
        raise CannotRun(f"cannot write {page}: {error.strerror}") from error
