"""Checks, for `doctor`, the environment that the workflows' GPU jobs will have. It downloads nothing."""

import ast
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from autokernel_ci.project.accesses import files_by_module
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import Gpus, build_for, check_torch_of, find_gpus
from autokernel_ci.setup.installed import Advice, JobSettings
from autokernel_ci.setup.requirements import PACKAGE, full, name_of
from autokernel_ci.setup.requirements.files import read_requirements


def check_environment(folder: Path, job: JobSettings) -> str:
    """Call it once the workloads have been imported. It takes this machine's GPU for the runner's."""
    gpus = find_gpus() if job.device == "cuda" else None
    if job.python:
        return _ready_environment(job.python, gpus)
    listed, build = read_requirements(folder / "requirements.txt"), gpus and build_for(gpus)
    python = job.python_version or platform.python_version()
    wanted = list(_parsed([*full(folder), *job.requirements, *listed.required], python))
    limits = [*wanted, *_parsed([*listed.constraints, *([build.releases] if build else [])], python)]
    ranges = _ranges(limits, {name_of(one.name) for one in wanted})
    problems = [*_differences(ranges), *_unlisted(folder, wanted)]
    if not f"{platform.python_version()}.".startswith(f"{python}."):
        problems.append(f"they use Python {python}, and this is {platform.python_version()}")
    if problems:
        raise Advice(f"the checks above may not hold in the workflows: {'; '.join(problems)}")
    which = f"the {build.tag} build" if build else "the build that pip finds"
    return f"a new one, with Python {python} and the newest torch{ranges['torch']}, in {which}"


def _ready_environment(python: str, gpus: Gpus | None) -> str:
    if not os.access(python, os.X_OK):
        raise Advice(f"AUTOKERNEL_PYTHON is {python}, which is not here. Run doctor with it on a GPU runner")
    if not os.access(command := Path(python).with_name(PACKAGE), os.X_OK):
        raise CannotRun(f"AUTOKERNEL_PYTHON is {python}, which lacks {PACKAGE}. Install it there")
    version = check_torch_of(python, gpus)
    if Path(python).parent.resolve() != Path(sys.executable).parent.resolve():
        raise Advice(
            f"AUTOKERNEL_PYTHON is another environment, with torch {version}. Run `{command} doctor`"
        )
    return f"this one, through AUTOKERNEL_PYTHON, with torch {version}"


def _parsed(lines: Iterable[str], python: str) -> Iterator[Requirement]:
    """Those that hold on a Linux runner. pip has the last word on lines that are no plain requirement."""
    runner = {"sys_platform": "linux", "platform_system": "Linux"}
    runner["python_version"] = ".".join(python.split(".")[:2])
    for line in lines:
        with suppress(InvalidRequirement):
            if (found := Requirement(line)).marker is None or found.marker.evaluate(runner):
                yield found


def _ranges(requirements: Sequence[Requirement], names: set[str]) -> dict[str, SpecifierSet]:
    """What all the lines together allow of each package. Raises CannotRun where that is nothing."""
    ranges = {}
    for name in sorted(names):
        own = [one for one in requirements if name_of(one.name) == name]
        ranges[name] = SpecifierSet(",".join(str(one.specifier) for one in own))
        if not _is_satisfiable(ranges[name]):
            lines = " and ".join(f"{name}{one.specifier}" for one in own if one.specifier)
            raise CannotRun(f"the install will stop, since {lines} conflict. Change the project's pin")
    return ranges


def _is_satisfiable(allowed: SpecifierSet) -> bool:
    """A range that holds any version holds 0, one of its bounds, or a version just above one."""
    try:
        bounds = [Version(one.version.removesuffix(".*")) for one in allowed]
    except InvalidVersion:
        return True
    above = (Version(f"{bound.base_version}.0.0.1") for bound in bounds)
    return any(allowed.contains(version, prereleases=True) for version in (Version("0"), *bounds, *above))


def _differences(ranges: dict[str, SpecifierSet]) -> Iterator[str]:
    for name, allowed in ranges.items():
        with suppress(metadata.PackageNotFoundError):
            if not allowed.contains(here := metadata.version(name), prereleases=True):
                yield f"they install {name}{allowed}, and this environment has {here}"


def _unlisted(folder: Path, wanted: Sequence[Requirement]) -> Iterator[str]:
    """Packages that the project's loaded modules import, and that nothing would install."""
    providers, coming = metadata.packages_distributions(), _with_dependencies(wanted)
    files = {module: Path(file) for module, file in files_by_module().items() if file.endswith(".py")}
    own = {
        module: path
        for module, path in files.items()
        if path.is_relative_to(folder) and "site-packages" not in path.parts
    }
    for module in sorted(_imported_names(own.values()) - own.keys()):
        names = {name_of(name) for name in providers.get(module, ())}
        if names and not names & coming:
            yield f"the project imports {module}, so add {min(names)} to its requirements"


def _with_dependencies(wanted: Sequence[Requirement]) -> set[str]:
    seen, waiting = {(PACKAGE, "")}, list(wanted)
    while waiting:
        one = waiting.pop()
        for name, extra in {(name_of(one.name), extra) for extra in ("", *one.extras)} - seen:
            seen.add((name, extra))
            with suppress(metadata.PackageNotFoundError, InvalidRequirement):
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


def _imported_names(files: Iterable[Path]) -> set[str]:
    """Only at the top level of a file: an import inside `try` or a function may be optional."""
    names = []
    for node in (node for file in files for node in ast.parse(file.read_bytes()).body):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}
