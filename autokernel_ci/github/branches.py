"""The branch for a recipe, a kernel or a bundle: one commit, with the files that run and their reports."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.project.bundles import check_bundle
from autokernel_ci.project.formatting import duration, times
from autokernel_ci.project.git import Repository
from autokernel_ci.project.recipe_check import checked_recipe
from autokernel_ci.project.records import Improvement, JobGain, RecipeImprovement
from autokernel_ci.project.results import parse_results
from autokernel_ci.project.stored import parse_record
from autokernel_ci.reporting.documents import pull_request_text, report_files
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.recipe import SUFFIX, recipe_site
from autokernel_ci.runtime.store import RECIPE_FILE, stored_files

PREFIX = "autokernel/"
NAME = re.compile(rf"{PREFIX}[\w-][\w.-]*/[\w-][\w.-]*")  # device, then site
KINDS = ("kernels", "reports")  # each has a folder for every site


@dataclass(frozen=True)
class Branch:
    name: str
    members: Sequence[JobGain]
    report: Path  # a copy of the first member's


def branch_name(device: str, site: str) -> str:
    return f"{PREFIX}{device}/{site}"


def create_branch(
    repository: Repository, root: Path, base: str, members: Sequence[JobGain], out: Path
) -> Branch:
    """Commits a recipe, one kernel or a whole bundle on `base`.

    Each report is copied to `out/<site>/`, with the pull request's text beside it.
    """
    check_bundle(members)
    for member in members:
        checked_recipe(member)
    first, (title, body) = members[0], pull_request_text(members, None)
    files: dict[str, bytes] = {}
    folders: list[str] = []
    for member in members:
        own = branch_name(member.device, member.site)
        kernels, reports = (folder_of(repository, root, kind, own) for kind in KINDS)
        report = report_files(member)
        text = {"pull_request.md": f"# {title}\n\n{body}".encode()}
        # Written before the commit, so that the figures survive a branch that cannot be moved.
        (out / member.site).mkdir(parents=True, exist_ok=True)
        for file, content in (report | text).items():
            (out / member.site / file).write_bytes(content)
        if isinstance(member, Improvement):
            files |= _kernel_files(repository, root, member)
        files |= {f"{reports}/{file}": content for file, content in report.items()}
        folders += [kernels, reports]
    if first.recipe and (first.carries_recipe or isinstance(first, RecipeImprovement)):
        files[_recipe_file(repository, root, first.device, first.workload)] = first.recipe.text.encode()
    step = first.over_today
    message = (
        f"{title}\n\nOne step went from {duration(step.before_us)} to {duration(step.after_us)} "
        f"(99% interval: {times(step.low)} to {times(step.high)}).\n"
    )
    name = branch_name(first.device, first.site)
    repository.commit_files(name, base, files, message, replace=folders)
    return Branch(name, members, out / first.site / "report.md")


def _kernel_files(repository: Repository, root: Path, member: Improvement) -> dict[str, bytes]:
    try:
        stored = stored_files(f"{member.device}/{member.site}", member.files)
    except ValueError as error:
        raise CannotRun(f"the binding for {member.site} cannot be stored: {error}") from error
    return {str(repository.relative(root) / "kernels" / path): content for path, content in stored.items()}


def _recipe_file(repository: Repository, root: Path, device: str, workload: str) -> str:
    branch = branch_name(device, recipe_site(workload))
    return f"{folder_of(repository, root, 'kernels', branch)}/{RECIPE_FILE}"


def read_recipe_text(
    repository: Repository, root: Path, commit: str, device: str, workload: str
) -> str | None:
    """The workload's `recipe.json` in `commit`, if it has one. The text has not been checked."""
    content = repository.read_file(commit, _recipe_file(repository, root, device, workload))
    return None if content is None else content.decode(errors="replace")


def folder_of(repository: Repository, root: Path, kind: str, branch: str) -> str:
    """The folder of the site that names `branch`, under `kernels` or `reports`, as git names it."""
    if not NAME.fullmatch(branch):
        raise CannotRun(f"{branch!r} is not a branch name of the form {PREFIX}<device>/<site>")
    return str(repository.relative(root) / kind / branch.removeprefix(PREFIX))


def read_report(repository: Repository, commit: str, folder: str) -> JobGain:
    def read(name: str) -> bytes:
        content = repository.read_file(commit, f"{folder}/{name}")
        if content is None:
            raise CannotRun(f"{folder}/{name} is not on the branch; was it made with another root?")
        return content

    record = read("improvement.json"), f"{folder}/improvement.json"
    if folder.endswith(SUFFIX):
        return parse_record(RecipeImprovement, *record)
    improvement = parse_record(Improvement, *record)
    experiments = parse_results(read("results.tsv"), f"{folder}/results.tsv")
    return improvement.model_copy(update={"experiments": experiments})
