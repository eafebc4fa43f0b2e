"""Says which hidden file an error in the sandbox is about, and how to show it."""

import logging
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from autokernel_ci.project.accesses import opened_data
from autokernel_ci.sandbox.environment import SECRET_NAME
from autokernel_ci.sandbox.mounts import SECRET_FILES, FileSystem
from autokernel_ci.sandbox.redaction import small_text

MAX_NAMED = 5
LIMITS = (
    "The sandbox has no network. Of the project it shows only the files that git tracks, the code that the "
    "workload imports, and the paths in `read-only`."
)
_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`\n]+)\1""")
_BARE_PATH = re.compile(r"[\w~@+./-]*[./][\w@+-]+")
_MODULE = re.compile(r"No module named '([\w.]+)'|cannot import name '(\w+)' from '([\w.]+)'")
_TRACEBACK_FILE = re.compile(r'File "(/[^"\n\0]+)"')
_ENTRY = re.compile(r"""(\w*)["']?[ \t]*[:=][ \t]*["']?([^\s"',]{8,})|^[ \t-]*([^\s:=]{8,}=*)[ \t]*$""", re.M)
# A number, a dtype, a path, or a model's name on a hub. A module may well hold these.
_SETTING = re.compile(r"[\d.e+-]+|(torch\.)?b?float\d+|[\w.~-]*(/[\w.-]+)+")
_warned: set[Path] = set()
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HiddenFiles:
    files: FileSystem
    folder: Path  # relative paths in errors and in the config start here

    def explain(self, error: str) -> str:
        """The error, with advice if it mentions a hidden file."""
        return f"{error}\n{self.advice(paths)}" if (paths := self.mentioned(error)) else error

    def explain_workload(self, error: str) -> str:
        """A factory can miss a file without naming it, as when it searches a folder."""
        unnamed = [path for path in self.opened() if path not in self.mentioned(error)]
        return "\n".join([error, *([self.advice(unnamed)] if unnamed else []), LIMITS])

    def warn(self) -> None:
        """A factory that can do without a file may build another model when it is missing."""
        if paths := [path for path in self.opened() if path not in _warned]:
            _warned.update(paths)
            log.warning("The workload has read files that its workers cannot. %s", self.advice(paths))

    def held_in(self, saved: Path) -> list[Path]:
        """The hidden files whose text is in what `torch.save` wrote, as when a module keeps its settings."""
        if not (opened := self.opened()) or not zipfile.is_zipfile(saved):
            return []
        with zipfile.ZipFile(saved) as archive:
            pickled = b"".join(
                archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")
            )
        return [path for path in opened if any(value.encode() in pickled for value in _secrets(path))]

    def opened(self) -> list[Path]:
        """The hidden files of the project that a workload has read outside the sandbox."""
        inside = tuple(f"{folder}/" for folder in self.files.sources)
        paths = (Path(path) for path in opened_data() if path.startswith(inside))
        return self._hidden(path for path in paths if path.is_file())

    def mentioned(self, error: str) -> list[Path]:
        words = [*(match[2] for match in _QUOTED.finditer(error)), *_BARE_PATH.findall(error)]
        return self._hidden(
            [*(self.folder / word for word in words if "\0" not in word), *self._modules(error)]
        )

    def advice(self, paths: list[Path], key: str = "read-only") -> str:
        names = [
            str(path.relative_to(self.folder) if path.is_relative_to(self.folder) else path) for path in paths
        ]
        listed = ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED} more" * (
            len(names) > MAX_NAMED
        )
        if any(paths[0].match(pattern) for pattern in SECRET_FILES):
            return (
                f"The sandbox hides {listed}, which may hold keys. Move the settings that the workload needs "
                f"to a tracked file, or to one that `{key}` lists in [tool.autokernel]."
            )
        return (
            f"The sandbox hides {listed}. To show a path that holds no secret, list it in [tool.autokernel]: "
            f'{key} = ["{names[0]}"]'
        )

    def _modules(self, error: str) -> Iterator[Path]:
        scripts = [Path(file).parent for file in _TRACEBACK_FILE.findall(error)]
        folders = {
            self.folder,
            self.folder / "src",
            *scripts,
            *(Path(entry).absolute() for entry in sys.path),
        }
        for missing, name, package in _MODULE.findall(error):
            stem = (missing or f"{package}.{name}").replace(".", "/").strip("/")
            for folder in sorted(folders):
                yield from (folder / stem, folder / f"{stem}.py")
                yield from (folder / f"{stem}{suffix}" for suffix in EXTENSION_SUFFIXES)

    def _hidden(self, paths: Iterable[Path]) -> list[Path]:
        return list(dict.fromkeys(Path(os.path.normpath(path)) for path in paths if self.files.hides(path)))


def _secrets(path: Path) -> list[str]:
    """Every value in it, but for plain settings under a plain name."""
    entries = _ENTRY.findall(small_text(path))
    values = [value for key, value, _ in entries if SECRET_NAME.search(key) or not _SETTING.fullmatch(value)]
    return [value for value in [*values, *(bare for _, _, bare in entries)] if value]
