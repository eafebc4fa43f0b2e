import random
from types import SimpleNamespace

import pytest
import torch
from judging import Judges


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    """Which trial catches a wrong kernel first depends on the seed, so the judge's are fixed here."""
    torch.manual_seed(1)  # not 0, which workloads are built with
    monkeypatch.setattr(
        "autokernel_ci.judge.bench.secrets", SimpleNamespace(randbits=random.Random(0).getrandbits)
    )


@pytest.fixture(scope="session")
def judges(tmp_path_factory):
    judges = Judges(tmp_path_factory.mktemp("judges"))
    yield judges
    judges.close()


@pytest.fixture(scope="session")
def gpu_judges(tmp_path_factory):
    judges = Judges(tmp_path_factory.mktemp("gpu-judges"), torch.device("cuda", 0))
    yield judges
    judges.close()
