"""What may run on a machine with no sandbox."""

import hashlib

import pytest

from autokernel_ci.judge import policy
from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Config
from autokernel_ci.project.library import starter_path
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox.process import Isolation


def test_only_starters_of_this_release_or_an_earlier_one(monkeypatch, tmp_path):
    released = tmp_path / "released"
    released.write_text(f"{hashlib.sha256(b'earlier').hexdigest()}  kernels/softmax.py\n")
    monkeypatch.setattr(policy, "_RELEASED", released)
    monkeypatch.setattr(policy, "isolation", lambda: Isolation("none"))
    shipped = Candidate.read(starter_path("rmsnorm", "cuda"))
    policy.check_may_run(Config(), shipped)
    policy.check_may_run(Config(), Candidate({"kernel.py": b"earlier"}))
    for files in ({**shipped.files, "kernel.cu": b""}, {"kernel.py": b"earlier", "kernel.cu": b""}, {}):
        with pytest.raises(CannotRun, match="only the shipped starters"):
            policy.check_may_run(Config(), Candidate(files))
