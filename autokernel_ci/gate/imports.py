"""Makes a process import one side's copy of the project, however the project is installed."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]
_PLUGIN = f"{_PACKAGE}.gate.pytest_plugin"


class Redirect:
    """A finder that asks the others, and moves what they find in the user's tree to the checkout."""

    def __init__(self, user_top: Path, top: Path, folder: Path) -> None:
        self._user_top, self._top, self._folder = user_top, top, folder
        self._keeps_harness = True
        self.roots: set[str] = set()  # the folders of the top-level modules that were moved

    def install(self) -> None:
        own = [str(path) for path in (self._folder, self._folder / "src") if path.is_dir()]
        moved = [str(path) if (path := self._moved(entry)) and path.exists() else entry for entry in sys.path]
        sys.path[:] = dict.fromkeys([*own, *moved])
        sys.meta_path.insert(0, self)

    def adopt_own_package(self) -> None:
        """Where the project is autokernel-ci itself, later imports of it get the side's copy.

        The measuring code stays the gate's, since it holds on to the modules that it has imported.
        """
        if (self._folder / _PACKAGE / "__init__.py").is_file():
            self._keeps_harness = False
            for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
                if name != _PLUGIN:
                    del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._keeps_harness and name.partition(".")[0] == _PACKAGE:
            return None
        later = [
            finder
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
            if hasattr(finder, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            return None
        if not spec.has_location:
            folders = list(spec.submodule_search_locations or ())
            if any(map(self._moved, folders)):  # a namespace package
                spec.submodule_search_locations = [str(self._moved(entry) or entry) for entry in folders]
            return spec
        moved = self._moved(spec.origin or "")
        if moved is None:
            return spec
        if not moved.is_file():
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        if "." not in name:
            self.roots.add(str(moved.parents[moved.stem == "__init__"]))
        return importlib.util.spec_from_file_location(name, moved)

    def _moved(self, location: str) -> Path | None:
        path = Path(os.path.realpath(location))
        if is_installed(str(path)):  # an environment may lie inside the tree
            return None
        if path.is_relative_to(self._top) or not path.is_relative_to(self._user_top):
            return None
        return self._top / path.relative_to(self._user_top)


def is_installed(location: str) -> bool:
    library = os.path.dirname(os.__file__)
    return location.startswith(library) or "/site-packages" in location or "/dist-packages" in location
