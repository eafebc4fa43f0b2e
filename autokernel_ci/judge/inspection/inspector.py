"""A closer look at a candidate."""

from dataclasses import dataclass
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.inspection.worker import InspectionWorker
from autokernel_ci.judge.problem import Problem
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.kernel_file import KERNEL_FILE
from autokernel_ci.sandbox.errors import Rejected
from autokernel_ci.sandbox.workers import ForkServer

VIEWS = ("kernels", "ptx", "counters")
MAX_CHARACTERS = 14_000


@dataclass
class Inspector:
    problem: Problem
    problem_file: Path
    server: ForkServer

    def report(self, binding_file: Path, what: str, deadline: float) -> str:
        """One view of the costliest case, or the reason that there is none. Raises only OutOfTime."""
        device = self.problem.device
        if what not in VIEWS:
            return f"The views are {', '.join(VIEWS)}."
        if device.type != "cuda" and what != "kernels":
            return f"The `{what}` view needs a GPU. On a CPU there is only `kernels`."
        slow = what == "counters" or self.problem.compiled
        try:
            if (
                device.type != "cuda"
                and Candidate.read(binding_file.with_name(KERNEL_FILE)).backend == "triton"
            ):
                return "On a CPU, Triton runs in its interpreter, which gives no time."
            with self.server.worker(
                InspectionWorker, self.problem_file, str(device), deadline=deadline
            ) as worker:
                text = worker.call(
                    "view", binding_file, what, seconds=self.server.patience * (5 if slow else 2)
                )
        except Rejected as error:
            text = f"{error.correctness}: {error}"
        except CannotRun as error:
            text = str(error)
        return str(text)[:MAX_CHARACTERS]
