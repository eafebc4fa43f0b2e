"""Runs a repository's workflows, unedited, with `act` on this machine.

Remote actions are swapped for those in `act_actions.py`. act gets a network of its own that has
only a loopback, on which one port leads to the test's GitHub server, so it can reach nothing else.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml
from scratch_repository import clean_environment
from workflow_tools import missing, tool

from autokernel_ci.setup.workflows import PINNED

UNSHARE = ["unshare", "--net", *(["--user", "--map-root-user"] if os.geteuid() else [])]
INPUTS = {  # those that the stand-ins take, with their real defaults
    "checkout": {"ref": "", "fetch-depth": "1", "persist-credentials": "true"},
    "create-github-app-token": dict.fromkeys(
        ("client-id", "private-key", "permission-contents", "permission-pull-requests"), ""
    ),
    "download-artifact": {"pattern": "", "path": "", "merge-multiple": "false"},
    "setup-python": {"python-version": ""},
    "upload-artifact": {"name": "artifact", "path": "", "if-no-files-found": "warn", "overwrite": "false"},
}


@dataclass
class Run:
    results: dict  # of each job that was not skipped, by its id. A matrix fails if any of its jobs does
    log: str
    artifacts: Path


class Act:
    def __init__(self, folder, server, work_tree, python=sys.executable):
        self.program, self.folder, self.server = tool("act"), folder, server
        self.work_tree, self.python, self.runs = work_tree, python, 0
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            missing("needs a network namespace, to keep act off the network")
        self.swaps = [self._stand_in(name, pinned.split()[0]) for name, pinned in PINNED.items()]

    def _stand_in(self, name, pinned):
        name = name.removeprefix("actions/")
        program = f'"{sys.executable}" -I -S "{Path(__file__).with_name("act_actions.py")}" {name}'
        given = {f"WITH_{key.upper().replace('-', '_')}": f"${{{{ inputs.{key} }}}}" for key in INPUTS[name]}
        action = {
            "inputs": {key: {"default": value} for key, value in INPUTS[name].items()},
            "outputs": {"token": {"value": "${{ steps.it.outputs.token }}"}},
            "runs": {
                "using": "composite",
                "steps": [{"id": "it", "shell": "bash", "env": given, "run": program}],
            },
        }
        (folder := self.folder / "actions" / name).mkdir(parents=True)
        (folder / "action.yml").write_text(yaml.safe_dump(action))
        return f"--local-repository={pinned}={folder}"

    def run(self, workflow, event, commit, payload=None, *, secrets, variables=None, env=None, again=False):
        """One run of `workflow` for `commit`, which the server has. `again` is a run's next attempt."""
        self.runs += not again
        here = self.folder / f"run-{self.runs}"
        (here / "artifacts").mkdir(parents=True, exist_ok=True)
        (here / "event.json").write_text(
            json.dumps({"repository": {"default_branch": "main"}} | (payload or {}))
        )
        (here / "workflow.yml").write_text(self.server.git("show", f"{commit}:{workflow}"))
        runner = {name: value for name, value in self.server.env.items() if name != "GITHUB_TOKEN"} | {
            "GITHUB_RUN_ATTEMPT": "2" if again else "1",
            "STAND_IN_ARTIFACTS": here / "artifacts",
            "STAND_IN_BARE": self.server.bare,
            "STAND_IN_COMMIT": commit,
            "SHA_REF": commit,
            **(env or {}),
        }
        variables = {"AUTOKERNEL_PYTHON": self.python} | (variables or {})
        command = [
            *(
                self.program,
                event,
                "--json",
                f"--workflows={here}/workflow.yml",
                f"--eventpath={here}/event.json",
            ),
            *("--platform=self-hosted=-self-hosted", "--platform=ubuntu-latest=-self-hosted"),
            *("--no-cache-server", "--cache-server-addr=127.0.0.1", "--artifact-server-addr=127.0.0.1"),
            *("--container-daemon-socket=-", "--action-offline-mode", "--no-skip-checkout"),
            f"--action-cache-path={here}/jobs",
            *self.swaps,
            *(f"--env={name}={value}" for name, value in runner.items()),
            *(f"--var={name}={value}" for name, value in variables.items()),
            *(f"--secret={name}={value}" for name, value in secrets.items()),
        ]
        return _read_log(self._alone(command, here), here / "artifacts")

    def _alone(self, command, here):
        env = clean_environment() | {
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{here}/no-docker",
            "GODEBUG": "asyncpreemptoff=1",  # the jobs of a matrix share maps in act, with no lock
            "GOMAXPROCS": "1",
            "HOME": str(self.folder),
            "XDG_CONFIG_HOME": str(self.folder),
        }
        port = int(self.server.url.rpartition(":")[2])
        ours, theirs = socket.socketpair()
        with ours, theirs:
            launcher = [*UNSHARE, sys.executable, "-I", "-S", Path(__file__).with_name("act_network.py")]
            process = subprocess.Popen(
                [*launcher, str(theirs.fileno()), str(port), *command],
                cwd=self.work_tree,
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            theirs.close()
            (listener,) = socket.recv_fds(ours, 1, 1)[1]
        with process, _forwarding(socket.socket(fileno=listener), port):
            try:
                return process.communicate(timeout=900)[0]
            finally:
                process.terminate()


def _read_log(output, artifacts):
    results, lines = {}, []
    for line in output.splitlines():
        entry = json.loads(line) if line.startswith("{") else {"msg": line}
        if "jobResult" in entry and results.get(entry["jobID"]) != "failure":
            results[entry["jobID"]] = entry["jobResult"]
        if entry.get("raw_output") or entry.get("level") != "info" or "Failure" in entry["msg"]:
            lines.append(f"[{entry.get('jobID', 'act')}] {entry['msg'].rstrip()}")
    return Run(results, "\n".join(lines), artifacts)


@contextmanager
def _forwarding(listener, port):
    """Joins each connection to `listener`, which is in act's network, to `port` in ours."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def join(inside):
        with inside, socket.create_connection(("127.0.0.1", port)) as outside:
            (back := threading.Thread(target=copy, args=(outside, inside), daemon=True)).start()
            copy(inside, outside)
            back.join()

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=join, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
