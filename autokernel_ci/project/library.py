"""Finds the starters, references and example models that ship with the package."""

import ast
from pathlib import Path

from autokernel_ci.runtime.includes import TEMPLATE_END, standalone
from autokernel_ci.runtime.kernel_file import constants

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
LIBRARY = _PACKAGE / "_library" if (_PACKAGE / "_library").is_dir() else _PACKAGE.parent
STARTER_FOLDERS = {"triton": "kernels", "cuda": "cuda", "cpu": "cpu"}
PLAIN_FOLDER = "reference/plain"  # starters that only call PyTorch's own kernel, for regions


def backends_for(device_type: str) -> list[str]:
    """Those that give real timings there. Triton's interpreter checks correctness only."""
    return ["triton", "cuda"] if device_type == "cuda" else ["cpu"]


def starter_path(family: str | None, backend: str, backward: bool = False) -> Path | None:
    """With `backward`, only a starter that declares `BACKWARD = True` counts."""
    path = LIBRARY / STARTER_FOLDERS[backend] / f"{family}.py"
    if not family or not path.is_file():
        return None
    return path if not backward or _has_backward(path) else None


def plain_starter_path(family: str | None) -> Path | None:
    path = LIBRARY / PLAIN_FOLDER / f"{family}.py"
    return path if path.is_file() else None


def with_cpu_template(source: bytes) -> bytes:
    template = standalone(LIBRARY / STARTER_FOLDERS["cpu"] / "reduction.h").replace(b"#pragma once\n", b"")
    return template + b"\n// " + TEMPLATE_END + b"\n" + source


def _has_backward(path: Path) -> bool:
    declared = constants(ast.parse(path.read_bytes())).get("BACKWARD")
    return declared is not None and isinstance(declared.value, ast.Constant) and declared.value.value is True


def starter_paths(family: str | None, device_type: str, backward: bool = False) -> list[Path]:
    paths = (starter_path(family, backend, backward) for backend in backends_for(device_type))
    return [path for path in paths if path]
