"""One stored result for each problem, so that shards and reruns combine. This needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from autokernel_ci.project.records import Correctness, Cost, Record, Slug
from autokernel_ci.project.stored import dump_record, parse_record, write_whole
from autokernel_ci.runtime.errors import CannotRun

SUFFIX = ".result.json"
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ProtocolResult(Record):
    """What one protocol says of a solution."""

    correctness: Correctness
    reason: str
    latency_us: Positive | None = None
    speedup: Positive | None = None  # over eager
    speedup_vs_compile: Positive | None = None


class Result(Record):
    version: Literal[1] = 1
    level: int = Field(ge=0)
    level_size: int = Field(ge=0)
    name: Slug
    digest: str  # of the problem's source
    device: Slug
    agent: Slug
    software: dict[str, str]
    finished: AwareDatetime
    status: Literal["judged", "unsolved", "skipped", "error"]
    note: str = ""
    family: str | None = None
    cost: Cost | None = None
    own_kernel: bool | None = None
    kernelbench: ProtocolResult | None = None
    strict: ProtocolResult | None = None

    @property
    def is_done(self) -> bool:
        return self.status in ("judged", "unsolved")

    @property
    def problem(self) -> str:
        """In a level it is the number, since KernelBench has renamed problems between its versions."""
        number = self.name.partition("_")[0]
        return number if self.level and number.isdecimal() else self.name


def solution_path(result: Path) -> Path:
    return result.with_name(result.name.removesuffix(SUFFIX) + ".py")


def read_result(path: Path) -> Result:
    return parse_record(Result, path.read_bytes(), str(path))


def write_result(path: Path, result: Result, solution: str | None) -> None:
    """The result comes last, so a run that is killed leaves none without its solution."""
    if solution is None:
        solution_path(path).unlink(missing_ok=True)
    else:
        write_whole(solution_path(path), solution.encode())
    write_whole(path, dump_record(result))


def read_results(folders: Sequence[Path]) -> list[Result]:
    """Of several for one problem, the latest that is done, or else the latest."""
    found: list[Result] = []
    for folder in folders:
        paths = sorted(folder.rglob(f"*{SUFFIX}"))
        if not paths:
            raise CannotRun(f"there are no results under {folder}; `kernelbench run` writes them")
        found += map(read_result, paths)
    found.sort(key=lambda result: (result.is_done, result.finished))
    return list({(r.device, r.agent, r.level, r.problem): r for r in found}.values())
