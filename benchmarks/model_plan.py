"""Reads an argument such as `gpt2@6x896:eager,ours`: a job, its batch and length, and its contenders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autokernel_ci.project.config import Project, WorkloadConfig
from benchmarks.jobs import JOBS
from benchmarks.model_ways import default_ways, switches
from benchmarks.resized import resized


@dataclass(frozen=True)
class Plan:
    name: str  # the job's, with any other size
    project: Project  # which has a workload of that name
    ways: list[str]


def known_jobs(project: Project) -> dict[str, WorkloadConfig]:
    """The project's workloads go before the nine jobs."""
    return {
        key: WorkloadConfig.model_validate(entry) for key, entry in JOBS.items()
    } | project.config.workloads


def read_plan(argument: str, project: Project, ways: Sequence[str] = (), tiny: bool = False) -> Plan:
    """`ways` are for an argument that names none."""
    parts = re.fullmatch(r"(([\w-]+)(?:@([1-9]\d*)x([1-9]\d*))?)(?::(.+))?", argument)
    if parts is None:
        raise ValueError(f"{argument!r} is not like gpt2, gpt2@6x896 or gpt2@6x896:eager,ours+whole")
    name, job, batch, length, listed = parts.groups()
    configs = known_jobs(project)
    if job not in configs:
        raise ValueError(f"there is no job {job!r}, only {', '.join(configs)}")
    try:
        factory = resized(configs[job].factory, tiny, (int(batch), int(length)) if batch else None)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    ways = listed.split(",") if listed else ways or default_ways(job, configs[job].run)
    distinct = {switches(way): way for way in ways}
    # Each contender's own switches say how it runs.
    entry = configs[job].model_copy(update={"factory": factory, "run": "eager"})
    config = project.config.model_copy(update={"workloads": {name: entry}})
    return Plan(name, Project(project.folder, config), list(distinct.values()))
