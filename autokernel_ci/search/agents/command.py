"""The `command` agent: any program, or a person, edits a kernel in a folder and calls `./bench`."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from autokernel_ci.judge.candidate import Candidate
from autokernel_ci.project.config import Project
from autokernel_ci.project.library import backends_for
from autokernel_ci.project.results import format_results
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.store import SOURCE_FILES
from autokernel_ci.sandbox.errors import OutOfTime
from autokernel_ci.search.agents import command_client
from autokernel_ci.search.agents.briefing import PROGRAM, program_text
from autokernel_ci.search.agents.command_access import AgentAccess
from autokernel_ci.search.agents.command_folder import Unreadable, WorkFolder
from autokernel_ci.search.agents.command_process import Program, located
from autokernel_ci.search.agents.command_seal import FileSeal, files_under, stamps
from autokernel_ci.search.agents.workbench import Workbench
from autokernel_ci.search.extract import problem_files
from autokernel_ci.search.journal import Journal
from autokernel_ci.search.loop import Loop, Stop, Tampered

LOG = "agent.log"
LAST_EXPERIMENT_SECONDS = 20.0  # kept back for it, or more if experiments have taken longer
POLL_SECONDS = 0.05
USAGE = (command_client.__doc__ or "").strip()
FOLDER_NAMES = (PROGRAM, "site.md", "reference.py", "cases.json", "results.tsv", "bench", *SOURCE_FILES)
HOW_TO_WORK = """
## Working in this folder

Read `site.md` first. `kernel.py` is the best kernel so far, or a starter: edit it, and keep all your
work in this folder. `reference.py`, `cases.json` and `results.tsv` are copies for you to read.

```
{usage}
```

