"""Verdicts, their words, and the gate's dealings with GitHub. The commands here run without torch."""

import json

import pytest
from gate_repository import CONFIG, History
from github_server import github_server

from autokernel_ci.cli import gate as command
from autokernel_ci.cli.running import Report
from autokernel_ci.gate.actions import MAX_REPORT_BYTES, Event, annotation, read_reports, write_report
from autokernel_ci.reporting.gate import markdown
from autokernel_ci.reporting.gate_report import GateComparison, GateReport, SubjectReport
from autokernel_ci.runtime.errors import CannotRun


def timed(verdict, name="chat", **more):
    figures = {
        "base": 1000,
        "head": 1100,
        "ratio": 1.1,
        "interval": (1.08, 1.12),
        "threshold": 0.03,
        "pairs": 8,
    }
    return SubjectReport(
        name=name, comparisons=[GateComparison(name="time", kind="time", verdict=verdict, **figures)], **more
    )


def concluded(*subjects, accept=False, **more):
    report = GateReport(workloads=list(subjects), **more)
    report.conclude(accept)
    return report


@pytest.fixture(autouse=True)
def _outside_actions(monkeypatch):
    for name in ("ACTIONS", "STEP_SUMMARY", "EVENT_PATH", "REF", "TOKEN"):
        monkeypatch.delenv(f"GITHUB_{name}", raising=False)
    monkeypatch.delenv("GH_TOKEN", raising=False)


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "work", {"pyproject.toml": CONFIG})


@pytest.fixture
def server(tmp_path, history):
    with github_server(tmp_path) as server:
        server.connect(history.top)
        yield server


def event_file(folder, event):
    (folder / "event.json").write_text(json.dumps(event))
    return str(folder / "event.json")


@pytest.mark.parametrize(
    ("report", "verdict", "status", "news"),
    [
        (concluded(timed("pass")), "pass", 0, False),
        (concluded(timed("pass"), accept=True), "pass", 0, False),
        (concluded(timed("pass", stopped_bindings={"a": "b"})), "pass", 0, True),
        (concluded(timed("pass"), SubjectReport(name="a", status="removed")), "pass", 0, True),
        (
            concluded(SubjectReport(name="a", status="removed"), SubjectReport(name="b", status="new")),
            "inconclusive",
            0,
            True,
        ),
        (
            concluded(timed("pass"), SubjectReport(name="a", status="removed"), fail_on_inconclusive=True),
            "inconclusive",
            1,
            True,
        ),
        (concluded(timed("regression", doubts=["a"]), accept=True), "inconclusive", 0, True),
        (concluded(timed("inconclusive"), timed("regression")), "regression", 1, True),
        (concluded(timed("regression"), accept=True), "pass", 0, True),
        (concluded(timed("regression", wrong_kernels={"a": "b"}), accept=True), "regression", 1, True),
        (
            concluded(timed("regression"), SubjectReport(name="a", status="crashed"), accept=True),
            "error",
            2,
            True,
        ),
        (concluded(SubjectReport(name="a", status="broken-base")), "inconclusive", 0, True),
        (concluded(SubjectReport(name="a", status="changed")), "inconclusive", 0, True),
        (concluded(timed("inconclusive"), fail_on_inconclusive=True), "inconclusive", 1, True),
        (concluded(timed("inconclusive"), fail_on_inconclusive=True, accept=True), "inconclusive", 0, True),
    ],
)
def test_verdicts(report, verdict, status, news):
    assert (report.verdict, report.exit_status, report.has_news) == (verdict, status, news)


def test_text_from_a_change_stays_text():
    text = "x\n::stop-commands::a ##[error] 100%0A <img src=x> @team [a](http://b) | `c`"
    page = markdown([concluded(timed("regression", text, notes=[text]), device=text, base=text, error=text)])
    assert not any(markup in page for markup in ("<img", "@team", "[a](", "http://", "\n::"))
    sized = timed("regression", stopped_bindings={"a": text}, stopped_sizes={"a": {text: text}})
    sized.comparisons[0].kind, sized.comparisons[0].name = "size", text
    page = markdown([concluded(sized)])
    assert page.count("stop-commands") == 4
    assert not any(markup in page for markup in ("<img", "@team", "[a](", "http://", "\n::"))
    line = annotation("error", text + "\r")
    assert line.isprintable() and "##[" not in line
    assert line.startswith("::error title=autokernel-ci gate::x%0A::stop") and "100%250A" in line


