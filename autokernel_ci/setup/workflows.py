"""Renders the workflows and the action that installs the package."""

import json
import re
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.requirements import TORCH_INDEX

NIGHTLY = ".github/workflows/autokernel-nightly.yml"
GATE = ".github/workflows/autokernel-gate.yml"
ACTION = ".github/actions/autokernel-ci/action.yml"
CHECK = "autokernel gate"  # the job that a repository requires
MAX_MINUTES = 24 * 60
MAX_TEXT = 1000
PINNED = {
    name: f"{name}@{commit} # {tag}"
    for name, tag, commit in (
        ("actions/checkout", "v7.0.1", "3d3c42e5aac5ba805825da76410c181273ba90b1"),
        ("actions/create-github-app-token", "v3.1.1", "1b10c78c7865c340bc4f6099eb2f838309f1e8c3"),
        ("actions/download-artifact", "v8.0.1", "3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c"),
        ("actions/setup-python", "v7.0.0", "5fda3b95a4ea91299a34e894583c3862153e4b97"),
        ("actions/upload-artifact", "v7.0.0", "bbbca2ddaa5d8feaa63e36b76fdaad77386f024f"),
    )
}


@dataclass(frozen=True)
class WorkflowSettings:
    source: str
    runners: tuple[str, ...] = ("gpu",)
    light_runner: str = "ubuntu-latest"
    device: str = "cuda"
    minutes: float = 120
    folder: str = "."  # the project's, from the top of the repository
    python_version: str = "3.12"
    requirements: str = ""
    submodules: bool = False
    action: str = "./" + ACTION.removesuffix("/action.yml")

    def __post_init__(self) -> None:
        for label in (*self.runners, self.light_runner):  # they become parts of paths and artifacts' names
            if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", label, re.ASCII):
                raise CannotRun(
                    f"the runner label {label!r:.80} must be up to 64 letters, digits, -, _ and dots. "
                    "Give --runner once for each type of GPU"
                )
        if len({label.lower() for label in self.runners}) < len(self.runners):
            raise CannotRun("--runner names one label twice")
        if self.device not in ("cuda", "cpu"):
            raise CannotRun(f"--device takes cuda or cpu here, not {self.device!r:.80}")
        if not 0 < self.minutes <= MAX_MINUTES:
            raise CannotRun(f"--minutes must be more than 0 and at most {MAX_MINUTES}, not {self.minutes:g}")
        for what, text in (("the source", self.source), ("the project's folder", self.folder)):
            # Actions evaluates an expression even inside quotes.
            if "${{" in text or not text.isprintable() or len(text) > MAX_TEXT:
                raise CannotRun(
                    f"{what} cannot go in a workflow: it must be up to {MAX_TEXT} printable "
                    "characters, without ${{"
                )


def render(template: str, settings: WorkflowSettings) -> str:
    """`template` is nightly, gate or action."""
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        # The usual braces belong to Actions.
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
    )
    environment.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)  # JSON is YAML
    environment.filters["number"] = "{:g}".format
    return environment.get_template(f"{template}.yml.jinja").render(
        settings=settings, pinned=PINNED, check=CHECK, torch_index=TORCH_INDEX
    )
