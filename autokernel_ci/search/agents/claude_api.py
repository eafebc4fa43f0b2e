"""One reply from the Messages API: streamed, paid for, retried, and over by the deadline."""

import asyncio
import itertools
import logging
import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import anthropic
from anthropic.types import Message, MessageParam, ToolParam

from autokernel_ci.project.config import Config
from autokernel_ci.search.agents.credentials import CREDENTIALS
from autokernel_ci.search.budget import Budget, Tokens
from autokernel_ci.search.loop import Loop, Stop

BASE_URL = "https://api.anthropic.com"
MAX_REPLY = 64_000  # tokens, thinking included
MIN_CALL_SECONDS = 10.0  # with less left, a reply could not be judged
TOKENS_A_SECOND = 100
STALL_SECONDS = 180.0  # with no event. Pings do not count
QUIET_SECONDS = 20.0  # a gap that a healthy stream may have when the time box closes
FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
MIN_SECRET = 8  # a shorter key is a placeholder for a gateway, and hiding it would garble kernels
log = logging.getLogger(__name__)


class Hopeless(Stop):
    """An error that neither waiting nor another site will mend."""

    def __init__(self, detail: str) -> None:
        super().__init__("agent error", detail)
        self.detail = detail


class TooLong(Exception):
    """The conversation does not fit the model's context window."""


@dataclass
class _Attempt:
    """As much of a reply as has arrived."""

    started: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    message: Message | None = None
    characters: int = 0

    def tokens(self) -> Tokens:
        if self.message is None:
            return Tokens()
        usage = self.message.usage
        # The count of output tokens comes last, and thought arrives only as a summary. So a broken
        # stream is charged for its text or for its seconds, whichever is more.
        guess = max(self.characters / 3, (self.heard - self.started) * TOKENS_A_SECOND)
        estimate = 0 if self.message.stop_reason else math.ceil(guess)
        return Tokens(
            usage.input_tokens or 0,
            usage.cache_creation_input_tokens or 0,
            usage.cache_read_input_tokens or 0,
            max(usage.output_tokens or 0, estimate),
        )


