"""The user's program as a process: outside the sandbox, but under a keeper that ends all that it starts."""

import contextlib
import marshal
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from autokernel_ci.judge import sandbox_boot
from autokernel_ci.judge.sandbox import start_keeper
from autokernel_ci.judge.sandbox_plan import SECRET_NAME
from autokernel_ci.project.stored import write_whole

GITHUB_TOKENS = (
    *("GITHUB_TOKEN", "GH_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "GH_ENTERPRISE_TOKEN"),
    *("ACTIONS_RUNTIME_TOKEN", "ACTIONS_ID_TOKEN_REQUEST_TOKEN"),
)
MAX_LOG_BYTES = 1 << 20
_SHORTEST_SECRET = 12  # shorter values, such as TOKENIZERS_PARALLELISM=false, are settings


def without_secrets(data: bytes) -> bytes:
    """The program holds the user's keys, and what it writes may end in a log or on a branch."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(secret := value.strip()) >= _SHORTEST_SECRET:
            data = data.replace(os.fsencode(secret), b"***")
    return data


def located(command: Sequence[str], project: Path, local: Collection[str]) -> list[str]:
    """Words that name a file of the project become absolute, unless the work folder has that name too."""

    def absolute(word: str) -> str:
        is_ours = os.path.normpath(word) in local
        return str(project / word) if not is_ours and os.path.isfile(project / word) else word

    program = command[0]
    on_path = None if "/" in program else shutil.which(program)
    return [os.path.abspath(on_path) if on_path else absolute(program), *map(absolute, command[1:])]


def environment(folder: Path, project: Path) -> dict[str, str]:
    tokens = {os.environ.get(name, "").strip() for name in GITHUB_TOKENS} - {""}
    kept = {name: value for name, value in os.environ.items() if value.strip() not in tokens}
    return kept | {"PWD": str(folder), "AUTOKERNEL_PROJECT": str(project)}


class Program:
    """The keeper watches a pipe from this process, so the program ends even if we are killed."""

    def __init__(self, argv: Sequence[str], folder: Path, project: Path, log: Path) -> None:
        self._name, self._log = os.path.basename(argv[0]), log
        self._output, self._saved, self._save_at = b"", b"", 0.0
        self._started, ready = os.pipe()
        os.set_blocking(self._started, False)
        self._keeper = start_keeper(environment(folder, project), ready)
        assert self._keeper.stdin and self._keeper.stdout
        self._lifeline, self._pipe = self._keeper.stdin, self._keeper.stdout
        self._family = sandbox_boot.Family(self._keeper.pid)
        job = {"argv": list(argv), "cwd": str(folder), "ready": ready, "pass_fds": [], "isolated": False}
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(marshal.dumps({"method": "none", "judge": os.getpid(), "job": job}))

    @property
    def running(self) -> bool:
        return self._keeper.poll() is None

    def listen(self, seconds: float) -> None:
        """Wait this long, and take in what it prints."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if not self._take(left):
                time.sleep(min(left, 0.005))
        if time.monotonic() >= self._save_at:
            self._family.poll()
            self.save_log()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It can neither disturb a timing nor edit a file under the judge. After an error it stays paused."""
        stopped: list[int] = []
        for _ in range(20):  # a process may fork before its signal arrives
            if not (fresh := sorted(self._family.poll().difference(stopped))):
                break
            _signal(fresh, signal.SIGSTOP)
            stopped += fresh
        yield
        _signal(stopped[::-1], signal.SIGCONT)  # children first, so that no shell sees a job stopped

    def end(self) -> str:
        """Ends every process. Returns how the program failed, if it had ended by itself and not well."""
        status = self._keeper.poll()
        self._lifeline.close()
        self._keeper.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(3)
        _signal(sorted(self._family.poll()), signal.SIGKILL)  # in case the keeper itself was killed
        for _ in range(16):
            self._take(0)
        self._pipe.close()
        with open(self._started, "rb", buffering=0) as confirmation:
            started = confirmation.read(1)
        if not status:
            return ""
        how = f"exited with status {status}" if started else "could not start"
        last_words = without_secrets(self._output).decode(errors="replace")[-600:].strip()
        return f"{self._name} {how}" + (f": {last_words}" if last_words else "")

    def save_log(self, always: bool = False) -> None:
        """The end of its output."""
        if always or self._output != self._saved:
            with contextlib.suppress(OSError):
                write_whole(self._log, without_secrets(self._output))
        self._saved, self._save_at = self._output, time.monotonic() + 1

    def _take(self, seconds: float) -> bool:
        chunk = self._pipe.read(1 << 16) if select.select([self._pipe], [], [], seconds)[0] else b""
        self._output = (self._output + chunk)[-MAX_LOG_BYTES:]
        return bool(chunk)


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
