"""Remakes `repository.bundle`: a user's repository, as the release 2e1f066 leaves it.

    python tests/upgrade/make_repository.py

It needs that commit in this clone, an x86-64 CPU and a few minutes. The release runs one night, whose
two kernels are merged, and then accepts a baseline. The bundle holds `main` and the data branch.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "2e1f066"
HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.with_name("helpers")))

from scratch_repository import ScratchRepository  # noqa: E402


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder, "release")
        release.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        os.environ.update(PYTHONPATH=str(release), OMP_NUM_THREADS="1")

        repository = ScratchRepository(Path(folder, "user"))
        first, second = repository.json("nightly", "--minutes", 8)["improvements"]
        for improvement in first, second:
            repository.git("merge", "--no-edit", improvement["branch"])
        repository.run("baseline", "--accept")
        repository.git("merge", "--no-edit", "autokernel/baselines/cpu-x86_64")
        repository.git("bundle", "create", str(HERE / "repository.bundle"), "main", "autokernel-data")


if __name__ == "__main__":
    main()
