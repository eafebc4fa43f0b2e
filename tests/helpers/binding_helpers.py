"""Makes bindings from a real profile, with plain PyTorch kernels and no judge."""

import importlib.util
import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.profiling.sites import Profile, Site, profile_workload
from autokernel_ci.project.config import WorkloadConfig
from autokernel_ci.project.library import LIBRARY
from autokernel_ci.project.workload import LoadedWorkload
from autokernel_ci.runtime.store import stored_files

CPU = torch.device("cpu")
MARK = "conj_physical"  # leaves real values as they are, and shows where a kernel is in a graph
KERNELS = {
    "rmsnorm": """
def compute(x, weight, eps=1e-6, offset=0.0):
    return F.rms_norm(x, x.shape[-1:], weight + offset, eps)
""",
    "fused_mlp": """
def compute(x, w_gate, w_up, w_down, activation, b_gate=None, b_up=None, b_down=None):
    hidden = F.linear(x, w_gate, b_gate)
    if activation == "silu":
        hidden = F.silu(hidden)
    else:
        hidden = F.gelu(hidden, approximate="tanh" if activation == "gelu_tanh" else "none")
    return F.linear(hidden if w_up is None else hidden * F.linear(x, w_up, b_up), w_down, b_down)
""",
    "rotary_embedding": """
def compute(x, cos, sin, interleaved=True, full_tables=False):
    if interleaved:
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
""",
    "cross_entropy": """
def compute(logits, targets, upcast=False):
    return F.nll_loss(logits.log_softmax(-1), targets)
""",
    "flash_attention": """
def compute(Q, K, V, causal=True, sm_scale=None):
    return F.scaled_dot_product_attention(Q, K, V, is_causal=causal, scale=sm_scale, enable_gqa=True)
""",
    None: """
def compute(module, *args, **kwargs):
    return module.forward(*args, **kwargs)
""",
}


def kernel_source(family):
    launcher = f"def kernel_fn(*args, **kwargs):\n    return compute(*args, **kwargs).{MARK}()\n"
    return f"import torch\nimport torch.nn.functional as F\n{KERNELS[family]}\n{launcher}"


@dataclass
class Profiled:
    workload: LoadedWorkload
    profile: Profile

    def site(self, name) -> Site:
        (found,) = (site for site in self.profile.sites if site.id == f"{self.workload.name}.{name}")
        return found

    def bind(self, root, *names, source=None, starter=None, traced=True, **guard) -> Path:
        """Writes a binding for each named site under `root`, and returns the last one's file.

        Unless it is `traced`, a binding knows its code by fingerprints, as those of version 1 do.
        """
        for site in map(self.site, names):
            problem = site_problem(site, self.profile, self.workload)
            problem = problem if traced else replace(problem, traces=None)
            binding = problem.binding({}, replace(problem.guard(), **{"compiles": True, **guard}))
            candidate = (
                Candidate.read(starter)
                if starter
                else Candidate({"kernel.py": (source or kernel_source(site.family)).encode()})
            )
            folder = write_folder(
                root / "kernels" / binding.device / site.id, candidate.with_binding(binding)
            )
        return folder / "binding.json"


def store(binding_file):
    """Turns a flat folder into what a pull request holds. Returns the paths of its sources."""
    folder, kernels = binding_file.parent, binding_file.parents[2]
    flat = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    shutil.rmtree(folder)
    files = stored_files(str(folder.relative_to(kernels)), flat)
    for path, content in files.items():
        write_folder((kernels / path).parent, {Path(path).name: content})
    return [kernels / path for path in files if path.startswith("sources/")]


def unstore(binding_file):
    """What the docs tell a user to do before editing a merged kernel. Returns its kernel.py."""
    document = json.loads(binding_file.read_text())
    for path in document.pop("sources"):
        shutil.copy(binding_file.parents[2] / path, binding_file.parent)
    binding_file.write_text(json.dumps(document))
    return binding_file.with_name("kernel.py")


def workload_of(model, *inputs, device=CPU, reset=None, **config):
    calls = [(item, {}) if isinstance(item, tuple) else ((), item) for item in inputs]
    return LoadedWorkload("w", WorkloadConfig(factory="test:model", **config), device, model, calls, reset)


def profiled(model, *inputs, **options) -> Profiled:
    workload = workload_of(model, *inputs, **options)
    return Profiled(workload, profile_workload(workload))


def import_file(path, name):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


PLAIN_LLAMA = LIBRARY / "reference" / "models" / "llama.py"
plain = import_file(PLAIN_LLAMA, "plain_llama")


def plain_llama(device=CPU, source=plain, layers=2):
    """The example Llama, whose rotary and loss are plain functions."""
    model = source.Llama(source.Config(layers, width=32, mlp_width=48, heads=4, kv_heads=2, vocabulary=50))
    ids = torch.randint(50, (3, 10), device=device)
    return unsettle(model).to(device).eval(), {"ids": ids, "targets": ids.roll(1)}


def unsettle(model):
    """Moves the norms' weights off one, where ignoring them would not show."""
    for weight in model.parameters():
        if weight.dim() == 1:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model


@torch.no_grad()
def run(model, inputs):
    result = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    return (
        {key: result[key] for key in ("loss", "logits") if key in result}
        if hasattr(result, "logits")
        else result
    )
