"""What every command shares: its options, its output, its exit status and its way of stopping."""

import json
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from autokernel_ci.project.config import SCRATCH
from autokernel_ci.project.disk import full_disk
from autokernel_ci.runtime.errors import CannotRun

DeviceOption = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
WorkloadArgument = Annotated[
    str | None, typer.Argument(metavar="[WORKLOAD]", help="Default: every workload.")
]
AgentOption = Annotated[str | None, typer.Option("--agent", help="Default: the config's.")]
GRACE_SECONDS = 5


@dataclass
class Report:
    """A command's result, as JSON and as text."""

    data: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    status: int = 0
    summarised: bool = False  # the run's page on GitHub has the result

    def table(self, header: list[str], rows: list[list[str]], numeric: tuple[int, ...] = ()) -> None:
        """Plain columns that never wrap or cut an id, so that it can be copied."""
        cells = [header, *([" ".join(cell.split()) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = (
                cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row)
            )
            self.lines.append("  ".join(padded).rstrip())


def inert(text: str) -> str:
    """Text from a model or a kernel must not steer a terminal, or be a command to GitHub Actions."""
    lines = (
        "".join(c if c.isprintable() else " " for c in line)
        for line in text.replace("##[", "## [").split("\n")
    )
    return "\n".join(f"| {line}" if line.lstrip().startswith("::") else line for line in lines)


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started()), 60)
        print(inert(f"{minutes:3}:{seconds:02} {record.getMessage()}"), file=sys.stderr, flush=True)


_IMPORTED = time.monotonic()


def started() -> float:
    """When this process began, on the monotonic clock. A time box includes the time to import torch."""
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return min(max(time.monotonic() - age, _IMPORTED - 10), _IMPORTED)
    return _IMPORTED


def deadline_after(minutes: float) -> float:
    if not 0 < minutes < math.inf:
        raise CannotRun(f"--minutes must be more than 0, not {minutes:g}")
    return started() + 60 * minutes


@contextmanager
def command(as_json: bool) -> Iterator[Report]:
    """While the command works, all that anything prints goes to stderr. Its report alone goes to stdout."""
    sys.dont_write_bytecode = True  # the user's tree gains no __pycache__
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    logger = logging.getLogger("autokernel_ci")
    logger.handlers, logger.propagate = [_Progress()], False
    logger.setLevel(logging.INFO)
    _stop_on_signals()
    report = Report()
    sys.stdout.flush()
    stdout = os.fdopen(os.dup(1), "w", encoding="utf-8" if as_json else sys.stdout.encoding, errors="replace")
    os.dup2(2, 1)
    try:
        yield report
    except CannotRun as error:
        _fail(report, str(error))
    except KeyboardInterrupt:
        _fail(report, "stopped by a signal. Finished experiments are saved, and the next run carries on")
    except Exception as error:
        print(inert(traceback.format_exc()), file=sys.stderr)
        _fail(report, cause_of(error))
    with stdout:
        if as_json or report.lines:
            print(_json(report.data) if as_json else inert("\n".join(report.lines)), file=stdout)
    raise typer.Exit(report.status)


def cause_of(error: Exception) -> str:
    if isinstance(error, CannotRun):
        return str(error)
    words = f"{type(error).__name__}: {error}"
    return full_disk(words, Path(SCRATCH).absolute()) or words


def _fail(report: Report, message: str) -> None:
    print(inert(f"error: {message}"), file=sys.stderr, flush=True)
    report.data["error"], report.status = message, 2


def _json(data: dict[str, Any]) -> str:
    """JSON has no infinity, and Actions reads `##[` as a command anywhere in a line."""
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return json.dumps(finite).replace("##[", "## [")


def _stop_on_signals() -> None:
    """Unwind on SIGINT or SIGTERM. If a long native call is in the way, exit: the sandbox dies with us."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def watch() -> None:
        while os.read(reader, 1)[0] not in (signal.SIGINT, signal.SIGTERM):
            pass
        time.sleep(GRACE_SECONDS)
        os._exit(2)

    threading.Thread(target=watch, daemon=True, name="signals").start()
