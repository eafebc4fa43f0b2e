"""Several sides of a compiled job in one worker."""

import pytest
import torch
from binding_helpers import import_file, kernel_source, profiled

from autokernel_ci.judge.whole_job import worker
from autokernel_ci.project.devices import Settings

MODEL = """
import torch
import torch.nn.functional as F

def halved(x):
    return x / 2

{decorator}
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(16, eps=1e-6)

    def forward(self, x):
        return halved(F.gelu(self.norm(x)))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x) + 1
        return x
"""
HALF = "def kernel_fn(x):\n    return x * 0.5\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    def started(decorator="", merged=None):
        (tmp_path / "sides_model.py").write_text(MODEL.format(decorator=decorator))
        model = import_file(tmp_path / "sides_model.py", "sides_model").Model()
        found = profiled(model, (torch.randn(3, 16),), run="compile")
        monkeypatch.setattr(worker, "load_workload", lambda *_, **__: found.workload)
        monkeypatch.setattr(worker, "open_device", torch.device)
        job = worker.JobWorker(None, "w", "cpu", Settings.current())
        files = [found.bind(tmp_path, site, source=source) for site, source in (merged or {}).items()]
        job.add("base", files)
        return found, job

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, compile = [], torch.compile
    started.graphs = graphs
    monkeypatch.setattr(torch, "compile", lambda model, backend=backend: compile(model, backend=backend))
    with torch._dynamo.config.patch(recompile_limit=8):
        yield started
    torch.compiler.reset()


@pytest.mark.parametrize("decorator", ["", "@torch.compiler.allow_in_graph"])
def test_each_side_is_one_graph_even_in_a_class_marked_as_those_of_diffusers_are(start, tmp_path, decorator):
    found, job = start(decorator)
    for site, source in {"halved": HALF, "RMSNorm": None, "Block": kernel_source(None)}.items():
        assert job.add(site, [found.bind(tmp_path, site, source=source)])["hits"] == {f"w.{site}": 2}
    assert len(start.graphs) == 4


def test_a_kernel_for_a_function_of_an_imported_module_is_compiled_once(start, tmp_path):
    found, job = start(merged={"gelu": "import torch\nkernel_fn = lambda x: torch.ops.aten.gelu(x)\n"})
    assert job.add("halved", [found.bind(tmp_path, "halved", source=HALF)])["hits"]["w.halved"]
    for side in "base", "halved", "base":
        job.prepare(side)
        job.step()
    assert len(start.graphs) == 2


def test_a_kernel_whose_graph_break_would_slow_the_base_is_refused(start, tmp_path):
    found, job = start()
    source = "import torch\n" + HALF.replace("return", "torch._dynamo.graph_break()\n    return")
    with pytest.raises(RuntimeError, match="it breaks the graph"):
        job.add("halved", [found.bind(tmp_path, "halved", source=source)])
