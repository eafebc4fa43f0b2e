"""Loads a workload from a factory that a test holds, and a small model for such factories."""

from pathlib import Path
from unittest import mock

import torch
from torch import nn

from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.workload import load_workload


def project_of(**entry):
    return Project(Path.cwd(), Config.model_validate({"workloads": {"w": {"factory": "test:w", **entry}}}))


def loaded(build, project=None, **entry):
    """`build()` returns what a factory does."""
    with mock.patch("autokernel_ci.project.workload.import_factory", return_value=lambda device: build()):
        return load_workload(project or project_of(**entry), "w", torch.device("cpu"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.RMSNorm(32, 1e-6), nn.Linear(32, 32)
        nn.init.uniform_(self.norm.weight, 0.2, 1.8)

    def forward(self, x):
        return x + self.mix(self.norm(x))


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(99, 32), nn.Linear(32, 99)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))

    def generate(self, ids, steps=3):
        return torch.stack([ids := self(ids).argmax(-1) for _ in range(steps)], -1)

    def loss(self, ids):
        return nn.functional.cross_entropy(self(ids), ids.roll(1))


def ids(count=64):
    return torch.randint(99, (count,))
