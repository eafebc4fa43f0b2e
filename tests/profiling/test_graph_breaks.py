"""`profile` names the file and line of each graph break."""

import torch
from binding_helpers import profiled
from torch import nn

from autokernel_ci.cli.profile_command import _describe
from autokernel_ci.cli.running import Report


class Branching(nn.Module):
    def forward(self, x):
        for _ in range(2):
            if x.sum() > 0:
                x = x * 2
        return x


def test_a_break_in_a_loop_is_printed_once(capfd):
    model = nn.Sequential(nn.Linear(4, 4), Branching(), Branching())
    profile, report = profiled(model, (torch.ones(2, 4),), run="compile").profile, Report()
    _describe(profile, report)
    (line,) = (line for line in report.lines if "graph breaks" in line)
    assert f"test_graph_breaks.py:{Branching.forward.__code__.co_firstlineno + 2}: Data-dependent" in line
    assert "Graph break" not in capfd.readouterr().err
