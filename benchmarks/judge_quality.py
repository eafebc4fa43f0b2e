"""Measures the judge itself: its noise, its sensitivity, its false alarms and its speed.

python benchmarks/judge_quality.py noise | planted | speed | honest [FAMILY ...]
"""

import argparse
import io
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.judge.problem import family_problem
from autokernel_ci.judge.site_judge import Judge, open_judge
from autokernel_ci.judge.stages import Verdict
from autokernel_ci.profiling.families import families
from autokernel_ci.project.devices import choose_device
from autokernel_ci.project.library import LIBRARY, STARTER_FOLDERS, starter_path, starter_paths
from autokernel_ci.runtime.device import device_name
from autokernel_ci.sandbox.device_queue import LATER
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents.space import Space
from autokernel_ci.search.loop import is_gain

sys.path.append(str(LIBRARY / "tests" / "helpers"))
from judging import PLAIN, TORCH_OPS, kernel  # type: ignore[import-not-found]

DEVICE = choose_device(None)
SPEED_SECONDS = 55
PAUSE_SECONDS = 0.1


@contextmanager
def judge_of(family: str) -> Iterator[Judge]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_judge(family_problem(family, DEVICE), Path(scratch)) as judge,
    ):
        yield judge


@contextmanager
def screenings_beside(judge: Judge) -> Iterator[list[Verdict]]:
    """A night's load: the other slots compile and screen configurations of the family's starter."""
    starter = Candidate.read(starter_paths(judge.problem.id, DEVICE.type)[0])
    space, screened, is_over = Space.of(starter), [], False

    def screen() -> None:
        while not is_over:
            with judge.screening_slot(0):
                values = space.draw(lambda _, options: random.choice(options))
                screened.append(judge.screen(starter.with_values(values)))
            with judge.slots.queue.released():
                time.sleep(PAUSE_SECONDS)

    tasks = [judge.slots.queue.start(screen, LATER) for _ in range(judge.slots.count - 1)]
    try:
        yield screened
    finally:
        is_over = True
        judge.slots.queue.results(tasks)


def compare(judge: Judge, name: str, candidate: Candidate, best: Candidate, runs: int) -> None:
    with screenings_beside(judge) as screened:
        verdicts = [judge.judge(candidate, best) for _ in range(runs)]
    gains = [verdict.over_best for verdict in verdicts if verdict.over_best]
    ratios = sorted(gain.ratio for gain in gains)
    print(
        f"{name}: {len(gains)} of {runs} passed, {statistics.median(g.after_us for g in gains):.1f} µs, "
        f"ratios {ratios[0]:.4f} to {ratios[-1]:.4f}, kept {sum(map(is_gain, gains))}, "
        f"beside {len(screened)} screenings"
    )


def noise(names: list[str], runs: int) -> None:
    """Each run is a new process, with new seeds and addresses."""
    for family in names or ["rmsnorm"]:
        with judge_of(family) as judge:
            kernels = {"starter": Candidate.read(starter_paths(family, DEVICE.type)[0])}
            kernels |= {"torch's op": kernel(TORCH_OPS[family])} if family in TORCH_OPS else {}
            for name, candidate in kernels.items():
                compare(judge, f"{family}, {name} against itself", candidate, candidate, runs)


def planted(names: list[str], runs: int) -> None:
    """The best so far is the same code, followed by about 3% of its time spent idle on the GPU."""
    source = TORCH_OPS["rmsnorm"]
    slowed = source.replace("kernel_fn", "quick") + (
        "\ndef kernel_fn(*args):\n    out = quick(*args)\n    torch.cuda._sleep(4000)\n    return out\n"
    )
    with judge_of("rmsnorm") as judge:
        compare(judge, "F.rms_norm against a slowed copy", kernel(source), kernel(slowed), runs)


def speed(names: list[str], runs: int) -> None:
    """Seconds for a Triton experiment, as in a search: new values, every stage, and timing beside the best.

    The families take turns until each has had its runs, or SPEED_SECONDS are over.
    """
    deadline = time.monotonic() + SPEED_SECONDS
    laps: dict[str, list[dict[str, float]]] = {family: [] for family in names or ["rmsnorm", "fused_mlp"]}
    with ExitStack() as stack, suppress(OutOfTime):
        judges = {family: stack.enter_context(judge_of(family)) for family in laps}
        searches = [experiments(judge, runs, deadline) for judge in judges.values()]
        for turn in itertools.zip_longest(*searches):
            for family, lap in zip(laps, turn, strict=True):
                laps[family] += [lap] if lap else []
    for family, done in laps.items():
        stages = dict.fromkeys(name for lap in done for name in lap)
        medians = {name: statistics.median(lap.get(name, 0.0) for lap in done) for name in stages}
        print(f"{family}, median of {len(done)} experiments: {describe(medians) or 'none passed in time'}")


def experiments(judge: Judge, runs: int, deadline: float) -> Iterator[dict[str, float]]:
    """The seconds of each, or nothing for one that fails. The first fills the caches, and does not count."""
    family = judge.problem.id
    path = starter_path(family, "triton")
    assert path is not None
    starter = Candidate.read(path)
    space = Space.of(starter)
    for number, values in enumerate([{}, *itertools.islice(space.neighbours(space.normal({})), runs)]):
        start = time.monotonic()
        verdict = judge.judge(starter.with_values(values), starter, deadline)
        lap = {"in all": time.monotonic() - start} | verdict.seconds
        print(f"{family}, {space.describe(values)}: {verdict.correctness}, {describe(lap)}")
        yield lap if number and verdict.correctness == "PASS" else {}


def describe(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items())


def honest(names: list[str], runs: int) -> None:
    """The five stages on right kernels. A name such as rmsnorm:cuda picks one kernel of a family."""
    for family, _, only in (name.partition(":") for name in names or families()):
        backends = [name for name in STARTER_FOLDERS if name in ("triton", DEVICE.type)]
        kernels = {
            f"{name} starter": Candidate.read(path)
            for name in backends
            if (path := starter_path(family, name))
        }
        if family in PLAIN:
            kernels["plain PyTorch"] = kernel(PLAIN[family])
        kernels |= {"torch's op": kernel(TORCH_OPS[family])} if family in TORCH_OPS else {}
        with judge_of(family) as judge:
            for name, candidate in (item for item in kernels.items() if item[0].startswith(only)):
                passed = 0
                for done, fault in enumerate(judge.check(candidate, runs), 1):
                    passed += not fault
                    if fault or done % 5 == 0 or done == runs:
                        print(f"{family}, {name}: {passed} of {done} passed. {fault}")


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (noise, planted, speed, honest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    print(f"{device_name(DEVICE)}, torch {torch.__version__}")
    measures[options.measure](options.families, options.runs)
