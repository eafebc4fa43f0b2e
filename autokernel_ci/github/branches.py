"""One branch for each improvement: a single commit that touches its own two folders, and adds its sources."""

import re
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.project.formatting import duration, times
from autokernel_ci.project.git import Repository
from autokernel_ci.project.records import Improvement
from autokernel_ci.project.results import parse_results
from autokernel_ci.project.stored import parse_record
from autokernel_ci.reporting import pull_request_text, report_files
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.store import stored_files

PREFIX = "autokernel/"
NAME = re.compile(rf"{PREFIX}[\w-][\w.-]*/[\w-][\w.-]*")  # device, then site


@dataclass(frozen=True)
class Branch:
    name: str
    report: Path


def create_branch(
    repository: Repository, root: Path, base: str, improvement: Improvement, out: Path
) -> Branch:
    """Commit a kernel and its report on `base`, and copy the report and the PR's text to `out`."""
    name = f"{PREFIX}{improvement.device}/{improvement.site}"
    kernels, reports = (folder_of(repository, root, kind, name) for kind in ("kernels", "reports"))
    report = report_files(improvement)
    title, body = pull_request_text(improvement, None)

    # Written first, so that the figures survive a branch that cannot be moved.
    out.mkdir(parents=True, exist_ok=True)
    for file, content in {**report, "pull_request.md": f"# {title}\n\n{body}".encode()}.items():
        (out / file).write_bytes(content)

    try:
        stored = stored_files(name.removeprefix(PREFIX), improvement.files)
    except ValueError as error:
        raise CannotRun(f"the binding for {improvement.site} cannot be stored: {error}") from error
    files = {str(repository.relative(root) / "kernels" / path): content for path, content in stored.items()}
    files |= {f"{reports}/{file}": content for file, content in report.items()}
    step = improvement.model_speedup
    message = (
        f"{title}\n\nOne step went from {duration(step.before_us)} to {duration(step.after_us)} "
        f"(99% interval: {times(step.low)} to {times(step.high)}).\n"
    )
    repository.commit_files(name, base, files, message, replace=(kernels, reports))
    return Branch(name, out / "report.md")


def folder_of(repository: Repository, root: Path, kind: str, branch: str) -> str:
    """A branch's own folder under `kernels` or `reports`, from the top of the work tree."""
    if not NAME.fullmatch(branch):
        raise CannotRun(f"{branch!r} is not a branch name of the form {PREFIX}<device>/<site>")
    return str(repository.relative(root) / kind / branch.removeprefix(PREFIX))


def read_report(repository: Repository, commit: str, folder: str) -> Improvement:
    def read(name: str) -> bytes:
        content = repository.read_file(commit, f"{folder}/{name}")
        if content is None:
            raise CannotRun(f"{folder}/{name} is not on the branch; was it made with another root?")
        return content

    improvement = parse_record(Improvement, read("improvement.json"), f"{folder}/improvement.json")
    experiments = parse_results(read("results.tsv"), f"{folder}/results.tsv")
    return improvement.model_copy(update={"experiments": experiments})
