"""Whether code that we did not ship may run on a machine that cannot isolate it."""

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.sandbox import isolation
from autokernel_ci.project.config import Config
from autokernel_ci.project.library import LIBRARY, STARTER_FOLDERS
from autokernel_ci.runtime.errors import CannotRun


def check_may_run(config: Config, candidate: Candidate | None = None) -> None:
    """With no candidate, this asks about code that is yet to be written."""
    if not config.require_isolation or isolation().method != "none":
        return
    starters = (path for folder in STARTER_FOLDERS.values() for path in (LIBRARY / folder).glob("*.py"))
    if candidate is None or all(Candidate.read(path).files != candidate.files for path in starters):
        raise CannotRun(
            f"only the shipped starters may run without a sandbox. {isolation().problem} "
            "Or set require-isolation = false in [tool.autokernel]."
        )


def isolation_notes() -> list[str]:
    return [f"Kernels ran with no sandbox. {isolation().problem}"] if isolation().method == "none" else []
