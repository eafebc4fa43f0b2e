"""`verify` from the command line, on jobs that are more than a call of a module."""

import pytest
from any_job import loaded
from binding_helpers import CPU, Profiled, import_file
from scratch_repository import ScratchRepository
from token_model import HONEST, LOOP, NORM

from autokernel_ci.profiling.sites import profile_workload

# Right on its first calls, so that only the check of the whole job can catch it.
LATER_WRONG = "calls = []\n" + NORM.format("(w if calls.append(0) or len(calls) < 4 else 1.25 * w)")
JOBS = """
from autokernel_ci import Workload


def text(device):
    writer, inputs = w(device)
    step = lambda ids: ["w" * token for token in writer(ids[0])[:, -1].tolist()]
    return Workload(model={"writer": writer}, step=step, inputs=inputs)


def optimiser(device):
    writer, (ids,) = w(device)
    adam = torch.optim.AdamW(writer.parameters(), lr=1e-3)

    def step(ids):
        nn.functional.cross_entropy(writer.head(writer.norm(writer.embed(ids))), ids.roll(1)).backward()
        adam.step()
        adam.zero_grad()

    return Workload(model=writer, step=step, inputs=[(ids[0],), (ids[1],)])


def compiled(device):
    writer, inputs = w(device)
    writer.norm = torch.compile(nn.Sequential(writer.norm), backend="aot_eager")
    return writer, inputs
"""


@pytest.mark.parametrize("name", ["text", "optimiser", "compiled"])
def test_a_right_kernel_passes_and_a_wrong_one_fails(name, tmp_path):
    step = "train" if name == "optimiser" else "inference"
    config = f'[tool.autokernel.workloads.w]\nfactory = "workloads.py:{name}"\nstep = "{step}"\n'
    repository = ScratchRepository(tmp_path, LOOP.format(choose="argmax(-1)") + JOBS, config, forked=True)
    factory = getattr(import_file(tmp_path / "workloads.py", f"job_{name}"), name)
    workload = loaded(lambda: factory(CPU), step=step)
    found = Profiled(workload, profile_workload(workload))
    found.bind(tmp_path, "RMSNorm", source=HONEST)
    right = repository.json("verify")
    assert right["correct"] and right["hits"]["w.RMSNorm"] and right["speedup"]
    found.bind(tmp_path, "RMSNorm", source=NORM.format("w * 1.25") if name == "compiled" else LATER_WRONG)
    assert not repository.json("verify", status=1)["correct"]
