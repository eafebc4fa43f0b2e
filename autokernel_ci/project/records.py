"""What a night measured, as it is stored and reported."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from autokernel_ci.project.runs import Run
from autokernel_ci.runtime.kernel_file import Scalar
from autokernel_ci.runtime.recipe import SUFFIX

Correctness = Literal["PASS", "FAIL", "TIMEOUT", "CRASH"]
# How a reason starts when the verdict says nothing against the kernel.
UNTIMED = "could not be timed"
UNCHECKED = "could not check"
SCREENED = "screened"  # how it starts when the figures are from a screening, which is no verdict
Bound = Literal["compute", "memory", "launch"]
# Safe as one part of a path and of a branch name.
Slug = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$")]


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

    @property
    def is_untimed(self) -> bool:
        """It was right, but its times could not be trusted."""
        return self.correctness != "PASS" and self.reason.startswith(UNTIMED)

    @property
    def is_screening(self) -> bool:
        return self.correctness == "PASS" and self.reason.startswith(SCREENED)

    @property
    def is_wrong(self) -> bool:
        """A crash, or a doubt about its timing, may be the machine's doing."""
        return self.correctness == "FAIL" and not self.has_no_verdict

    @property
    def has_no_verdict(self) -> bool:
        return self.is_untimed or self.reason.startswith(UNCHECKED)


class Roofline(Record):
    """The mean call at a site, against ceilings measured on the device."""

    flops: float
    bytes: float
    peak_flops: float  # per second
    peak_bytes: float  # per second

    @property
    def floor_us(self) -> float:
        return 1e6 * max(self.flops / self.peak_flops, self.bytes / self.peak_bytes)

    @property
    def limit(self) -> Bound:
        """The ceiling that sets the floor."""
        return "compute" if self.flops / self.peak_flops > self.bytes / self.peak_bytes else "memory"


class Cost(Record):
    """What the agent's turn at one site took."""

    agent: str
    minutes: float = 0
    model: str | None = None
    input_tokens: int = 0  # cached ones included
    output_tokens: int = 0
    dollars: float | None = None  # None without prices


class RunAdvice(Record):
    """A way of running a workload that surely gains more than the night's kernels."""

    run: Run
    speedup: Speedup  # with no kernels, over the workload as it runs with the bindings merged so far


class Winner(Record):
    """A kernel that passed every stage of the judge at its site, and is faster there.

    This one record goes from the judge to the pull request. The whole job's figures make it an Improvement.
    """

    site: Slug
    digest: str = ""  # of the candidate, as in `results.tsv`
    kind: str = "module"  # of the binding's target; a "region" works only under torch.compile
    outputs: list[str] | None = None  # if the binding drops all others, what `apply` must be given
    backend: str  # triton, cuda, cpu or pytorch
    values: dict[str, Scalar]
    guard: list[str]  # the conditions under which the kernel runs, in words
    site_speedup: Speedup  # one call, over the original
    stop_reason: str
    cost: Cost | None = None
    notes: list[str]  # caveats for the reviewer, such as another tenant on the card
    # These two are stored as files of their own.
    files: dict[str, bytes] = Field(default_factory=dict, exclude=True, repr=False)  # kernel and binding
    experiments: list[Experiment] = Field(default_factory=list, exclude=True, repr=False)

    @field_validator("files", "experiments", mode="before")
    @classmethod
    def _never_from_json(cls, value: object, info: ValidationInfo) -> object:
        """A record that came from another job must not bring files past the checks of their names."""
        if info.mode == "json":
            return {} if info.field_name == "files" else []
        return value


class SizeGain(Record):
    """A pull request's speed on the inputs of one size, or on the whole step."""

    size: str  # the dtypes and shapes; empty for the whole step
    count: int  # of such inputs in a step. Times are for one of them
    over_today: Speedup  # over the job as it runs with what has been merged so far
    over_free: Speedup | None = None  # over the best free way, if one was looked for


class Evidence(Record):
    """Today's way, the best free way and a pull request, from one interleaved run."""

    step: SizeGain
    sizes: list[SizeGain] = []  # from the smallest up. Empty for one size, or for a step in one CUDA graph
    free_way: str = ""  # the best free way, in words


class RecipeChoice(Record):
    """A recipe that a night has chosen."""

    text: str  # of its `recipe.json`
    is_merged: bool = False  # if not, a pull request that rests on it adds that file
    first_step_seconds: float = 0  # what compiling it took on one core
    tried: dict[str, str] = {}  # each way that was tried, in words, with its time or its fault


