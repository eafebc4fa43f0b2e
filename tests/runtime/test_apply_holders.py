"""`apply`, `remove` and `hits` on whatever holds modules."""

import logging
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from any_job import Block, Writer, ids, loaded
from binding_helpers import Profiled
from torch.testing import assert_close

from autokernel_ci import Workload, apply, explain, hits, remove
from autokernel_ci.profiling.sites import profile_workload


@dataclass(slots=True)
class Slotted:
    writer: Writer


class Pipeline:
    def __init__(self, writer):
        self.log, self.itself, self.writer, self.alias = logging.getLogger(), self, writer, {"same": writer}

    @property
    def lazy(self):
        raise AssertionError("a property may load a model")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    def build():
        pipe = Pipeline(Writer())
        return Workload(model=pipe, step=pipe.writer, inputs=(ids(),))

    workload, root = loaded(build), tmp_path_factory.mktemp("held")
    Profiled(workload, profile_workload(workload)).bind(root, "RMSNorm")
    return root


@pytest.mark.parametrize(
    "hold",
    [Pipeline, Slotted, lambda m: {"writer": m}, lambda m: [SimpleNamespace(writer=m)], lambda m: m.generate],
)
@torch.no_grad()
def test_kernels_reach_the_modules_that_are_held(hold, root):
    writer, other, x = Writer(), Writer(), ids()
    holder, expected = hold(writer), writer(x)
    assert apply(holder, root=root) is holder
    assert_close(writer(x), expected)
    other(x)
    assert hits(holder) == hits(writer) == {"w.RMSNorm": 2} and "w.RMSNorm" in explain(holder)
    assert remove(holder) is holder and hits(writer) == {}


@torch.no_grad()
def test_kernels_reach_blocks_that_were_compiled_before(root):
    writer, x = Writer(), ids()
    expected = writer(x)
    for index, block in enumerate(writer.blocks):
        writer.blocks[index] = torch.compile(block, backend="eager")
    assert_close(apply(writer, root=root)(x), expected)
    assert hits(writer)["w.RMSNorm"]


@pytest.mark.parametrize("function", [apply, remove, hits, explain])
@pytest.mark.parametrize("value", [None, "model", {"kind": Block}, lambda x: x])
def test_what_holds_no_module_is_refused(function, value):
    with pytest.raises(TypeError, match="holds none"):
        function(value)
