"""The user's program as a process, in a sandbox of its own that has the network."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from autokernel_ci.project.stored import write_whole
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.sandbox import boot
from autokernel_ci.sandbox.advice import HiddenFiles
from autokernel_ci.sandbox.process import Supervisor, isolation
from autokernel_ci.search.agents.command_access import AgentAccess

MAX_LOG_BYTES = 1 << 20
LIMITS = "If the program lacks a file or a variable of its own, list that in `agent-paths` or `agent-env`."


def located(command: Sequence[str], project: Path, local: Collection[str]) -> list[str]:
    """Words that name a file of the project become absolute, unless the work folder has that name too."""

    def absolute(word: str) -> str:
        is_ours = os.path.normpath(word) in local
        return str(project / word) if not is_ours and os.path.isfile(project / word) else word

    program = command[0]
    on_path = None if "/" in program else shutil.which(program)
    return [os.path.abspath(on_path) if on_path else absolute(program), *map(absolute, command[1:])]


class Program:
    def __init__(self, argv: Sequence[str], folder: Path, agent: AgentAccess, log: Path) -> None:
        self._name, self._log, self._agent = os.path.basename(argv[0]), log, agent
        self._output, self._saved, self._save_at = b"", b"", 0.0
        try:
            self._supervisor = Supervisor(
                argv, folder, agent.access(folder), agent.environment(folder), isolation().method
            )
        except OSError as error:
            raise CannotRun(f"The sandbox of {self._name} could not start: {error}") from error
        self._hidden = HiddenFiles(self._supervisor.files, agent.project.folder)
        os.set_blocking(self._supervisor.started, False)
        self._processes = boot.ProcessTree(self._supervisor.process.pid)

    @property
    def running(self) -> bool:
        return self._supervisor.process.poll() is None

    def listen(self, seconds: float) -> None:
        """Wait this long, and take in what it prints."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if not self._take(left):
                time.sleep(min(left, 0.005))
        if time.monotonic() >= self._save_at:
            self._processes.poll()
            self.save_log()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It can neither disturb a timing nor edit a file under the judge. After an error it stays paused."""
        stopped: list[int] = []
        for _ in range(20):  # a process may fork before its signal arrives
            if not (fresh := sorted(self._processes.poll().difference(stopped))):
                break
            _signal(fresh, signal.SIGSTOP)
            stopped += fresh
        yield
        _signal(stopped[::-1], signal.SIGCONT)  # children first, so that no shell sees a job stopped

    def end(self) -> str:
        """Ends every process. Returns how the program failed, if it had ended by itself and not well."""
        status = self._supervisor.process.poll()
        self._supervisor.lifeline.close()
        self._supervisor.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.process.wait(3)
        _signal(sorted(self._processes.poll()), signal.SIGKILL)  # in case the supervisor itself was killed
        for _ in range(16):
            self._take(0)
        self._supervisor.output.close()
        with open(self._supervisor.started, "rb", buffering=0) as confirmation:
            started = confirmation.read(1)
        if not status:
            return ""
        how = f"exited with status {status}" if started else "could not start"
        last_words = self._printed()[-600:].strip()
        failure = f"{self._name} {how}" + (f": {last_words}" if last_words else "")
        if hidden := self._hidden.mentioned(last_words):
            return f"{failure}\n{self._hidden.advice(hidden, 'agent-paths')}"
        return f"{failure}\n{LIMITS}"

    def save_log(self, always: bool = False) -> None:
        """The end of its output."""
        if always or self._output != self._saved:
            with contextlib.suppress(OSError):
                write_whole(self._log, self._printed().encode(errors="replace"))
        self._saved, self._save_at = self._output, time.monotonic() + 1

    def _printed(self) -> str:
        return self._agent.redact(self._output.decode(errors="replace"))

    def _take(self, seconds: float) -> bool:
        pipe = self._supervisor.output
        chunk = pipe.read(1 << 16) if select.select([pipe], [], [], seconds)[0] else b""
        self._output = (self._output + chunk)[-MAX_LOG_BYTES:]
        return bool(chunk)


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
