"""Finds the starters, references and example models that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
LIBRARY = _PACKAGE / "_library" if (_PACKAGE / "_library").is_dir() else _PACKAGE.parent
STARTER_FOLDERS = {"triton": "kernels", "cuda": "cuda", "cpu": "cpu"}


def backends_for(device_type: str) -> list[str]:
    """Those that give real timings there. Triton's interpreter checks correctness only."""
    return ["triton", "cuda"] if device_type == "cuda" else ["cpu"]


def starter_path(family: str | None, backend: str) -> Path | None:
    path = LIBRARY / STARTER_FOLDERS[backend] / f"{family}.py"
    return path if family and path.is_file() else None


def starter_paths(family: str | None, device_type: str) -> list[Path]:
    return [path for backend in backends_for(device_type) if (path := starter_path(family, backend))]