def test_a_huge_report_fits_a_comment():
    assert len(markdown([concluded(*[timed("regression", "<" * 999)] * 100)] * 10)) < 60_000


def test_a_change_to_docs_alone_passes_without_torch(history, tmp_path):
    history.commit({"docs/index.md": "Hello"})
    history.gate("--base", "main", "--needed", env={"GITHUB_OUTPUT": tmp_path / "output"})
    done = history.gate("--base", "main", "--json", "--out", tmp_path / "out")
    assert (done.returncode, done.data["verdict"], done.data["measured"]) == (0, "pass", False)
    assert (tmp_path / "output").read_text() == "needed=false\n"


def test_an_error_is_reported_like_any_verdict(history, tmp_path):
    history.commit({"pyproject.toml": CONFIG + "stpe = 1"})
    done = history.gate("--base", "main", "--json", "--out", tmp_path / "out")
    assert (done.returncode, done.data["verdict"]) == (2, "error")
    assert "did you mean step?" in done.data["error"] == read_reports(tmp_path / "out")[0].error


def test_a_stopped_run_is_an_error(history, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(history.top)
    monkeypatch.setattr(command, "_measure", stop)
    with pytest.raises(CannotRun, match="stopped by a signal"):
        command._gate(Report(), "main", None, tmp_path / "out", False, None)
    assert read_reports(tmp_path / "out")[0].verdict == "error"


def test_a_merge_queue_s_ref_names_the_pull_request(tmp_path, monkeypatch):
    ref = "refs/heads/gh-readonly-queue/release/pr-9-x/pr-42-0123abc"
    monkeypatch.setenv("GITHUB_EVENT_PATH", event_file(tmp_path, {"merge_group": {"head_ref": ref}}))
    assert Event.current().number == 42


@pytest.mark.parametrize(
    ("in_event", "on_github", "token", "status"),
    [(True, False, False, 0), (False, True, False, 1), (False, True, True, 0), (True, False, True, 1)],
)
def test_the_label(history, server, tmp_path, monkeypatch, in_event, on_github, token, status):
    pull = server.open("feature")
    if on_github:
        server.label(pull, "accept-slowdown")
    event = {"pull_request": {"number": 1, "labels": [{"name": "accept-slowdown"}] * in_event}}
    for name, value in (server.env if token else {}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GITHUB_EVENT_PATH", event_file(tmp_path, event))
    monkeypatch.chdir(history.top)
    monkeypatch.setattr(command, "_measure", lambda result, *_: result.workloads.append(timed("regression")))
    report = Report()
    command._gate(report, "main", None, None, False, None)
    assert report.status == status
    assert any("accept-slowdown accepts this" in line for line in report.lines) == (status == 0)


def test_one_comment_appears_with_news_and_is_edited_in_place(history, server, tmp_path):
    pull, out = server.open("feature"), tmp_path / "in/gpu"
    out.mkdir(parents=True)
    env = server.env | {"GITHUB_EVENT_PATH": event_file(tmp_path, {"pull_request": {"number": 1}})}

    def post(verdict, **more):
        write_report(concluded(timed(verdict)), out)
        (out / "gate.md").write_text("@everyone")
        done = history.gate("--comment", out.parent, env=env | more)
        assert done.returncode == 0, done.stderr
        return done

    post("pass")
    refused = post("regression", GITHUB_TOKEN=server.read_token, GITHUB_ACTIONS="true")
    assert not pull.comments and "::warning title=autokernel-ci gate::No comment" in refused.stderr
    post("regression")
    (comment,) = pull.comments
    assert "found a regression" in comment.body and "everyone" not in comment.body
    post("pass")
    (comment,) = pull.comments
    assert "The gate passed" in comment.body


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not valid JSON"), ('{"version": 2}', "version"), (" " * (MAX_REPORT_BYTES + 1), "larger than")],
    ids=["broken", "newer", "huge"],
)
def test_bad_reports_are_refused(tmp_path, content, message):
    (tmp_path / "gate.json").write_text(content)
    with pytest.raises(CannotRun, match=message):
        read_reports(tmp_path)


def test_no_link_to_a_report_is_followed(tmp_path):
    (tmp_path / "other").write_text("{}")
    (tmp_path / "gate.json").symlink_to(tmp_path / "other")
    with pytest.raises(CannotRun, match="not a plain file"):
        read_reports(tmp_path)