You have about {seconds:.0f} s, `./bench` included. It takes seconds, or up to two minutes when tuning,
and you are paused meanwhile.
When you exit or are stopped, `kernel.py` is judged once more if it is new. The best kernel is kept
whatever you leave there. A change to the model's code or to the judge ends the run with an error.
"""
log = logging.getLogger(__name__)


class CommandAgent:
    name, writes_kernels = "command", True

    def __init__(self, project: Project) -> None:
        command = project.config.agent_command
        if command is None and not (os.isatty(0) and os.isatty(2)):
            raise CannotRun(
                'the command agent needs agent-command = ["prog", "arg"] under [tool.autokernel] in '
                "pyproject.toml. To work by hand instead, run this from a terminal"
            )
        self._project, self._instructions = project, program_text(project)
        self._argv = located(command, project.folder, FOLDER_NAMES) if command else None
        self._access = AgentAccess(project, self._argv or ())
        self._served: dict[Path, Journal] = {}  # those whose winners have yet to be verified

    def obstacle(
        self, family: str | None, device_type: str, needs_gradients: bool, has_own_starter: bool = False
    ) -> str:
        return ""

    def run(self, loop: Loop) -> None:
        loop.judge.pool.distrust()  # now, as a sandbox that started later would write inside the seal
        try:
            loop.judge.wait_until_ready(loop.deadline)
        except OutOfTime:
            raise Stop("time") from None
        earlier = sorted(self._served.keys() - {loop.journal.folder})
        self._served[loop.journal.folder] = loop.journal
        folder = WorkFolder()
        try:
            turn = _Turn(
                loop, folder, FileSeal(self._project, [loop.judge.pool.folder, *earlier]), self._access.redact
            )
            turn.furnish(self._instructions)
            if self._argv is None:
                log.info("  edit kernel.py in %s, then run ./bench there. See its program.md", folder.path)
                turn.take(None)
            else:
                log.info("  the program's output goes to %s", loop.journal.folder / LOG)
                turn.take(Program(self._argv, folder.path, self._access, loop.journal.folder / LOG))
        except Tampered:
            for path in earlier:
                self._served[path].rewrite()
            raise
        finally:
            folder.close(keep=self._argv is None)


class _Turn:
    """One site. Nothing is judged before the files that the verdict rests on have been checked."""

    def __init__(self, loop: Loop, folder: WorkFolder, seal: FileSeal, redact: Callable[[str], str]) -> None:
        self._loop, self._folder, self._seal, self._redact = loop, folder, seal, redact
        self._workbench = Workbench(loop)
        self._given: set[str] = set()
        self._journal_stamps = self._stamp_journal()
        self._seconds = self._workbench.seconds_left
        self._done = False

    def furnish(self, instructions: str) -> None:
        problem = self._loop.judge.problem
        seconds = self._last_call() - time.monotonic()
        self._folder.write(problem_files(problem, backends_for(problem.device.type)[0]))
        self._folder.write(
            {PROGRAM: (instructions + HOW_TO_WORK.format(usage=USAGE, seconds=seconds)).encode()}
        )
        self._give_best()
        self._refresh()

    def take(self, program: Program | None) -> None:
        """Always raises Stop."""
        try:
            self._serve(program)
            stop = Stop("finished" if self._done or (program and not program.running) else "time")
        except Stop as raised:
            stop = raised
        finally:
            failure = program.end() if program else ""
            self._repair_journal()
            if program:
                program.save_log(always=True)
        self._check()
        try:
            self._judge_what_is_left()
        except Unreadable as error:
            stop = Stop(stop.reason, f"its last kernel was not judged: {error}")
        except Stop as raised:
            stop = raised
        raise Stop("agent error", failure) if failure else stop

    def _serve(self, program: Program | None) -> None:
        while not self._done and time.monotonic() < self._last_call() and (not program or program.running):
            request = self._folder.next_request()
            if request is None:
                (program.listen if program else time.sleep)(POLL_SECONDS)
                continue
            name, words = request
            with program.paused() if program else contextlib.nullcontext():
                self._repair_journal()
                self._check()
                try:
                    self._folder.answer(name, *self._carry_out(words))
                except Stop as stop:
                    self._folder.answer(name, f"Your turn is over ({stop}).", 2)
                    raise
                finally:
                    self._seal.renew()
                    self._journal_stamps = self._stamp_journal()

    def _carry_out(self, words: list[str]) -> tuple[str, int]:
        """The answer to a call of `./bench`, and its exit status."""
        words = [self._redact(word.encode(errors="replace").decode()) for word in words]
        try:
            match words:
                case ["--done"]:
                    self._done = True
                    answer = "Your turn is over. kernel.py is judged once more if it is new."
                case ["--restore"]:
                    self._give_best()
                    answer = "kernel.py is now the best kernel so far, or the starter if none was kept."
                case ["--profile", view]:
                    answer = self._workbench.profile(self._kernel(), view)
                case ["--tune", *description]:
                    answer = self._workbench.tune(self._kernel(), " ".join(description) or "tuned")
                    answer += "\n./bench --restore gives you the best kernel, with its values written in."
                case [first, *_] if first.startswith("--") or first == "-h":
                    return USAGE, 0 if first in ("--help", "-h") else 2
                case _:
                    answer = self._workbench.experiment(self._kernel(), " ".join(words))
        except Unreadable as error:
            return f"Not run: {error}.", 2
        self._refresh()
        return answer, 0

    def _judge_what_is_left(self) -> None:
        files = self._kernel()
        if Candidate(files).digest not in self._given:
            self._workbench.experiment(files, "the file as the agent left it")

    def _last_call(self) -> float:
        """When the program has to stop, so that its last kernel can still be judged."""
        rows = [row for row in self._loop.journal.rows[-8:] if row.correctness != "TIMEOUT"]
        longest = max(row.seconds or 0 for row in rows) if rows else 0
        return self._loop.deadline - min(max(LAST_EXPERIMENT_SECONDS, 1.5 * longest), self._seconds / 2)

    def _kernel(self) -> dict[str, bytes]:
        files = self._folder.kernel()
        for name, content in files.items():
            if self._redact(text := content.decode(errors="replace")) != text:
                raise Unreadable(f"{name} holds a secret from the environment or from the program's login")
        return files

    def _give_best(self) -> None:
        files = self._workbench.best_files()
        self._given.add(Candidate(files).digest)
        self._folder.set_kernel(files)

    def _refresh(self) -> None:
        results = format_results(self._loop.journal.rows)
        self._folder.write({"results.tsv": results.encode(), "site.md": self._workbench.brief().encode()})

    def _check(self) -> None:
        if changed := self._seal.changed():
            others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            raise Tampered(
                f"{changed[0]}{others} changed while the agent ran. Verdicts rest on that, so nothing "
                "more was judged. Undo any change to code before the next run"
            )

    def _stamp_journal(self) -> dict[str, object]:
        folder = self._loop.journal.folder
        return stamps(path for path in files_under(folder) if path != str(folder / LOG))

    def _repair_journal(self) -> None:
        if self._stamp_journal() != self._journal_stamps:
            log.info("  the journal was edited from outside, and has been written again")
            self._loop.journal.rewrite()
            self._journal_stamps = self._stamp_journal()
