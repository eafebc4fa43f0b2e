"""What `init` writes. All of it is worked out first, so that a refusal leaves nothing half done."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autokernel_ci.project.config import project_if_configured
from autokernel_ci.project.git import top_of
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.pyproject import parse_pyproject
from autokernel_ci.setup.config_file import with_workload
from autokernel_ci.setup.installed import find_workflows, project_folder
from autokernel_ci.setup.workflows import ACTION, GATE, NIGHTLY, WorkflowSettings, render

_WORKLOAD_NAMES = ("workloads.py", "autokernel_workloads.py")
_HEADER = '"""What autokernel-ci makes faster, and guards. Put your own model and inputs here."""\n'
_EXAMPLES_NOTE = """\
# Examples of whole jobs follow. To use one, name it as the `factory` in pyproject.toml; `finetune` also needs
# step = "train" there. Delete the others.
"""


@dataclass(frozen=True)
class Change:
    path: Path
    action: Literal["created", "extended", "unchanged", "kept"]  # "kept" differs from what init would write
    content: bytes = b""


def repository_top(folder: Path) -> Path:
    """`folder` itself, if it is in no repository yet. Unlike a night, this needs no commit."""
    return (top_of(folder) if shutil.which("git") else None) or folder


def plan_changes(top: Path, settings: WorkflowSettings) -> list[Change]:
    changes = _config(top / settings.folder)
    found = find_workflows(top)
    for template, name in ("nightly", NIGHTLY), ("gate", GATE), ("action", ACTION):
        path, content = found.get(template, top / name), render(template, settings).encode()
        if template in found and (other := project_folder(path)) not in (None, settings.folder):
            raise CannotRun(
                f"{path.relative_to(top)} already serves the project in {top / str(other)}. "
                "A repository has one, so add your workloads to its pyproject.toml"
            )
        if not os.path.lexists(path):
            changes.append(Change(path, "created", content))
        else:
            same = path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == content
            changes.append(Change(path, "unchanged" if same else "kept"))
    return changes


def write_changes(changes: list[Change]) -> None:
    """All or nothing. The one file that is edited goes last, and in one step."""
    created: list[Path] = []
    path = Path()
    try:
        for change in changes:
            if change.action == "created":
                (path := change.path).parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    created.append(path)
                    file.write(change.content)
        for change in changes:
            if change.action == "extended":
                path = change.path.resolve()
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as new:
                    created.append(Path(new.name))
                    new.write(change.content)
                shutil.copymode(path, new.name)
                os.replace(new.name, path)
    except OSError as error:
        for made in created:
            with suppress(OSError):
                made.unlink()
        raise CannotRun(f"could not write {path}: {error.strerror}. No file was changed") from error


def lists_dependencies(folder: Path) -> bool:
    """Whether they are where the action looks for them."""
    project = parse_pyproject((folder / "pyproject.toml").read_bytes()).get("project")
    return (isinstance(project, dict) and "dependencies" in project) or (
        folder / "requirements.txt"
    ).is_file()


def _config(folder: Path) -> list[Change]:
    pyproject = folder / "pyproject.toml"
    project = project_if_configured(folder)
    if project and project.config.workloads:
        return [Change(pyproject, "unchanged")]
    template = (LIBRARY / "reference/models/template.py").read_text(encoding="utf-8")
    own = re.sub(r'(?s)\A""".*?"""\n', _HEADER, template)
    examples = (Path(__file__).with_name("templates") / "job_examples.txt").read_text(encoding="utf-8")
    content = f"{own}\n\n{_EXAMPLES_NOTE}\n\n{examples}".encode()
    workload = _workload_file(folder, content)
    before = pyproject.read_bytes() if pyproject.is_file() else None
    after = with_workload(before or b"", f"{workload.path.name}:workload")
    return [Change(pyproject, "created" if before is None else "extended", after), workload]


def _workload_file(folder: Path, content: bytes) -> Change:
    """A file of the user's, or a package of the same name, is not ours to use."""
    for path in (folder / name for name in _WORKLOAD_NAMES):
        if path.is_file() and path.read_bytes() == content:
            return Change(path, "unchanged")
        if not any(map(os.path.lexists, (path, path.with_suffix(""), folder / "src" / path.stem))):
            return Change(path, "created", content)
    raise CannotRun(
        f"{' and '.join(_WORKLOAD_NAMES)} both exist. Name your function in pyproject.toml, as "
        'factory = "FILE.py:NAME" under [tool.autokernel.workloads.main], and run init again'
    )
