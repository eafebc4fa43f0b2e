"""Puts the starters and references inside the package, without this repository's own merged kernels.

As top-level folders, `kernels` and `cuda` would shadow the PyPI packages of those names.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SHIPPED = ("kernels/*.py", "cuda/*.*", "cpu/*.*", "reference/**/*.py", "program.md")


class Library(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        for path in (path for pattern in SHIPPED for path in root.glob(pattern)):
            build_data["force_include"][str(path)] = f"autokernel_ci/_library/{path.relative_to(root)}"
