"""The time that the checks of `apply` add to a model's first call, in a new process.

python -m benchmarks.first_call [WORKLOAD]

The workload is Llama 1B's prefill by default. Each site of a family gets a kernel in plain PyTorch, so no
compilation is in the figure. The model has run before, so no warm-up of torch's is either.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import autokernel_ci
from autokernel_ci.measure.step_timer import time_step
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.library import LIBRARY
from benchmarks import workloads

sys.path.append(str(LIBRARY / "tests" / "helpers"))


def bind(name: str, root: Path) -> None:
    from binding_helpers import KERNELS, profiled  # type: ignore[import-not-found]

    device = choose_device(None)
    found = profiled(*getattr(workloads, name)(device), device=device)
    sites = [site for site in found.profile.sites if site.family and site.family in KERNELS and site.share]
    for site in sites:
        source = (
            f"import torch\nimport torch.nn.functional as F\n{KERNELS[site.family]}\nkernel_fn = compute\n"
        )
        found.bind(root, site.id.removeprefix("w."), source=source)


@torch.no_grad()
def measure(name: str, root: str) -> None:
    device = choose_device(None)
    model, inputs = getattr(workloads, name)(device)

    def seconds() -> float:
        return time_step(lambda: model(**inputs), device)[0] / 1e6

    seconds()
    autokernel_ci.apply(model, root=root)
    first, second = seconds(), seconds()
    print(f"first call {first:.2f} s, second {second:.2f} s, checks {first - second:.2f} s")
    print("calls taken:", autokernel_ci.hits(model))


def main() -> None:
    name, *root = sys.argv[1:] or ["llama_prefill"]
    if root:
        return measure(name, *root)
    with tempfile.TemporaryDirectory() as folder:
        bind(name, Path(folder))
        subprocess.run([sys.executable, "-m", "benchmarks.first_call", name, folder], check=True)
    return None


if __name__ == "__main__":
    main()