class JobGain(Record):
    """What a pull request gains on the whole job. Stored as `improvement.json` beside its report."""

    version: Literal[1] = 1
    site: Slug
    workload: str
    run: str  # as in the config
    device: Slug
    device_name: str
    versions: dict[str, str]
    # One step, over the model with what has been merged so far. A kernel's is on top of its `recipe`.
    model_speedup: Speedup
    together_speedup: Speedup | None = None  # over today, with all else that its night found
    evidence: Evidence | None = None  # None in a record from before there were recipes
    recipe: RecipeChoice | None = None  # under which it was measured
    peak_mb: float | None = None  # the most that a step has allocated, weights included, with it
    original_peak_mb: float | None = None  # the same for today's way
    error: float  # of the model's outputs with it, by norm, against higher precision
    original_error: float  # the same without it
    notes: list[str]  # caveats for the reviewer

    @property
    def sites(self) -> list[str]:
        """The sites that share its pull request."""
        return [self.site]

    @property
    def subject(self) -> str:
        return _subject_of(self.site)

    @property
    def carries_recipe(self) -> bool:
        """Whether it is a kernel whose pull request adds its recipe too."""
        return self.subject == "kernel" and self.recipe is not None and not self.recipe.is_merged

    @property
    def over_today(self) -> Speedup:
        """What merging its pull request gains, with any recipe that it carries."""
        return self.evidence.step.over_today if self.evidence else self.model_speedup

    @property
    def over_free(self) -> Speedup | None:
        return self.evidence.step.over_free if self.evidence else None

    @property
    def own_speedup(self) -> Speedup:
        """Without the gain of a recipe that it carries, so that a list of gains counts that once."""
        return self.model_speedup if self.carries_recipe else self.over_today


class RecipeImprovement(JobGain):
    """A recipe that made a job faster."""

    kind: Literal["recipe"] = "recipe"
    evidence: Evidence
    recipe: RecipeChoice


class Improvement(Winner, JobGain):
    """A kernel that made a whole model faster."""

    target: str  # the class or function replaced
    family: str | None
    share: float  # of the workload's time, with nested sites
    calls: int  # in one step
    bound: Bound
    cases: list[str]
    roofline: Roofline
    overlaps: list[str] = []  # the sites that it runs inside, or that run inside it
    # If its gain was proved only with other kernels: all of their sites. The first names the branch, and the
    # figures below are of the whole bundle.
    bundle: list[Slug] = []
    # These four are in records that have no `evidence`.
    compile_speedup: Speedup | None = None  # torch.compile alone, over the baseline of `model_speedup`
    compile_run: Run = "compile"  # how that ran: in a CUDA graph if the workload does
    eager_speedup: Speedup | None = None  # eager with no kernels, likewise; None where that is the baseline
    run_advice: RunAdvice | None = None

    @property
    def sites(self) -> list[str]:
        """The sites whose kernels `model_speedup` was measured with, and which share its pull request."""
        return self.bundle or [self.site]


class Unbinding(Record):
    """A merged kernel or recipe that has become wrong, or slower than the original."""

    site: Slug
    reason: str

    @property
    def subject(self) -> str:
        return _subject_of(self.site)


def _subject_of(site: str) -> str:
    return "recipe" if site.endswith(SUFFIX) else "kernel"


class Figures(Record):
    """One step of a workload as the user runs it, with the merged kernels."""

    run: str
    inputs: str  # shapes and dtypes: figures for other inputs do not compare
    step_us: float = Field(gt=0, allow_inf_nan=False)
    noise: float  # half the width of the time's 99% interval, as a fraction of it
    original_us: float  # with no kernels
    peak_mb: float | None = None


class SiteOutcome(Record):
    """What a night did at one site."""

    id: Slug
    family: str | None = None
    share: float  # of the workload's time, with nested sites
    outcome: str  # in words
    roofline: Roofline | None = None
    original_us: float | None = None  # of a mean call
    best_us: float | None = None  # with the best kernel so far, if one has been confirmed
    experiments: int = 0  # of this night
    cost: Cost | None = None  # None if it had no turn


class WorkloadOutcome(Record):
    name: Slug
    figures: Figures | None = None  # None if it could not be measured
    together: Speedup | None = None  # of all the night's improvements, over `figures`
    run_advice: RunAdvice | None = None
    sites: list[SiteOutcome] = []  # by share; empty if it could not be profiled
    drift: list[str] = []  # how it differs from the accepted baseline


class Night(Record):
    """One night on one device. Stored on the data branch, as `nights/<device>/<time>.json`."""

    version: Literal[1] = 1
    started: AwareDatetime
    commit: str
    device: Slug
    device_name: str
    versions: dict[str, str]
    workloads: list[WorkloadOutcome] = []
    improvements: list[Improvement] = []
    recipes: list[RecipeImprovement] = []
    unbindings: list[Unbinding] = []
    cleared: list[Slug] = []  # merged kernels that passed at their sites, and surely still gain
    obsolete: dict[str, str] = {}  # for a site whose open pull request no longer holds, the reason
    accept_baseline: bool = False  # the user asked for its figures to become the baseline
    notes: list[str] = []
    failures: list[str] = []  # why the night is not what it should have been

    @property
    def gains(self) -> list[JobGain]:
        return [*self.recipes, *self.improvements]

    def extended(
        self, failures: Iterable[str] = (), notes: Iterable[str] = (), obsolete: Mapping[str, str] = {}
    ) -> Self:
        return self.model_copy(
            update={
                "failures": list(dict.fromkeys([*self.failures, *failures])),
                "notes": list(dict.fromkeys([*self.notes, *notes])),
                "obsolete": {**self.obsolete, **obsolete},
            }
        )
