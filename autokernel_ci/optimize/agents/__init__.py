"""Agents propose candidates. They decide nothing."""

from typing import Protocol

from autokernel_ci.optimize.agents.search import SearchAgent
from autokernel_ci.optimize.loop import Loop
from autokernel_ci.project.config import Config
from autokernel_ci.runtime.errors import CannotRun


class Agent(Protocol):
    def obstacle(self, family: str | None, device_type: str, needs_gradients: bool) -> str:
        """Why it can do nothing at such a site; empty if it can."""

    def run(self, loop: Loop) -> None:
        """Call `loop.experiment` until that raises Stop, or until there is nothing left to try."""


def make_agent(config: Config, name: str | None = None) -> Agent:
    name = name or config.agent or "search"
    if name != "search":
        raise CannotRun(f"the agent {name!r} is not in this release, which has `search`")
    return SearchAgent()
