"""The `claude` agent: a tool loop in which a model writes kernels and the judge answers."""

import contextlib
import json
import logging
from dataclasses import dataclass, field
from typing import Any

from anthropic.types import Message, MessageParam

from autokernel_ci.project.config import Project
from autokernel_ci.search.agents.briefing import program_text
from autokernel_ci.search.agents.claude_api import MAX_REPLY, Api, Hopeless, TooLong
from autokernel_ci.search.agents.claude_tools import DEFINITIONS, Files, listing, run_tools
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.budget import Budget
from autokernel_ci.search.loop import IDEA, Loop, Stop

CONTEXT_WINDOW = 200_000  # tokens. Some models hold more, but every call pays for the whole history
HIDDEN_PROMPT = 1000  # tokens that the API adds to explain tools
MAX_WASTED = 3  # replies in a row that could not be used
TOOL_NOTES = """
## Your tools

Your files are held for you, and there is no shell. Change them with `write_file` or `edit_file`, then
call `experiment`. Calls in one reply run in order, so send the change and its experiment together.
`tune` searches the TUNABLES, and `restore_best` then gives you the winner. Your thinking counts against
the time. Nobody is there to answer questions: a reply with no tool call ends your turn at this site,
and its last line is shown to the engineer.
"""
log = logging.getLogger(__name__)


@dataclass
class Conversation:
    """It only ever grows, as the API and its cache require."""

    tokens: int  # an upper bound: the API's last count, and one for each byte added since
    messages: list[MessageParam] = field(default_factory=list)

    def tell(self, content: Any) -> None:
        self.messages.append({"role": "user", "content": content})
        self.tokens += _bytes(content)

    def hear(self, reply: Message, tokens: int) -> None:
        """The API may send a blank text block, but does not accept one."""
        content = [block for block in reply.content if block.type != "text" or block.text.strip()]
        self.messages.append(reply.model_copy(update={"content": content}).to_param())
        self.tokens = tokens


class ClaudeAgent:
    name, writes_kernels = "claude", True

    def __init__(self, project: Project) -> None:
        system = f"{program_text(project).rstrip()}\n{TOOL_NOTES}"
        self._preamble = HIDDEN_PROMPT + _bytes([system, DEFINITIONS])
        self._budget = Budget(project.config)
        self._api = Api(project.config, self._budget, system, DEFINITIONS)
        self._hopeless = ""

    def obstacle(
        self, family: str | None, device_type: str, needs_gradients: bool, has_own_starter: bool = False
    ) -> str:
        return ""

    def run(self, loop: Loop) -> None:
        self._budget.begin_site()
        workbench = Workbench(loop)
        if self._hopeless:
            with contextlib.suppress(Stop):
                workbench.tune_starters()
            raise Hopeless(self._hopeless)
        workbench.tune_starters()
        try:
            self._converse(workbench)
        except Hopeless as stop:
            self._hopeless = stop.detail
            raise

    def _converse(self, workbench: Workbench) -> None:
        files = workbench.best_files()
        conversation, wasted, why = self._begin(workbench, files), 0, ""
        while wasted < MAX_WASTED:
            workbench.loop.check_limits(IDEA)
            if len(conversation.messages) > 1 and conversation.tokens + MAX_REPLY > CONTEXT_WINDOW:
                conversation = self._begin(workbench, files)
            try:
                reply, tokens = self._api.reply(conversation.messages, conversation.tokens, workbench.loop)
                self._stop_if_over(reply)
                if reply.stop_reason == "model_context_window_exceeded":
                    raise TooLong
            except TooLong:
                conversation, wasted = self._begin(workbench, files), wasted + 1
                why = "the context window was full. Shorten program.md, or choose another claude-model"
                continue
            calls = [block for block in reply.content if block.type == "tool_use"]
            if reply.stop_reason == "tool_use" and calls:
                conversation.hear(reply, tokens.total)
                conversation.tell(run_tools(calls, workbench, files, self._api.redact))
                wasted = 0
            else:  # it may end inside a thought or a call, which the API would not take back
                reason = self._api.quote(reply.stop_reason)
                log.info("  the model's reply was cut off by %s", reason)
                conversation.tell(f"Your reply was cut off ({reason}) and is lost. Take a smaller step.")
                wasted += 1
                why = f"it was cut off by {reason}. Lower claude-effort, or choose another claude-model"
        raise Stop("agent error", f"{MAX_WASTED} replies in a row were of no use. The last time, {why}")

    def _begin(self, workbench: Workbench, files: Files) -> Conversation:
        """The brief lists every experiment so far, so a fresh conversation loses little."""
        which = "the best so far, or a starter" if files == workbench.best_files() else "as you left them"
        conversation = Conversation(self._preamble)
        conversation.tell(
            f"{workbench.brief()}\n## Your files: {which}\n\n{listing(files)}\n\n"
            f"You have {workbench.seconds_left:.0f} s."
        )
        return conversation

    def _stop_if_over(self, reply: Message) -> None:
        if reply.stop_reason == "end_turn":
            text = "\n".join(block.text for block in reply.content if block.type == "text")
            raise Stop("finished", self._api.quote(text.strip().rpartition("\n")[2]))
        if reply.stop_reason == "refusal":
            details = reply.stop_details
            category = (details and details.category) or "no category"
            explanation = (details and details.explanation) or "no explanation was given"
            raise Stop("refusal", self._api.quote(f"{category}: {explanation}"))


def _bytes(content: object) -> int:
    return len(json.dumps(content))
