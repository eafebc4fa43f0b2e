"""Builds the C++ starters that tests search over, once, where tests/startup/sitecustomize.py finds them."""

import shutil
import sys
from pathlib import Path

from autokernel_ci.runtime.native import build

STARTERS = Path(__file__).parents[1] / "cpu"


def main() -> None:
    """Layernorm is left out, so that a test still compiles a starter inside the sandbox."""
    libraries = [build(STARTERS / "rmsnorm.cpp", {"LANES": lanes}) for lanes in (16, 32, 64)]
    libraries.append(build(STARTERS / "fused_mlp.cpp", {}))
    folder = Path(sys.prefix, "prebuilt", "native")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for library in libraries:
        shutil.copy(library, folder)


if __name__ == "__main__":
    main()
