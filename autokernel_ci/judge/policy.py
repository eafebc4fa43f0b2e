"""Whether code that we did not ship may run on a machine that cannot isolate it."""

import hashlib
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Config
from autokernel_ci.project.library import LIBRARY, PLAIN_FOLDER, STARTER_FOLDERS
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import isolation

# Users have merged copies of earlier starters. To change a released one, first add its `sha256sum` line.
_RELEASED = Path(__file__).with_name("released_starters.sha256")


def check_may_run(config: Config, candidate: Candidate | None = None) -> None:
    """With no candidate, this asks about code that is yet to be written."""
    if _must_refuse(config) and (candidate is None or not is_shipped(candidate)):
        raise CannotRun(f"only the shipped starters may run without a sandbox. {_ways_out()}.")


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
    folders = (*STARTER_FOLDERS.values(), PLAIN_FOLDER)
    starters = (path for folder in folders for path in (LIBRARY / folder).glob("*.py"))
    digests = {hashlib.sha256(content).hexdigest() for content in candidate.files.values()}
    if digests and digests <= set(_RELEASED.read_text().split()):
        return True
    return any(Candidate.read(path).files == candidate.files for path in starters)


def isolation_notes() -> list[str]:
    return [f"Kernels ran with no sandbox. {isolation().problem}"] if isolation().method == "none" else []
