"""Reads the version ranges out of pip's requirements files."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from autokernel_ci.runtime.text import decode

_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[ =]*(.+)")
_NAMED = re.compile(r"(?P<name>\w[\w.-]*)\s*(\[[^]]*\])?\s*(?P<rest>([<>=!~(;].*)?)")
_ARCHIVE = re.compile(r"\.(whl|zip|tar\.gz)$")


@dataclass
class ListedRequirements:
    """Lines that name a package, without their options. Those that give a URL or a path are left out."""

    required: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    complete: bool = True  # False if it includes a file that only pip can read, such as one at a URL


def read_requirements(path: Path) -> ListedRequirements:
    """Follows `-r` and `-c`. Empty if there is no such file."""
    listed = ListedRequirements()
    if path.is_file():
        _read(path, listed.required, listed, set())
    return listed


def _read(path: Path, into: list[str], listed: ListedRequirements, parents: set[Path]) -> None:
    if not path.is_file() or path.resolve() in parents:
        listed.complete = False
        return
    text = re.sub(r"(^|\s)#.*", "", decode(path.read_bytes()).replace("\r\n", "\n"))
    for line in map(str.strip, text.replace("\\\n", " ").splitlines()):
        if include := _INCLUDE.fullmatch(line):
            target = listed.constraints if include[1] in ("-c", "--constraint") else listed.required
            _read(path.parent / include[2].strip("'\""), target, listed, {*parents, path.resolve()})
        elif as_constraint(line := re.split(r"\s--", line)[0].strip()):
            into.append(line)


def as_constraint(line: str) -> str:
    """Without its extras, which pip refuses in a constraint. Empty unless the line names a package."""
    found = _NAMED.fullmatch(line.strip())
    return f"{found['name']}{found['rest']}" if found and not _ARCHIVE.search(found["name"]) else ""
