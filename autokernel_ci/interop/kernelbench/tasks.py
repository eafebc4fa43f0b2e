"""Finds KernelBench's problems, as text, in a checkout or in the Hugging Face data set."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from autokernel_ci.project.stored import read_limited
from autokernel_ci.runtime.errors import CannotRun, describe

DATA_SET = "ScalingIntelligence/KernelBench"
INSTALL = "pip install 'autokernel-ci[kernelbench]'"
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Task:
    """One problem's source. `Problem` is the judge's word for what is made of it."""

    name: str
    code: str
    level: int = 0  # 0: a file outside any level
    number: int = 0
    level_size: int = 0

    @property
    def slug(self) -> str:
        return re.sub(r"\W", "_", self.name, flags=re.ASCII)[:120]

    @property
    def label(self) -> str:
        return f"level{self.level}/{self.slug}" if self.level else self.slug

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code.encode()).hexdigest()[:16]


def read_source(path: Path, what: str) -> str:
    """With no byte-order mark, and with plain line ends."""
    if not path.is_file():
        raise CannotRun(f"there is no {what} file {path}")
    try:
        return decode_source(read_limited(path, MAX_BYTES))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise CannotRun(f"{path} is not UTF-8; save it as UTF-8") from error
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from error


def find_tasks(target: str, source: Path | None) -> list[Task]:
    """`target` is a file, a level such as "1", or a problem such as "1/23"."""
    named = re.fullmatch(r"(?:level)?([1-9]\d{0,3})(?:/(\d{1,6}))?", target, re.ASCII)
    if named is None:
        if not target.endswith(".py") and not Path(target).is_file():
            raise CannotRun(
                f"{target!r} is not a problem's file, a level such as 1, or a problem such as 1/23"
            )
        return [_from_file(Path(target))]
    level = int(named[1])
    tasks = _from_hub(level) if source is None else _from_checkout(source, level)
    chosen = [task for task in tasks if named[2] is None or task.number == int(named[2])]
    if not chosen:
        raise CannotRun(f"level {level} has no problem {named[2]}; it holds {len(tasks)}")
    return sorted(chosen, key=lambda task: (task.number, task.name))


def gather_tasks(targets: Sequence[str], source: Path | None) -> list[Task]:
    """Each problem once. Results are stored by label, so two problems may not share one."""
    found: dict[str, Task] = {}
    for task in (task for target in targets for task in find_tasks(target, source)):
        if found.setdefault(task.label, task).code != task.code:
            raise CannotRun(f"two different problems are named {task.label}; rename one")
    return list(found.values())


def shard_of(tasks: list[Task], shard: str) -> list[Task]:
    """Problems are dealt out in turn, since neighbours cost about the same."""
    parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard, re.ASCII)
    if parts is None or not 1 <= int(parts[1]) <= int(parts[2]):
        raise CannotRun(f"--shard takes I/N with I from 1 to N, such as 2/4, not {shard!r}")
    return tasks[int(parts[1]) - 1 :: int(parts[2])]


def _numbered(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.py") if re.match(r"\d+_", path.name, re.ASCII)]


def _from_file(path: Path) -> Task:
    code, folder = read_source(path, "problem"), path.absolute().parent
    level, siblings = re.fullmatch(r"level(\d+)", folder.name, re.ASCII), _numbered(folder)
    if level is None or path.absolute() not in siblings:
        return Task(path.stem, code)
    return Task(path.stem, code, int(level[1]), int(path.name.partition("_")[0]), len(siblings))


def _from_checkout(source: Path, level: int) -> list[Task]:
    for folder in (source / "KernelBench" / f"level{level}", source / f"level{level}"):
        if paths := _numbered(folder):
            return list(map(_from_file, paths))
    raise CannotRun(f"{source} has no problems in KernelBench/level{level} or level{level}")


def _from_hub(level: int) -> list[Task]:
    try:
        import pandas
        from huggingface_hub import hf_hub_download

        file = hf_hub_download(DATA_SET, f"data/level_{level}-00000-of-00001.parquet", repo_type="dataset")
        rows = pandas.read_parquet(file, columns=["name", "code", "problem_id"]).to_dict("records")
    except ImportError as error:
        raise CannotRun(f"the data set needs `{INSTALL}`. Or give a checkout with --source") from error
    except Exception as error:
        raise CannotRun(
            f"could not get level {level} of the data set {DATA_SET} ({describe(error, 200)}). "
            "Give a checkout with --source"
        ) from error
    return [
        Task(row["name"], decode_source(row["code"].encode()), level, int(row["problem_id"]), len(rows))
        for row in rows
    ]
