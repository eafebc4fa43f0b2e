"""Whether code that we did not ship may run on a machine that cannot isolate it."""

import shutil
from contextlib import suppress
from pathlib import Path

from autokernel_ci.fusion.provenance import was_generated
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.library import LIBRARY, PLAIN_FOLDER, STARTER_FOLDERS
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.store import binding_files
from autokernel_ci.sandbox.process import isolation


def check_may_run(project: Project, candidate: Candidate) -> None:
    """A kernel that the user has merged is their own code, and needs no sandbox."""
    if _must_refuse(project.config) and not (is_shipped(candidate) or _is_merged(project, candidate)):
        check_may_run_new_code(project.config)


def check_may_run_new_code(config: Config) -> None:
    if _must_refuse(config):
        raise CannotRun(
            f"only the shipped starters and merged kernels may run without a sandbox. {_ways_out()}."
        )


def drop_refused(project: Project, journal: Path) -> None:
    """Deletes the kernels that a site's journal has kept, and that may not run here."""
    for kept in journal.glob("kept/*"):
        try:
            check_may_run(project, Candidate.read(kept))
        except CannotRun:
            shutil.rmtree(kept, ignore_errors=True)


def check_may_gate(trusted: Config, head: Config) -> None:
    """A change can turn `require-isolation` on for itself, but not off."""
    if _must_refuse(trusted) or _must_refuse(head):
        raise CannotRun(
            f"the gate does not run a change's code without a sandbox. {_ways_out()}, and merge that first: "
            "the gate also reads it from the base commit."
        )


def _must_refuse(config: Config) -> bool:
    return config.require_isolation and isolation().method == "none"


def _ways_out() -> str:
    return f"{isolation().problem} Or set require-isolation = false in [tool.autokernel]"


def is_shipped(candidate: Candidate) -> bool:
    """A starter, or a kernel that we have generated."""
    folders = (*STARTER_FOLDERS.values(), PLAIN_FOLDER)
    starters = (path for folder in folders for path in (LIBRARY / folder).glob("*.py"))
    return was_generated(candidate.files) or any(
        Candidate.read(path).files == candidate.files for path in starters
    )


def _is_merged(project: Project, candidate: Candidate) -> bool:
    for binding_file in binding_files(project.root / "kernels"):
        with suppress(CannotRun):
            if Candidate.read(binding_file.parent).files == candidate.files:
                return True
    return False


def isolation_notes() -> list[str]:
    return [f"Kernels ran with no sandbox. {isolation().problem}"] if isolation().method == "none" else []
