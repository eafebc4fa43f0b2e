"""What a job installs. This package runs before any dependency is there, so it imports none."""

import re
from importlib.metadata import requires
from pathlib import Path

from autokernel_ci.runtime.pyproject import parse_pyproject

PACKAGE = "autokernel-ci"
TORCH_INDEX = "https://download.pytorch.org/whl"
# Only jobs that run a model or an agent import these.
HEAVY = frozenset({"anthropic", "apache-tvm-ffi", "nvidia-ml-py", "optuna", "scipy", "torch", "triton"})


def light() -> list[str]:
    """Nothing of the project's, since the jobs that can write to the repository install this."""
    return [line for line in _own() if name_of(line) not in HEAVY]


def full(folder: Path) -> list[str]:
    """The project itself is left out: workloads import it from the commit that is being measured."""
    document = parse_pyproject((folder / "pyproject.toml").read_bytes())
    workloads = document.get("tool", {}).get("autokernel", {}).get("workloads", {})
    theirs = document.get("project", {}).get("dependencies", [])
    ours = [line for line in theirs if name_of(line) == PACKAGE]
    lines = [*_own(), *(line for line in theirs if line not in ours)]
    if any("model" in entry for entry in workloads.values()) or any("[models]" in line for line in ours):
        lines += _own("models")
    return lines


def _own(extra: str = "") -> list[str]:
    lines = []
    for line in requires(PACKAGE) or []:
        found = re.search(r"""; *extra == ['"](.+)['"]$""", line)
        if (found[1] if found else "") == extra:
            lines.append(line[: found.start()] if found else line)
    return lines


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()
