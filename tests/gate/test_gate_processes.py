"""One side's fork server: what it preloads, whom it blames, and its new interpreter for a confirmation."""

import math

import pytest
import torch
from gate_repository import History, workloads

from autokernel_ci.gate.checkout import check_out
from autokernel_ci.gate.processes import Failed, open_sides
from autokernel_ci.gate.revisions import Revisions

FILES = {
    "pyproject.toml": workloads("tells", "hangs"),
    "workloads.py": """
import os, sys, time

def tells(device):
    loaded = [getattr(sys.modules.get(name), "WHERE", None) for name in ("early", "breaks_forks")]
    raise SystemExit(f"{loaded} {hash('text')}")

def hangs(device):
    time.sleep(600)
""",
    "early.py": "WHERE = 'commit'",
    # Like a module that starts CUDA when it is imported.
    "breaks_forks.py": "import os\nWHERE = 'commit'\nos.register_at_fork(after_in_child=os.abort)",
    "full.py": "import torch\ndef empty(*_, **__): raise torch.OutOfMemoryError\ntorch.empty = empty",
    "pydantic.py": "raise SystemExit('it shadows a module that the measuring code imports')",
}


@pytest.fixture
def side(tmp_path, monkeypatch, request):
    monkeypatch.setattr("autokernel_ci.gate.processes.SPARE_CORES", getattr(request, "param", math.inf))
    history = History(tmp_path / "repository", FILES)
    history.write({"early.py": "WHERE = 'work tree'"})
    monkeypatch.syspath_prepend(history.top)
    revisions = Revisions.find(history.top, "main")
    checkout = check_out(revisions, "head", revisions.head_config(), tmp_path / "work")
    with open_sides([checkout], torch.device("cpu")) as (side,):
        yield side


def told(side):
    with side.process() as process, pytest.raises(Failed) as raised:
        process.call("build", "tells")
    return str(raised.value)


def test_preloading_takes_the_commit_s_module_and_stops_once_it_breaks_a_worker(side):
    assert "[None, None]" in told(side)
    side._modules = ["early"]
    assert "['commit', None]" in told(side)
    side._modules = ["early", "breaks_forks"]
    assert "[None, None]" in told(side)


def test_a_start_with_no_memory_left_spares_the_process_beside_it(side):
    with side.process() as earlier:
        side._modules = ["full"]
        with pytest.raises(Failed) as raised:
            side.process()
        assert raised.value.lacked_memory and "torch" in earlier.call("modules")


@pytest.mark.parametrize("side", [math.inf, 1], ids=["started late", "spare"], indirect=True)
def test_a_hang_is_that_side_s_and_only_a_renewal_changes_the_interpreter(side):
    first = told(side)
    with side.process() as process, pytest.raises(Failed, match="no answer within 1 s") as raised:
        process.call("build", "hangs", seconds=1)
    assert raised.value.side == "head" and told(side) == first
    (cache := side.checkout.scratch / "compiled").touch()
    side.renew()
    assert told(side) != first and cache.exists()
