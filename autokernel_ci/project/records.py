"""What a night measured, as it is stored and reported."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from autokernel_ci.runtime.kernel_file import Scalar

Correctness = Literal["PASS", "FAIL", "TIMEOUT", "CRASH"]
Bound = Literal["compute", "memory", "launch"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Speedup(Record):
    """Time before over time after, from interleaved pairs, with a 99% confidence interval."""

    ratio: float
    low: float
    high: float
    before_us: float
    after_us: float
    pairs: int


class Experiment(Record):
    """One row of `results.tsv`, with the columns in order. Row 0 is the original."""

    experiment: int
    tag: str
    kernel_type: str  # the family, or "custom"
    throughput_tflops: float | None = None  # figures are None when nothing was timed
    latency_us: float | None = None
    pct_peak: float | None = None
    speedup_vs_pytorch: float | None = None
    correctness: Correctness
    peak_vram_mb: float | None = None
    description: str
    kept: bool = False
    reason: str = ""  # why it failed, or why it was kept or reverted
    candidate: str = ""  # a digest of the source and its values
    seed: int | None = None
    seconds: float | None = None
    resources: str = ""  # from the compiler: registers, spills, shared memory, occupancy


class Roofline(Record):
    """The mean call at a site, against ceilings measured on the device."""

    flops: float
    bytes: float
    peak_flops: float  # per second
    peak_bytes: float  # per second

    @property
    def floor_us(self) -> float:
        return 1e6 * max(self.flops / self.peak_flops, self.bytes / self.peak_bytes)


class Cost(Record):
    """What the agent's turn at one site took."""

    agent: str
    minutes: float = 0
    model: str | None = None
    input_tokens: int = 0  # cached ones included
    output_tokens: int = 0
    dollars: float | None = None  # None without prices


class Improvement(Record):
    """A kernel that made a whole model faster. Stored as `improvement.json` beside its report."""

    version: Literal[1] = 1
    site: str  # letters, digits, ".", "_" and "-": safe in a path and in a branch name
    target: str  # the class or function replaced
    family: str | None
    backend: str  # triton, cuda, cpu or pytorch
    values: dict[str, Scalar]
    workload: str
    run: str  # eager, compile or cuda-graph
    device: str  # a slug, as safe as `site`
    device_name: str
    versions: dict[str, str]
    share: float  # of the workload's time, with nested sites
    calls: int  # in one step
    bound: Bound
    cases: list[str]
    guard: list[str]  # the conditions under which the kernel runs, in words
    roofline: Roofline
    site_speedup: Speedup  # one call, over the original
    model_speedup: Speedup  # one step, over the model with the bindings merged so far
    together_speedup: Speedup | None = None  # with the other kernels of its night as well
    compile_speedup: Speedup | None  # torch.compile alone, over that same baseline
    error: float  # of the model's outputs with the kernel, by norm, against higher precision
    original_error: float  # the same without it
    stop_reason: str
    cost: Cost | None = None
    notes: list[str]  # caveats for the reviewer, such as another tenant on the card
