"""The program in the sandbox. It imports torch once, then forks a clean worker for each experiment."""

import contextlib
import ctypes
import importlib
import json
import os
import pkgutil
import resource
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from autokernel_ci.judge.correctness.tamper import Misconduct
from autokernel_ci.judge.inspection.worker import InspectionWorker
from autokernel_ci.judge.site_worker import SiteWorker
from autokernel_ci.judge.whole_job.worker import ModelWorker
from autokernel_ci.runtime.errors import describe
from autokernel_ci.sandbox import wire

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_WORKERS = {"site": SiteWorker, "inspection": InspectionWorker, "model": ModelWorker}


def main(control: socket.socket, setup: dict[str, Any]) -> None:
    """For each socket that arrives, fork. On the next byte, end that worker and report how it ended."""
    sys.path[:] = setup["path"]
    torch.set_num_threads(1)  # OpenMP threads do not survive a fork
    for name in setup["preload"]:
        with contextlib.suppress(Exception):  # a worker that needs the module will report it
            importlib.import_module(name)
    _warm_triton()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # tvm-ffi's handler spends seconds on a backtrace
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a segfault is reported at once, not after a dump
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_DUMPABLE, 0)  # a worker cannot reach into this process, and so into later workers
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        pid = os.fork()
        if pid == 0:
            control.close()
            _prctl(_PR_SET_DUMPABLE, 1)
            serve(socket.socket(fileno=descriptors[0]))
        os.close(descriptors[0])
        control.recv(1)
        control.sendall(b"%4d" % _end(pid))


def _warm_triton() -> None:
    """Triton hashes its own library before the first compilation, which takes about a second."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _end(pid: int) -> int:
    """Kill the worker and all that it left behind. Returns its exit status."""
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    while orphans := [
        int(n) for path in Path("/proc/self/task").glob("*/children") for n in path.read_text().split()
    ]:
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    return status


def serve(channel: socket.socket) -> NoReturn:
    """The first request builds the worker, by its kind or as "module:Class". Later ones call its methods."""
    status, worker = 0, None
    try:
        while True:
            name, args = wire.receive_request(channel)
            try:
                if worker is None:
                    worker, reply = (_WORKERS.get(name) or pkgutil.resolve_name(name))(*args), None
                    inspect = worker.inspect  # bound before a candidate can replace it
                else:
                    reply = getattr(worker, name)(*args)
                    inspect()
                wire.send_reply(channel, {"result": reply})
            except Misconduct as error:
                wire.send_reply(channel, {"misconduct": str(error)})
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                wire.send_reply(channel, {"raised": describe(error, 2000), "kind": type(error).__name__})
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
