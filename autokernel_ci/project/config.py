"""Reads `[tool.autokernel]` from the `pyproject.toml` of the working directory."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from autokernel_ci.project.runs import Run
from autokernel_ci.project.source_folder import SourceFolder
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.pyproject import parse_pyproject
from autokernel_ci.runtime.store import kernel_folders, merged_files
from autokernel_ci.runtime.text import decode

MAX_BYTES = 1 << 20
SCRATCH = ".autokernel"
EXAMPLE = '[tool.autokernel.workloads.chat]\nfactory = "workloads.py:chat"'


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
    )


def _fraction(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"it is a fraction between 0 and 1, such as 0.05 for 5%, not {value:g}")
    return value


Threshold = Annotated[float, AfterValidator(_fraction)]


class WorkloadConfig(_Table):
    factory: str | None = None
    step: Literal["inference", "train"] = "inference"
    run: Run = "eager"
    outputs: list[str] | None = Field(None, min_length=1)
    unread_padding: bool = False
    autocast: Literal["bfloat16", "float16"] | None = None
    # A Hugging Face model, in place of a factory:
    model: str | None = Field(None, min_length=1)
    batch: int = Field(4, ge=1)
    length: int = Field(512, ge=1)
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    # For the gate alone. It says nothing of what runs, so no repr or dump, and no digest of one, holds it.
    threshold: Threshold | None = Field(None, repr=False, exclude=True)

    @property
    def declared(self) -> dict[str, Any]:
        """What its user tells `apply`, as keywords. The gate may hand them to a base's own, older package."""
        return {"outputs": self.outputs} | ({"unread_padding": True} if self.unread_padding else {})

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.factory is None) == (self.model is None):
            raise ValueError("give either `factory` or `model`")
        if self.factory is not None:
            if not re.fullmatch(r".+:\w+", self.factory):
                raise ValueError(
                    f'factory {self.factory!r} is not like "file.py:name" or "package.module:name"'
                )
            if extra := self.model_fields_set & {"batch", "length", "dtype", "weights"}:
                raise ValueError(f"`{min(extra)}` goes with `model`; a factory builds its own inputs")
        return self


