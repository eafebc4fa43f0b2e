"""The `claude` agent through the real SDK and a real judge, against a loopback server."""

import itertools
import logging
import os
import shutil
import time
from pathlib import Path

import anthropic
import pytest
import torch
from judging import CPU, kernel, problem_at
from messages_server import (
    KEY,
    MODEL,
    OVERLOADED,
    SILENCE,
    Failure,
    MessagesServer,
    Reply,
    call,
    says,
    text,
)

from autokernel_ci.judge.site_judge import open_judge
from autokernel_ci.measure.card import CardWatch
from autokernel_ci.project.config import Config, Project
from autokernel_ci.project.records import Cost
from autokernel_ci.search import loop as loop_module
from autokernel_ci.search.agents import claude_api
from autokernel_ci.search.agents.claude import ClaudeAgent
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import IDEA, Loop, Stop

FAST = kernel("def kernel_fn(module, x):\n    return torch.atan(x) + x  # once\n")
WRITE = call("write_file", name="kernel.py", content="def kernel_fn(module, x):\n    return x  # mine\n")
TRY = call("experiment", description="an idea")
PRICES = {"input": 4.0, "output": 20.0}


class Wasteful(torch.nn.Module):
    """No template has `atan`, so the agent starts with no generated kernel to tune."""

    def forward(self, x):
        for _ in range(12):
            y = torch.atan(x)
        return y + x


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A loop that has kept one kernel."""
    folder = tmp_path_factory.mktemp("claude")
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), Wasteful())
    problem = problem_at(model, (torch.randn(256, 64),), "Wasteful")
    (folder / "journal").mkdir()
    with open_judge(problem, folder, [Path(__file__).parents[1]]) as judge:
        journal = Journal(folder / "journal", problem)
        loop = Loop(judge, journal, CardWatch(CPU), time.monotonic() + 300, Cost(agent="claude"))
        loop.begin()
        assert loop.experiment(FAST, IDEA, "one atan").kept
        yield loop


@pytest.fixture
def server(monkeypatch):
    for name in list(os.environ):
        if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with MessagesServer() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        yield server


class Night:
    """One agent, and any number of turns at copies of the same site."""

    def __init__(self, server, earlier, folder, caplog):
        self._server, self._earlier, self._folder, self._caplog = server, earlier, folder, caplog
        self._sites, self._agent = itertools.count(), None

    def configure(self, **settings):
        config = Config.model_validate({key.replace("_", "-"): value for key, value in settings.items()})
        self._agent = ClaudeAgent(Project(self._folder, config))
        return self

    def turn(self, *script, seconds=60.0, rejected=0):
        """Whatever happens, it ends in time, keeps verified work and shows no key."""
        if self._agent is None:
            self.configure()
        self._server.script = list(script)
        judge = self._earlier.judge
        folder = shutil.copytree(self._earlier.journal.folder, self._folder / f"site{next(self._sites)}")
        journal, deadline = Journal(folder, judge.problem), time.monotonic() + seconds
        self.loop = Loop(judge, journal, self._earlier.card, deadline, Cost(agent="claude"))
        with pytest.raises(Stop) as raised:
            self._agent.run(self.loop)
        assert time.monotonic() < deadline + 1
        assert Journal(folder, judge.problem).best.digest == FAST.digest
        assert KEY not in f"{raised.value} {self._caplog.text} {journal.results.read_text()}"
        assert len(self._server.rejected) == rejected, self._server.rejected
        return raised.value

    @property
    def new_rows(self):
        return self.loop.journal.rows[len(self._earlier.journal.rows) :]


@pytest.fixture
def night(server, earlier, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(claude_api, "MIN_CALL_SECONDS", 0)
    monkeypatch.setattr(claude_api, "FIRST_WAIT", 0.02)
    monkeypatch.setattr(loop_module, "NEAR_CEILING", float("inf"))
    caplog.set_level(logging.INFO)
    return Night(server, earlier, tmp_path, caplog)


def first_message(request):
    return request["messages"][0]["content"]


def billed(server):
    return sum(count or 0 for usage in server.usage for count in usage.values())


def test_the_request_holds_the_program_the_brief_and_the_settings(night, server):
    stop = night.configure(claude_effort="low").turn(says("Some thoughts.\nIt is bound by atan.\n"))
    assert str(stop) == "finished: It is bound by atan."
    (request,) = server.requests
    assert request["system"][0]["text"].startswith("# Make this site faster")
    assert all(part in first_message(request) for part in ("range(12)", "one atan: #1 KEPT", "# once"))
    assert (request["thinking"]["type"], request["output_config"]) == ("adaptive", {"effort": "low"})


def test_each_call_reads_all_of_the_last_from_the_cache_and_the_next_site_reads_the_program(night, server):
    night.configure(prices=PRICES).turn(Reply([text(""), WRITE]), Reply([text("So"), WRITE]), says("Done"))
    for before, after in itertools.pairwise(server.usage):
        stored = (before["cache_read_input_tokens"] or 0) + before["cache_creation_input_tokens"]
        assert after["cache_read_input_tokens"] == stored
    cost = night.loop.cost
    assert (cost.model, cost.output_tokens, cost.input_tokens) == (MODEL, 600, billed(server) - 600)
    assert 0 < cost.dollars < (4 * cost.input_tokens + 20 * 600) / 1e6
    night.turn(says("Done"), seconds=30)
    assert server.usage[-1]["cache_read_input_tokens"] > 1000 and night.loop.cost.output_tokens == 200


def test_files_are_edited_judged_and_restored(night, server):
    native = [call("write_file", name=name, content="// x") for name in ("kernel.cu", "kernel.cpp")]
    night.turn(
        Reply([*native, call("write_file", name="kernel.cpp", content="")]),
        Reply(
            [call("edit_file", name="kernel.py", old="+ x", new="- x"), call("experiment", description=KEY)]
        ),
        Reply([call("restore_best"), TRY, call("tune")]),
        says("Done"),
    )
    written, edited, restored = ([result["content"] for result in server.results(i)] for i in (1, 2, 3))
    assert written[1:] == [
        "Done. Your kernel is kernel.py and kernel.cpp.",
        "Done. Your kernel is kernel.py.",
    ]
    assert "#2 FAIL" in edited[1] and night.new_rows[0].description == "pytorch: [key]"
    assert (
        "+ x  # once" in restored[0] and "judged before" in restored[1] and "nothing to tune" in restored[2]
    )


def test_a_profile_reaches_the_model(night, server):
    night.turn(Reply([call("profile", view="kernels")]), says("Done"))
    assert "atan" in server.results()[0]["content"] and not night.new_rows


@pytest.mark.parametrize(
    ("bad", "answer"),
    [
        (call("bash", command="ls"), "no such tool"),
        (call("write_file", name="../judge.py", content="x"), "name: Input should be 'kernel.py'"),
        (call("write_file", name="kernel.py"), "content: Field required"),
        (call("write_file", name="kernel.py", content=["x"]), "valid string"),
        (call("write_file", name="kernel.py", content=" "), "cannot be empty"),
        (call("edit_file", name="kernel.py", old="absent", new=""), "occurs 0 times"),
        (call("edit_file", name="kernel.py", old="import torch", new=""), "occurs 2 times"),
        (call("edit_file", name="kernel.cu", old="a", new="b"), "There is no kernel.cu"),
        (call("profile", view="everything"), "The views are"),
        (call("tune", minutes=5), "minutes: Extra inputs"),
    ],
)
def test_bad_input_gets_an_error_and_the_calls_after_it_are_skipped(night, server, bad, answer):
    assert night.turn(Reply([bad, TRY]), says("Done")).reason == "finished"
    first, second = server.results()
    assert first["is_error"] and answer in first["content"]
    assert second["is_error"] and "Not run" in second["content"]


@pytest.mark.parametrize(
    ("details", "shown"),
    [
        ({"category": "frontier_llm", "explanation": f"Not for {KEY}."}, "frontier_llm: Not for [key]."),
        (None, "no category: no explanation was given"),
    ],
)
def test_a_refusal_is_shown_and_not_asked_again(night, server, details, shown):
    stop = night.turn(Reply([WRITE, TRY], "refusal", details and {"type": "refusal", **details}))
    assert str(stop) == f"refusal: {shown}"
    assert len(server.requests) == 1 and not night.new_rows


@pytest.mark.parametrize(
    "reason", ["max_tokens", "stop_sequence", "pause_turn", "schema_enforcement_failed", "not_invented_yet"]
)
def test_a_reply_that_is_cut_off_runs_no_tool(night, server, reason):
    cut_off = Reply([WRITE, TRY], reason)
    assert night.turn(cut_off, cut_off, Reply([WRITE]), cut_off, says("Done")).reason == "finished"
    assert reason in server.requests[1]["messages"][-1]["content"] and not night.new_rows
    stop = night.turn(cut_off)
    assert stop.reason == "agent error" and reason in str(stop) and len(server.requests) == 8


@pytest.mark.parametrize(
    "full",
    [
        Reply([TRY], "model_context_window_exceeded"),
        Failure(400, "invalid_request_error", "prompt is too long"),
    ],
)
def test_a_full_window_starts_a_fresh_conversation_from_the_current_files(night, server, full):
    assert night.turn(Reply([WRITE]), full, says("Done")).reason == "finished"
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 1]
    assert "# mine" in first_message(server.requests[-1]) and not night.new_rows
    assert "context window was full" in str(night.turn(full))


def test_a_long_conversation_starts_afresh_before_the_window_is_full(night, server):
    long = Reply([text("word " * 60_000), WRITE], output_tokens=claude_api.MAX_REPLY)
    night.turn(Reply([WRITE]), long, long, says("Done"))
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 5, 1]
    assert "as you left them" in first_message(server.requests[-1])


TROUBLES = {
    "the stream was cut": Reply([WRITE, TRY], fault="cut"),
    "APIConnectionError": Reply([WRITE, TRY], fault="reset"),
    "JSONDecodeError": Reply([WRITE, TRY], fault="garbage"),
    "overloaded_error in mid-stream": Reply([WRITE, TRY], fault="overload"),
    "529 overloaded_error": OVERLOADED,
    "500 api_error: No [key]": Failure(500, "api_error", f"No {KEY}"),
    "429 rate_limit_error": Failure(429, "rate_limit_error", "Slow", headers={"Retry-After": "soon"}),
}


@pytest.mark.parametrize("cause", TROUBLES)
def test_passing_trouble_is_retried_and_lasting_trouble_is_an_error(night, server, caplog, cause):
    assert night.turn(TROUBLES[cause], says("Done")).reason == "finished"
    assert server.requests[0] == server.requests[1] and cause in caplog.text and not night.new_rows
    stop = night.turn(TROUBLES[cause], seconds=1)
    assert stop.reason == "agent error" and cause in str(stop)
    assert night.turn(says("Back")).reason == "finished"


@pytest.mark.parametrize(
    "step",
    [SILENCE, Reply([WRITE], fault="stall"), Reply([WRITE], fault="pings")],
    ids=["mute", "stall", "pings"],
)
def test_a_stall_is_retried_and_one_that_takes_the_time_box_is_an_error(night, monkeypatch, step):
    stop = night.turn(step, seconds=1.5)
    assert stop.reason == "agent error" and "it sent nothing" in str(stop)
    monkeypatch.setattr(claude_api, "STALL_SECONDS", 0.4)
    assert night.turn(step, says("Done")).reason == "finished"


def test_after_good_replies_a_short_gap_is_the_end_of_time_and_a_long_one_an_error(night, monkeypatch):
    script = [Reply([WRITE]), Reply([WRITE], fault="pings")]
    assert night.turn(*script, seconds=1.5).reason == "time"
    monkeypatch.setattr(claude_api, "QUIET_SECONDS", 0.2)
    assert night.turn(*script, seconds=1.5).reason == "agent error"


def test_a_reply_that_trickles_on_ends_with_the_time_box_and_is_paid_for(night):
    stop = night.turn(Reply([text("Hmm " * 300)], fault="trickle"), seconds=1)
    assert stop.reason == "time" and "had not ended" in str(stop)
    assert night.loop.cost.input_tokens > 1000 and night.loop.cost.output_tokens > 300


def test_no_call_starts_when_its_reply_could_not_be_judged(night, server, monkeypatch):
    monkeypatch.setattr(claude_api, "MIN_CALL_SECONDS", 10)
    assert night.turn(says("Done"), seconds=9).reason == "time" and not server.requests


def test_retry_after_is_obeyed_and_a_long_one_ends_the_turn_at_once(night, server):
    def limited(seconds):
        return Failure(429, "rate_limit_error", "Slow down", headers={"Retry-After": seconds})

    started = time.monotonic()
    assert night.turn(limited(0.5), says("Done")).reason == "finished"
    assert time.monotonic() - started > 0.5
    stop = night.turn(limited(3600))
    assert stop.reason == "agent error" and "Slow down" in str(stop) and "in 3600 s" in str(stop)
    assert night.turn(says("Too early")).reason == "agent error"
    assert len(server.requests) == 3 and time.monotonic() - started < 10


@pytest.mark.parametrize(
    ("settings", "key", "step", "fix"),
    [
        (
            {},
            KEY,
            Failure(429, "rate_limit_error", "No", "enforced_spend_limit_reached"),
            "Raise the spend limit",
        ),
        ({}, KEY, Failure(402, "billing_error", "No credit"), "add credit"),
        ({}, KEY, Failure(400, "invalid_request_error", "effort is not supported"), "claude-effort"),
        ({}, f"{KEY}-revoked", None, "Bearer [key]). Set ANTHROPIC_API_KEY"),
        ({"claude_model": "claude-nonesuch"}, KEY, None, "Check claude-model = 'claude-nonesuch'"),
    ],
    ids=["spend limit", "credit", "bad request", "bad key", "unknown model"],
)
def test_after_an_error_that_waiting_will_not_mend_later_sites_only_tune(
    night, server, monkeypatch, settings, key, step, fix
):
    def out_of_time(workbench):
        tuned.append(workbench.loop)
        raise Stop("time")

    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    tuned, rejected = [], int(step is None)
    stop = night.configure(**settings).turn(step, rejected=rejected)
    assert stop.reason == "agent error" and fix in str(stop)
    monkeypatch.setattr(Workbench, "tune_starters", out_of_time)
    assert str(night.turn(says("Unasked"), rejected=rejected)) == str(stop)
    assert tuned == [night.loop] and len(server.requests) + rejected == 1


def test_a_key_may_end_in_a_newline_but_not_hold_one(night, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", f"{KEY}\n{KEY}")
    assert "Set it to the key alone" in str(night.configure().turn(says("Unasked")))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", f"{KEY}\n")
    assert str(night.configure().turn(says(f"Hello {KEY}"))) == "finished: Hello [key]"


@pytest.mark.parametrize("output", [3000, 10**6], ids=["short replies", "one endless reply"])
@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("site-tokens", 50_000, "tokens"),
        ("night-tokens", 50_000, "tokens"),
        ("site-dollars", 0.4, "money"),
        ("night-dollars", 0.4, "money"),
    ],
)
def test_no_call_passes_a_budget(night, server, setting, value, reason, output):
    stop = night.configure(**{setting: value}, prices=PRICES).turn(Reply([WRITE], output_tokens=output))
    cost = night.loop.cost
    assert stop.reason == reason and setting in str(stop)
    assert cost.input_tokens + cost.output_tokens == billed(server)
    assert value / 2 < (billed(server) if reason == "tokens" else cost.dollars) <= value
    assert night.turn(says("Done")).reason == (reason if setting.startswith("night") else "finished")


def test_failed_streams_count_against_the_budget(night, server):
    stop = night.configure(site_tokens=25_000).turn(Reply([WRITE], fault="cut"))
    assert stop.reason == "agent error" and "was cut" in str(stop) and "site-tokens" in str(stop)
    cost = night.loop.cost
    assert len(server.requests) > 1 and billed(server) < cost.input_tokens + cost.output_tokens <= 25_000


def test_the_server_rejects_what_the_real_one_does(server):
    ask = {"role": "user", "content": "Hello"}
    server.script = [Reply([TRY])]
    with anthropic.Anthropic(api_key=KEY, base_url=server.url, max_retries=0) as client:

        def send(**changes):
            with client.messages.stream(
                model=MODEL, max_tokens=999, messages=[ask], extra_body=changes
            ) as reply:
                return reply.get_final_message().to_dict()

        answer = {"role": "assistant", "content": send()["content"]}
        result = {"type": "tool_result", "tool_use_id": answer["content"][1]["id"], "content": "Done"}
        send(messages=[ask, answer, {"role": "user", "content": [result]}])
        for complaint, changes in {
            "temperature": {"temperature": 0},
            "forced": {"tool_choice": {"type": "any"}},
            "streaming is required": {"stream": False, "max_tokens": 30_000},
            "append-only": {"messages": [ask | {"content": "Hi"}, answer, ask | {"content": [result]}]},
            "ids must match": {"messages": [ask, answer, ask]},
            "prefill": {"messages": [ask, answer]},
            "maximum of 4": {"system": [text("a") | {"cache_control": {"type": "ephemeral"}}] * 5},
            "non-empty": {"messages": [ask | {"content": [text(" ")]}]},
        }.items():
            with pytest.raises(anthropic.BadRequestError, match=complaint):
                send(**changes)
