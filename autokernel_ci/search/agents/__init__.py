"""Agents propose candidates. They decide nothing."""

from typing import Protocol

from autokernel_ci.judge.policy import check_may_run_new_code
from autokernel_ci.project.config import Project
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.search.agents.credentials import has_credentials
from autokernel_ci.search.agents.search import SearchAgent
from autokernel_ci.search.loop import Loop


class Agent(Protocol):
    """One object serves a whole night, site after site."""

    name: str
    writes_kernels: bool  # if not, it only tunes starters, and may do so at all sites at once

    def obstacle(
        self, family: str | None, device_type: str, needs_gradients: bool, has_own_starter: bool = False
    ) -> str:
        """Why it can do nothing at such a site; empty if it can."""

    def run(self, loop: Loop) -> None:
        """Run experiments until that raises Stop, or until there is nothing left to try."""


def agent_name(project: Project, name: str | None = None, has_key: bool = False) -> str:
    """With `has_key`, the job that runs the agent will have credentials though this one has none."""
    name = name or project.config.agent or ("claude" if has_key or has_credentials() else "search")
    if name not in ("search", "claude", "command"):
        raise CannotRun(f"--agent takes search, claude or command, not {name!r}")
    return name


def make_agent(project: Project, name: str | None = None) -> Agent:
    name = agent_name(project, name)
    if name == "search":
        return SearchAgent()
    check_may_run_new_code(project.config)
    if name == "command":
        from autokernel_ci.search.agents.command import CommandAgent

        return CommandAgent(project)
    assert name == "claude"
    if not has_credentials():
        raise CannotRun("the claude agent needs ANTHROPIC_API_KEY. The search agent needs no key")
    from autokernel_ci.search.agents.claude import ClaudeAgent

    return ClaudeAgent(project)