class Prices(_Table):
    """Dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_write: float | None = Field(None, ge=0)  # by default 1.25 times the input's
    cache_read: float | None = Field(None, ge=0)  # by default a tenth of it


class PullRequests(_Table):
    max_open: int = Field(default=3, ge=1)  # for each device
    labels: list[str] = []
    reviewers: list[str] = []  # logins, or teams as "organisation/team"
    draft: bool = False


class Gate(_Table):
    threshold: Threshold = 0.03
    memory_threshold: Threshold | None = None  # by default, the workload's threshold
    ignore: list[str] = ["docs/", "*.md", "*.rst", "LICENSE*", "baselines/*.json"]
    fail_on_inconclusive: bool = False
    benchmarks: list[str] = []  # pytest's arguments for a pytest-benchmark suite


class Config(_Table):
    version: Literal[1] = 1
    root: str = "."
    agent: Literal["search", "claude", "command"] | None = None
    agent_command: list[str] | None = Field(None, min_length=1)
    agent_paths: list[str] = []
    agent_env: list[str] = []
    claude_model: str = "claude-opus-5-6"
    claude_effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    site_minutes: float = Field(10, gt=0)
    site_tokens: int = Field(3_000_000, gt=0)
    night_tokens: int = Field(15_000_000, gt=0)
    site_dollars: float | None = Field(None, gt=0)
    night_dollars: float | None = Field(None, gt=0)
    prices: Prices | None = None
    min_speedup: float = Field(1.01, ge=1)
    compare_compile: bool = True
    read_only: list[str] = []
    require_isolation: bool = True
    pull_requests: PullRequests = PullRequests()
    gate: Gate = Gate()
    workloads: dict[str, WorkloadConfig] = {}

    def data_paths(self, folder: Path) -> list[Path]:
        """The paths in `read-only`, and the models that may be folders. Links are left unresolved."""
        names = [*self.read_only, *(entry.model for entry in self.workloads.values() if entry.model)]
        return [configured_path(folder, name) for name in names]

    def threshold_of(self, workload: str) -> float:
        """The change that counts, for the gate and for drift from a baseline."""
        entry = self.workloads.get(workload)
        return (entry.threshold if entry else None) or self.gate.threshold

    @model_validator(mode="after")
    def _priced(self) -> Self:
        if (self.site_dollars or self.night_dollars) and self.prices is None:
            raise ValueError("a budget in dollars needs `prices = { input = ..., output = ... }`")
        return self

    @field_validator("workloads")
    @classmethod
    def _plain_names(cls, workloads: dict[str, WorkloadConfig]) -> dict[str, WorkloadConfig]:
        for name in workloads:  # they become parts of paths and branch names
            if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
                raise ValueError(f"the name {name!r} must be up to 64 letters, digits, - and _")
        return workloads


def configured_path(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(name)))


@dataclass(frozen=True)
class Project:
    folder: Path
    config: Config

    @property
    def root(self) -> Path:
        """The folder that holds `kernels/` and `reports/`."""
        return (self.folder / self.config.root).resolve()

    def visible(self) -> list[Path]:
        """What a worker may read, beyond the installed software."""
        kernels = {
            folder: None for file in merged_files(self.root / "kernels") for folder in kernel_folders(file)
        }
        paths = [
            *(SourceFolder(self.folder), SourceFolder(self.root)),
            *(self.folder / "pyproject.toml", self.folder / SCRATCH / "work"),
            *(path for kernel in kernels for path in kernel.rglob("*") if _is_plain_file(path)),
            *self.config.data_paths(self.folder),
        ]
        return [path for path in paths if path.exists()]

    def scratch(self, *parts: str) -> Path:
        """A folder for working files, under one that git ignores."""
        folder = self.folder.joinpath(SCRATCH, *parts)
        folder.mkdir(parents=True, exist_ok=True)
        ignore = self.folder / SCRATCH / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
        return folder

    def workload_names(self, only: str | None = None) -> list[str]:
        names = list(self.config.workloads)
        if not names:
            raise CannotRun(f"pyproject.toml has no workloads. Add one, such as:\n{EXAMPLE}")
        if only is not None and only not in names:
            raise CannotRun(f"no workload is named {only!r}; pyproject.toml has {', '.join(names)}")
        return names if only is None else [only]


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


class NotConfigured(CannotRun):
    pass


def project_if_configured(folder: Path) -> Project | None:
    try:
        return load_project(folder)
    except NotConfigured:
        return None


def _configured_above(folder: Path) -> Path | None:
    """The nearest folder around this one that holds a project, for a message."""
    for parent in folder.resolve().parents:
        with contextlib.suppress(OSError, CannotRun), (parent / "pyproject.toml").open("rb") as file:
            parse_config(file.read(MAX_BYTES + 1))
            return parent
    return None


def load_project(folder: Path) -> Project:
    path = folder / "pyproject.toml"
    if not path.is_file():
        if above := _configured_above(folder):
            raise NotConfigured(f"{folder} has no pyproject.toml. Run from {above}")
        raise NotConfigured(
            f"{folder} has no pyproject.toml. Run from your repository's root, with:\n{EXAMPLE}"
        )
    with path.open("rb") as file:
        return Project(folder.resolve(), parse_config(file.read(MAX_BYTES + 1)))


def parse_config(pyproject: bytes) -> Config:
    if len(pyproject) > MAX_BYTES:
        raise CannotRun(f"pyproject.toml is larger than {MAX_BYTES >> 20} MiB")
    try:
        tools = parse_pyproject(pyproject).get("tool")
    except UnicodeDecodeError as error:
        raise CannotRun(f"pyproject.toml is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise CannotRun(
            f"pyproject.toml is not valid TOML: {error}{_quoted_line(pyproject, error)}"
        ) from error
    if not isinstance(tools, dict) or "autokernel" not in tools:
        for name in tools if isinstance(tools, dict) else ():
            if re.fullmatch(r"auto.?kernels?(.?ci)?", name, re.IGNORECASE):
                raise CannotRun(f"pyproject.toml: rename [tool.{name}] to [tool.autokernel]")
        raise NotConfigured(f"pyproject.toml has no [tool.autokernel] table. Add one, such as:\n{EXAMPLE}")
    try:
        return Config.model_validate(tools["autokernel"])
    except ValidationError as error:
        raise CannotRun("pyproject.toml: " + "; ".join(map(_explain, error.errors()[:5]))) from error


def _quoted_line(pyproject: bytes, error: tomllib.TOMLDecodeError) -> str:
    """With escapes, since the fault may be a no-break space or a curly quote from a web page."""
    place = re.search(r"at line (\d+)", str(error))
    if place is None:
        return ""
    line = decode(pyproject).split("\n")[int(place[1]) - 1].removesuffix("\r")
    return f": {line!a:.120}"


def _advice(key: str, table: str) -> str:
    """`table` is the top-level key under which `key` was found, if any."""
    tables: dict[str, type[_Table]] = {
        "": Config,
        "workloads": WorkloadConfig,
        "gate": Gate,
        "pull-requests": PullRequests,
    }
    known = {
        name: [field.alias or "" for field in kind.model_fields.values()] for name, kind in tables.items()
    }
    homes = [
        f"[tool.autokernel{'.' * bool(name)}{name}{'.NAME' * (name == 'workloads')}]"
        for name in known
        if key in known[name]
    ]
    if homes:
        return f"it belongs under {' or '.join(homes)}"
    keys = known[table]
    close = difflib.get_close_matches(key, keys, n=1)
    return f"did you mean {close[0]}?" if close else f"keys: {', '.join(keys)}"


def _explain(problem: Mapping[str, Any]) -> str:
    where = ".".join(["tool.autokernel", *map(str, problem["loc"])])
    if problem["type"] == "extra_forbidden" and problem["loc"][0] == "prices":
        return f"unknown key {where} (keys: input, output, cache-write, cache-read)"
    if problem["type"] == "missing":
        return f"{where} is missing"
    if problem["type"] == "extra_forbidden":
        *tables, key = problem["loc"]
        return f"unknown key {where} ({_advice(key, tables[0] if tables else '')})"
    if problem["type"] in ("dict_type", "model_type"):
        return f"{where}: it should be a table, not {problem['input']!r:.80}"
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}"
    return f"{where}: {problem['msg'].lower()}, not {problem['input']!r:.80}"
