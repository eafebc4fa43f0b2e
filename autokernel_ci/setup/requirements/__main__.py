"""Installs what a job needs: `python -m autokernel_ci.setup.requirements full|light [MORE]`.

The action runs this in the project's folder, in a new environment that holds only this package.
DEVICE=cpu leaves the GPU out of account, and TORCH_INDEX names a mirror of PyTorch's index.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import build_for, check_torch_of, find_gpus
from autokernel_ci.setup.requirements import PACKAGE, TORCH_INDEX, full, light, name_of
from autokernel_ci.setup.requirements.files import ListedRequirements, as_constraint, read_requirements

THEIRS = Path("requirements.txt")


class Conflict(CannotRun):
    """No set of versions meets all the requirements."""


def install_full(more: Sequence[str]) -> None:
    try:
        wanted, listed = [*full(Path.cwd()), *more], read_requirements(THEIRS)
    except (OSError, ValueError) as error:
        raise CannotRun(f"cannot read the project's pyproject.toml or {THEIRS}: {error}") from error
    gpus = None if os.environ.get("DEVICE") == "cpu" else find_gpus()
    if gpus is None or (build := build_for(gpus)) is None:
        _install_both(wanted, listed, [])
        return
    # pip prefers 2.13.0+cu126 to PyPI's 2.13.0, and a pin of 2.13.0 admits both.
    index = f"{(os.environ.get('TORCH_INDEX') or TORCH_INDEX).rstrip('/')}/{build.tag}"
    try:
        _install_both([*wanted, build.releases], listed, ["--extra-index-url", index])
    except Conflict as error:
        limit = f"With NVIDIA driver {gpus.driver}, this GPU needs the {build.tag} build of {build.releases}"
        raise CannotRun(f"{error}. {limit}") from None
    check_torch_of(sys.executable, gpus)


def _install_both(wanted: Sequence[str], listed: ListedRequirements, options: Sequence[str]) -> None:
    """requirements.txt goes in alone, since it may have hashes or an index of its own.

    Each of the two steps is held to the other's versions, so neither can replace what the other asks for.
    """
    if THEIRS.is_file():
        _pip([], list(filter(None, map(as_constraint, wanted))), *options, "--requirement", str(THEIRS))
    # What came from a URL or a path has no line that gives its version.
    exact = [
        f"{found.name}=={found.version}"
        for found in distributions()
        if found.read_text("direct_url.json") or not listed.complete
    ]
    theirs = [line for line in (*listed.required, *exact) if name_of(line) != PACKAGE]
    _pip([*wanted, *theirs], listed.constraints, *options)


def _pip(required: Sequence[str], constraints: Sequence[str], *options: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-m", "pip", "install", "--progress-bar=off", "--no-warn-conflicts"]
        for flag, lines in ("requirement", required), ("constraint", constraints):
            Path(folder, flag).write_text("\n".join(lines), encoding="utf-8")
            command += [f"--{flag}", f"{folder}/{flag}"]
        done = subprocess.run(
            [*command, *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    print(done.stdout, file=sys.stderr)
    if conflict := done.returncode and re.search(r"conflict is caused by:\n((?: +\S.*\n)+)", done.stdout):
        sides = re.sub(r"The user requested (\(constraint\) )?", "", conflict[1]).splitlines()
        raise Conflict(
            f"these requirements conflict: {'; '.join(dict.fromkeys(map(str.strip, sides)))}. "
            "No pin is ever replaced, so change the project's pin to one that the others allow"
        )
    if done.returncode:
        errors = re.findall(r"^ERROR: (.+)", done.stdout, re.MULTILINE)
        raise CannotRun(f"pip failed: {errors[-1] if errors else 'see its output above'}")


if __name__ == "__main__":
    try:
        if sys.argv[1] == "light":
            _pip(light(), [])
        else:
            install_full("\n".join(sys.argv[2:]).splitlines())
    except CannotRun as failure:
        print("::error::" + str(failure).replace("%", "%25").replace("\n", "%0A"), file=sys.stderr)
        sys.exit(2)
