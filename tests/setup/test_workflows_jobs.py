"""Which jobs run, and with what, when things go wrong. `act` runs the workflows on a scripted command."""

import pytest
from act_runner import Act
from github_server import NAME, OWNER, TOKEN, github_server
from workflow_tools import commit_all, init, new_repository

from autokernel_ci.setup.workflows import GATE, NIGHTLY

# Each step leaves a file that lists its arguments and what it received. $FAIL names those that fail.
COMMAND = r"""#!/bin/bash
case "$*" in
  "fleet matrix "*) printf 'optimize=%s\nverify=%s\n' "$JOBS" "$LABELS" >> "$GITHUB_OUTPUT" ;;
  *--needed) echo "needed=$NEEDED" >> "$GITHUB_OUTPUT" ;;
esac
step=$GITHUB_JOB${LABEL:+-$LABEL}${JOB:+-$JOB}
[[ " $FAIL " == *" $step "* ]] && exit 2
mkdir -p "$RUNNER_TEMP"/{in,out,dashboard}
{ echo "$*"; ls "$RUNNER_TEMP/in"; } | tee "$RUNNER_TEMP/out/$step" >> "$RUNNER_TEMP/dashboard/$step"
"""
JOBS = "[{}]".format(
    ",".join(f'{{"runner":"a","job":{job},"name":"site {job}","timeout":5}}' for job in (0, 1))
)
OK, FAILED = "success", "failure"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    (folder / "bin").mkdir()
    for name in "python", "autokernel-ci":
        (folder / "bin" / name).write_text(COMMAND)
        (folder / "bin" / name).chmod(0o755)
    (project := new_repository(folder / "work") / "ml models").mkdir()
    init(project, "--runner", "a", "--runner", "b")
    commit = commit_all(folder / "work")
    with github_server(folder) as server:
        server.connect(folder / "work")
        act = Act(folder, server, folder / "work", python=folder / "bin/python")
        yield lambda workflow, event, payload=None, again=False, **env: act.run(
            workflow, event, commit, payload, secrets={"GITHUB_TOKEN": TOKEN}, env=env, again=again
        )


def received(run, artifact):
    (file,) = (run.artifacts / artifact).iterdir()
    arguments, *files = file.read_text().splitlines()
    return arguments, {name for name in files if " " not in name}


def pull_request(owner, merged=False):
    head = {"ref": "change", "repo": {"full_name": f"{owner}/{NAME}"}}
    pull = {"number": 1, "head": head, "base": {"ref": "main"}, "user": {"login": "user"}, "merged": merged}
    return {"pull_request": pull}


def test_a_lost_job_or_type_of_gpu_loses_only_its_own_part(run):
    asked = {"inputs": {"accept-baseline": "true"}}
    first = run(NIGHTLY, "workflow_dispatch", asked, JOBS=JOBS, LABELS='["a"]', FAIL="plan-b optimize-a-0")
    expected = {"plan": FAILED, "matrix": OK, "optimize": FAILED, "verify": OK, "publish": OK}
    assert first.results == expected, first.log
    arguments, files = received(first, "night-1-a")
    assert arguments.endswith(" --accept-baseline") and files == {"plan-a", "optimize-a-1"}
    assert received(first, "dashboard")[1] == {"plan-a", "optimize-a-1", "verify-a"}

    # Run again, the plans hold no job. Nothing of the first attempt's search may come along.
    second = run(NIGHTLY, "schedule", again=True, JOBS="[]", LABELS='["a","b"]')
    assert second.results == {"plan": OK, "matrix": OK, "verify": OK, "publish": OK}, second.log
    assert "--accept-baseline" not in received(second, "night-2-a")[0]
    assert received(second, "dashboard")[1] == {"plan-a", "plan-b", "verify-a", "verify-b"}


def test_a_night_with_nothing_to_verify_is_still_published(run):
    night = run(NIGHTLY, "schedule", JOBS="[]", LABELS="[]")
    assert night.results == {"plan": OK, "matrix": OK, "publish": OK}, night.log


@pytest.mark.parametrize(
    ("owner", "env", "results"),
    [
        (OWNER, {"NEEDED": "false"}, {"changes": OK, "verdict": OK}),
        (OWNER, {"NEEDED": "false", "FAIL": "changes"}, {"changes": FAILED, "verdict": FAILED}),
        ("stranger", {"NEEDED": "true"}, {"changes": OK, "measure": OK, "verdict": OK}),
        (
            OWNER,
            {"NEEDED": "true", "FAIL": "comment"},
            {"changes": OK, "measure": OK, "comment": FAILED, "verdict": OK},
        ),
    ],
    ids=["docs only", "no answer", "fork", "no comment"],
)
def test_the_gates_jobs(run, owner, env, results):
    gate = run(GATE, "pull_request", pull_request(owner), **env)
    assert gate.results == results, gate.log


def test_a_label_on_a_merged_pull_request_starts_no_job(run):
    gate = run(GATE, "pull_request", pull_request(OWNER, merged=True), NEEDED="true")
    assert gate.results == {}, gate.log


def test_a_merge_queue_is_measured_against_its_base_and_gets_no_comment(run):
    gate = run(GATE, "merge_group", {"merge_group": {"base_sha": "b" * 40}}, NEEDED="true")
    assert gate.results == {"changes": OK, "measure": OK, "verdict": OK}, gate.log
    assert f"--base {'b' * 40} " in received(gate, "gate-a")[0]
