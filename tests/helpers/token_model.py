"""A small model that chooses tokens in a loop, and a right and a wrong kernel for its norm."""

from binding_helpers import CPU, import_file, profiled
from scratch_repository import ScratchRepository

LOOP = """
import torch
from torch import nn


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(199, 64), nn.RMSNorm(64, 1e-6), nn.Linear(64, 199)
        nn.init.uniform_(self.norm.weight, 0.2, 1.8)

    def forward(self, token):
        tokens = []
        for _ in range(3):
            token = self.head(self.norm(self.embed(token))).{choose}
            tokens.append(token)
        return torch.stack(tokens, -1)


def w(device):
    return Writer().to(device, torch.bfloat16), (torch.randint(199, (4, 128), device=device),)
"""


CONFIG = '[tool.autokernel.workloads.w]\nfactory = "workloads.py:w"\nrun = "{}"\n'


NORM = """
def kernel_fn(x, w, eps):
    y = x.float()
    return ((y / (y.square().mean(-1, True) + eps).sqrt()).to(x.dtype) * {}).to(x.dtype)
"""


HONEST, WEIGHTLESS = NORM.format("w"), NORM.format("1")


def project(folder, model, run="eager", device=CPU):
    repository = ScratchRepository(folder, model, CONFIG.format(run), device.type, forked=device == CPU)
    repository.constants = {"autokernel_ci.cli.verify.TIMING_SECONDS": 2}  # no test here reads a speed
    built = import_file(folder / "workloads.py", f"verified_{folder.name}").w(device)
    return repository, profiled(*built, device=device)
