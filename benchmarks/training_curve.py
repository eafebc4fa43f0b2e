"""Whether a small stock Llama learns the same with the starters as without them.

python -m benchmarks.training_curve [--run eager|compile] [--steps 100] [--device cuda]

It trains three times from the same weights on the same text: eager in fp32, eager in bf16, and in bf16 with
the kernels. The gap between the first two is the spread, which is what bf16 itself costs. The exit code is 1
if our curve is further than that from eager bf16's, or if a kernel never ran.

No starter trains in bf16 on a CPU. There the model is tiny, and each family's reference stands in.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import autokernel_ci
from autokernel_ci.judge.candidate import Candidate, write_folder
from autokernel_ci.judge.problem import site_problem
from autokernel_ci.profiling.sites import Profile, Site, profile_workload
from autokernel_ci.project.config import WorkloadConfig
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.library import starter_path
from autokernel_ci.project.runs import Run, compiles
from autokernel_ci.project.workload import LoadedWorkload

RATE = 3e-4  # low, and warmed up: after a spike in the loss, any two roundings part ways
OUTPUTS = ["loss"]


@dataclass(frozen=True)
class Gap:
    largest: float
    rms: float

    @classmethod
    def between(cls, first: Tensor, second: Tensor) -> "Gap":
        return cls((first - second).abs().max().item(), (first - second).square().mean().sqrt().item())

    def within(self, other: "Gap") -> bool:
        return self.largest <= other.largest and self.rms <= other.rms  # false for NaN

    def __str__(self) -> str:
        return f"largest {self.largest:.5f}, RMS {self.rms:.5f}"


def build(device: torch.device, steps: int) -> tuple[nn.Module, Tensor]:
    """The model in bf16, and a batch for each step, whose tokens are the bytes of Python's own manual."""
    layers, width, vocabulary, rows, length = (
        (4, 512, 4096, 8, 512) if device.type == "cuda" else (1, 128, 256, 2, 32)
    )
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        vocab_size=vocabulary,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).train()
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    starts = torch.randint(len(text) - length, (steps, rows, 1))
    return model, text[starts + torch.arange(length)].to(device, torch.int64)


def inputs(batch: Tensor) -> dict[str, Any]:
    ids = batch.clone()  # so that every step's has the same offset
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def train(model: nn.Module, batches: Tensor, run: Run = "eager") -> Tensor:
    """The loss at each step."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=len(batches) // 5)
    forward, losses = torch.compile(model) if compiles(run) else model, []
    for batch in batches:
        loss = forward(**inputs(batch))["loss"]
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).double().cpu()


def shipped(family: str, device: torch.device) -> Candidate:
    if device.type == "cuda" and (path := starter_path(family, "triton")):
        return Candidate.read(path)
    source = "from autokernel_ci.profiling.families import family_named\n"
    return Candidate({"kernel.py": f"{source}kernel_fn = family_named({family!r}).reference\n".encode()})


def chosen_sites(profile: Profile, run: Run) -> list[Site]:
    """Those with a starter that trains, unless they only ever run inside another of them."""
    sites = [
        site
        for site in profile.sites
        if not site.obstacle
        and starter_path(site.family, "triton", backward=True)
        and (not compiles(run) or site.target.kind == "region" or site.family == "fused_mlp")
    ]
    ids = {site.id for site in sites}
    stacks = [[name for name in stack if name in ids] for stack in profile.cost]
    inner = {name for stack in stacks for name in stack[1:]} - {stack[0] for stack in stacks if stack}
    return [site for site in sites if site.id not in inner]


def bind(
    workload: LoadedWorkload, root: Path, kernel: Callable[[str, torch.device], Candidate]
) -> dict[str, int]:
    """Puts the kernels in the model. Returns no hits for each site, even for one that `apply` left out."""
    profile = profile_workload(workload)
    sites = chosen_sites(profile, workload.config.run)
    for site in sites:
        problem = site_problem(site, profile, workload)
        binding = problem.binding({}, problem.guard())
        files = kernel(str(site.family), workload.device).with_binding(binding)
        write_folder(root / "kernels" / binding.device / site.id, files)
    autokernel_ci.apply(workload.model, root=root, outputs=OUTPUTS)
    return {site.id: 0 for site in sites}


def compare(
    device: torch.device, run: Run, steps: int, kernel: Callable[[str, torch.device], Candidate] = shipped
) -> list[str]:
    """Prints the curves, and returns what is wrong with ours."""
    model, batches = build(device, steps)
    fp32, bf16 = train(copy.deepcopy(model).float(), batches), train(copy.deepcopy(model), batches)
    config = WorkloadConfig.model_validate(
        {"factory": f"{__name__}:build", "step": "train", "run": run, "outputs": OUTPUTS}
    )
    with tempfile.TemporaryDirectory() as root:
        workload = LoadedWorkload("train", config, device, model, [((), inputs(batches[0]))], None)
        hits = bind(workload, Path(root), kernel)
        ours = train(model, batches, run)
    hits |= autokernel_ci.hits(model)
    spread, gap = Gap.between(bf16, fp32), Gap.between(ours, bf16)

    print("step  eager fp32  eager bf16        ours")
    for step in sorted({0, *(part * (steps - 1) // 5 for part in range(1, 6))}):
        print(f"{step + 1:4}" + "".join(f"{curve[step]:12.4f}" for curve in (fp32, bf16, ours)))
    print(f"spread, eager bf16 from fp32: {spread}")
    print(f"ours from eager bf16:         {gap}")
    print(f"ours from eager fp32:         {Gap.between(ours, fp32)}")
    for site, count in hits.items():
        print(f"hits at {site}: {count}")

    faults = [f"the kernel for {site} never ran" for site, count in hits.items() if not count]
    if not hits:
        faults.append("no site was bound")
    if not gap.within(spread):
        faults.append("our gap from eager bf16 exceeds the spread")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--run", choices=["eager", "compile"], default="compile")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if faults := compare(choose_device(args.device), args.run, args.steps):
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