class Api:
    """One serves a whole night."""

    def __init__(self, config: Config, budget: Budget, system: str, tools: Sequence[ToolParam]) -> None:
        self._config, self._budget, self._system, self._tools = config, budget, system, tools
        self._keys = {name: key for name in CREDENTIALS if (key := os.environ.get(name, "").strip())}
        self._not_before = 0.0  # a Retry-After outlasts the site that got it
        self._has_answered = False

    def redact(self, text: str) -> str:
        for key in self._keys.values():
            text = text.replace(key, "[key]") if len(key) >= MIN_SECRET else text
        return text

    def quote(self, text: object) -> str:
        """The server's words, fit for a log or a report."""
        return " ".join(self.redact(str(text)).split())[:300]

    def reply(self, messages: Sequence[MessageParam], prompt: int, loop: Loop) -> tuple[Message, Tokens]:
        """A whole reply and what it took. `prompt` is an upper bound on the request's tokens."""
        started = time.monotonic()
        if loop.deadline - started < MIN_CALL_SECONDS:
            raise Stop("time")
        wait = self._not_before - started
        trouble = "it asked for a pause at an earlier site" if wait > 0 else ""
        for failures in itertools.count():
            if trouble:
                _pause(trouble, wait, loop.deadline)
            try:
                max_tokens, limit = self._budget.allowance(prompt, MAX_REPLY)
            except Stop as stop:
                raise (_outage(f"{trouble}; then {stop}") if failures else stop) from None
            attempt = _Attempt()
            try:
                asyncio.run(self._stream(messages, max_tokens, loop.deadline, attempt))
                trouble = "the stream was cut"
            except Stop:
                raise
            except TimeoutError:
                if time.monotonic() >= loop.deadline:
                    raise self._out_of_time(attempt, started, trouble) from None
                trouble = f"the stream stalled for {STALL_SECONDS:g} s"
            except anthropic.APIStatusError as error:
                trouble = self._passing_trouble(error)
                self._not_before = time.monotonic() + _retry_after(error)
            except Exception as error:  # the SDK's parser raises many kinds on a garbled stream
                trouble = self.quote(f"{type(error).__name__}: {error.__cause__ or error}")
            finally:
                self._budget.charge(attempt.tokens())
                loop.cost = self._budget.site_cost(loop.cost)
            if attempt.message and attempt.message.stop_reason:
                break
            backoff = min(FIRST_WAIT * 2 ** min(failures, 16), LONGEST_WAIT) * random.uniform(0.75, 1)
            wait = max(backoff, self._not_before - time.monotonic())
        assert attempt.message is not None
        self._has_answered = True
        if limit and attempt.message.stop_reason == "max_tokens":
            raise limit
        return attempt.message, attempt.tokens()

    async def _stream(
        self, messages: Sequence[MessageParam], max_tokens: int, deadline: float, attempt: _Attempt
    ) -> None:
        """Async, since cancelling is the one way to end a read that a server keeps alive."""

        def patience() -> float:
            return min(deadline, attempt.heard + STALL_SECONDS)  # asyncio's clock is time.monotonic

        async with (
            asyncio.timeout_at(patience()) as timeout,
            self._client() as client,
            client.messages.stream(
                model=self._config.claude_model,
                max_tokens=max_tokens,
                # This marker serves every site. The top-level one moves with the end of the conversation.
                system=[{"type": "text", "text": self._system, "cache_control": {"type": "ephemeral"}}],
                cache_control={"type": "ephemeral"},
                tools=self._tools,
                messages=messages,
                thinking={"type": "adaptive", "display": "summarized"},  # or thought would look like a stall
                output_config={"effort": self._config.claude_effort},
            ) as stream,
        ):
            async for event in stream:
                attempt.message, attempt.heard = stream.current_message_snapshot, time.monotonic()
                if event.type == "content_block_delta":
                    parts = (getattr(event.delta, name, "") for name in ("text", "thinking", "partial_json"))
                    attempt.characters += sum(map(len, parts))
                elif event.type == "message_stop":
                    return
                timeout.reschedule(patience())

    def _client(self) -> anthropic.AsyncAnthropic:
        name, key = next(iter(self._keys.items()), (CREDENTIALS[0], ""))
        if not key or not all(" " < character <= "~" for character in key):
            raise Hopeless(f"{name} is empty, or holds a space or an odd character. Set it to the key alone")
        is_key = name == CREDENTIALS[0]
        return anthropic.AsyncAnthropic(
            api_key=key if is_key else None,
            auth_token=None if is_key else key,
            base_url=os.environ.get("ANTHROPIC_BASE_URL", "").strip() or BASE_URL,  # Actions sets it to ""
            max_retries=0,
        )

    def _passing_trouble(self, error: anthropic.APIStatusError) -> str:
        """Raises if waiting will not mend it. An error in mid-stream has the status 200."""
        status, code, words = error.status_code, error.error_code or "", error.api_message or error.message
        kind = code or error.type or "error"
        cause = self.quote(f"{kind} in mid-stream: {words}" if status == 200 else f"{status} {kind}: {words}")
        if status == 413 or (status == 400 and "prompt is too long" in str(words)):
            raise TooLong from None
        if "spend_limit" in code or "billing" in code or status == 402 or error.type == "billing_error":
            fix = "Raise the spend limit or add credit in the Claude Console"
        elif status in (401, 403):
            fix = f"Set {next(iter(self._keys))} to a valid key that may use {self._config.claude_model}"
        elif status == 404:
            fix = f"Check claude-model = {self._config.claude_model!r}, and ANTHROPIC_BASE_URL if it is set"
        elif status in (200, 408, 409, 429) or status >= 500:
            return cause
        else:
            fix = "If that names no cause, check that claude-model takes adaptive thinking and claude-effort"
        raise Hopeless(f"the Claude API rejected the request ({cause}). {fix}") from None

    def _out_of_time(self, attempt: _Attempt, started: float, trouble: str) -> Stop:
        """A model that is still writing has run out of time. A wait that was mostly lost is an outage."""
        now = time.monotonic()
        silence = now - attempt.heard
        mostly_lost = attempt.started - started + silence > (now - started) / 2
        healthy = self._has_answered and attempt.message and not trouble and silence < QUIET_SECONDS
        if mostly_lost and not healthy:
            return _outage(trouble or f"it sent nothing for {silence:.0f} s")
        return Stop("time", f"the model's reply had not ended after {now - started:.0f} s")


def _outage(cause: str) -> Stop:
    fix = "Check the network, the account's rate limits and status.claude.com, then run again"
    return Stop("agent error", f"the Claude API stayed unavailable ({cause}). {fix}")


def _pause(trouble: str, seconds: float, deadline: float) -> None:
    if time.monotonic() + seconds >= deadline:
        raise _outage(f"{trouble}; the next try, in {seconds:.0f} s, would be past the time box")
    log.info("  the Claude API: %s. Trying again in %.0f s", trouble, seconds)
    time.sleep(seconds)


def _retry_after(error: anthropic.APIStatusError) -> float:
    try:
        seconds = float(error.response.headers.get("retry-after", 0))
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0
