import functools
import gc
import os
import random
import runpy
import sys
import warnings
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest

STARTUP = Path(__file__).with_name("startup")
TOOLKIT = Path(sys.prefix, "cuda")  # from scripts/ci_tools.sh, on a machine with no nvcc of its own
# Each core takes the next file when it is free, so both finish together if the short ones come last.
LONGEST_FIRST = [
    *("workflows_act", "gate*", "fleet*", "nightly*", "judge_more*", "judge_honest_kernels", "baselines*"),
    *("upgrade*", "starters_cuda", "starters_triton", "recovery", "work_ahead", "cli", "claude_nightly"),
    *("command_agent", "judge_*"),
    *("claude", "starters_*", "apply*", "*"),
]


def pytest_configure():
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    search = [os.environ.get("PYTHONPATH"), str(STARTUP), str(STARTUP.with_name("helpers"))]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    if (TOOLKIT / "pins").exists():
        os.environ["CUDA_HOME"] = str(TOOLKIT)


@pytest.hookimpl(tryfirst=True)  # before -m is applied
def pytest_collection_modifyitems(config, items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = tuple(line for line in lines if line and not line.startswith("#"))
    for item in items:
        if f"{item.path.name}::{item.name}".startswith(slow) and not item.get_closest_marker("gpu"):
            item.add_marker("slow")

    def rank(item):
        return next(i for i, name in enumerate(LONGEST_FIRST) if fnmatch(item.path.stem, f"test_{name}"))

    if hasattr(config, "workerinput"):
        items.sort(key=rank)


def pytest_runtest_setup(item):
    import torch  # not at the top: the process that hands out the tests has no use for it

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    """Which trial catches a wrong kernel first depends on the seed, so the judge's are fixed here."""
    import torch

    torch.manual_seed(1)  # not 0, which workloads are built with
    monkeypatch.setattr(
        "autokernel_ci.judge.site_judge.secrets", SimpleNamespace(randbits=random.Random(0).getrandbits)
    )


@pytest.fixture(autouse=True)
def _card_memory_returned(request):
    """Workers and other test processes share the card, and cannot use what this one has cached."""
    import torch

    yield
    if request.node.get_closest_marker("gpu"):
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _eager_times(request, monkeypatch):
    """Inductor takes seconds for each kernel on a CPU. Regions are still found without it."""
    if "compiled_times" not in request.fixturenames and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("autokernel_ci.profiling.compiled_step._inductor", no_inductor)


def no_inductor():
    raise RuntimeError("this test does not ask for the fixture compiled_times")


@pytest.fixture
def compiled_times():
    """A compiled workload is profiled through Inductor, as it is shipped."""


@pytest.fixture
def binding_warnings_ignored():
    from autokernel_ci import BindingWarning

    warnings.simplefilter("ignore", BindingWarning)  # pytest restores the filters after each test


@pytest.fixture
def few_rounds(monkeypatch):
    """Only for tests that need no narrow interval. ROUNDS=40 restores what users get."""
    monkeypatch.setattr("autokernel_ci.judge.timing.MAX_ROUNDS", int(os.environ.get("ROUNDS", 10)))


@pytest.fixture
def needs_nvcc():
    from workflow_tools import missing

    from autokernel_ci.runtime.compilers import BuildError, find_nvcc

    try:
        find_nvcc()
    except BuildError:
        missing("needs nvcc, which `make test` installs")


@pytest.fixture
def site_turn(tmp_path, monkeypatch):
    """Takes a site's turn on a simulated device. Each call is a later night in the same project."""
    from simulated import take_turn

    return functools.partial(take_turn, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def judges(tmp_path_factory):
    from judging import Judges

    judges = Judges(tmp_path_factory.mktemp("judges"))
    yield judges
    judges.close()


@pytest.fixture(scope="session")
def gpu_judges(tmp_path_factory):
    import torch
    from judging import Judges

    judges = Judges(tmp_path_factory.mktemp("gpu-judges"), torch.device("cuda", 0))
    yield judges
    judges.close()


@pytest.fixture
def compiled_graphs():
    """Those that a recipe has handed to `quick_compiler`."""
    return []


@pytest.fixture
def quick_compiler(monkeypatch, compiled_graphs):
    """On a CPU, a recipe's graphs skip Inductor's C++ build. All else about them is as it is shipped."""
    import torch

    from autokernel_ci.runtime.recipes import backend

    inductor = backend.compile_fx

    def compile_fx(module, inputs, **options):
        compiled_graphs.append(module)
        if any(getattr(x, "is_cuda", False) for x in inputs):
            return inductor(module, inputs, **options)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr(backend, "compile_fx", compile_fx)
