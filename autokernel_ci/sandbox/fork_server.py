"""The program in the sandbox. It imports torch once, then forks a clean worker for each request."""

import contextlib
import gc
import importlib
import os
import pkgutil
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from autokernel_ci.runtime.errors import describe
from autokernel_ci.sandbox import compiling, wire
from autokernel_ci.sandbox.boot import PR_SET_CHILD_SUBREAPER, PR_SET_DUMPABLE, prctl
from autokernel_ci.sandbox.errors import Misconduct


def main(control: socket.socket) -> None:
    """After the setup, each request follows one byte, which for a fork carries the new worker's socket."""
    # Unpickling imports the module of `on_start`, before a project's files are on the path to shadow any.
    search, on_start, modules = wire.receive_request(control)
    sys.path[:] = search
    if on_start:
        on_start()
    torch.set_num_threads(1)  # OpenMP threads do not survive a fork
    _preload(modules)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a segfault is reported at once, not after a dump
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_DUMPABLE, 0)  # a worker cannot reach into this process, and so into later workers
    workers: set[int] = set()
    wire.send_reply(control, "ready")
    while (message := socket.recv_fds(control, 1, 1))[0]:
        result = None
        match wire.receive_request(control):
            case ("fork",):
                workers.add(result := _fork(control, message[1][0]))
            case ("preload", modules):
                _preload(modules)
            case ("signal", number, spared):
                for pid in workers - {spared}:
                    with contextlib.suppress(OSError):
                        os.killpg(pid, number)
            case ("end", pid):
                workers.remove(pid)
                result = _end(pid, workers)
        wire.send_reply(control, result)


def _preload(modules: Sequence[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception, SystemExit):  # a worker that needs the module will report it
            importlib.import_module(name)
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()  # a second of hashing
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # tvm-ffi's handler spends seconds on a backtrace
    gc.freeze()  # collections in a worker then neither walk nor copy the imported modules


def _fork(control: socket.socket, descriptor: int) -> int:
    if (pid := os.fork()) == 0:
        control.close()
        os.setpgid(0, 0)  # its compilers are then paused with it
        prctl(PR_SET_DUMPABLE, 1)
        _serve(socket.socket(fileno=descriptor))
    os.close(descriptor)
    return pid


def _end(pid: int, others: set[int]) -> int:
    """Kill the worker and all that it left behind. Returns its exit status."""
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    while orphans := _children() - others:
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    return status


def _children() -> set[int]:
    return {
        int(pid) for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()
    }


def _serve(channel: socket.socket) -> NoReturn:
    """The first request builds the worker, named as "module:Class". Later ones call its methods.

    If it has a `check_process` method, that runs after each call.
    """
    status, worker = 0, None
    compiling.connect(channel)
    try:
        while True:
            name, args = wire.receive_request(channel)
            try:
                if worker is None:
                    worker, reply = pkgutil.resolve_name(name)(*args), None
                    # Bound before a candidate can replace it.
                    check: Callable[[], None] = getattr(worker, "check_process", lambda: None)
                else:
                    reply = getattr(worker, name)(*args)
                    check()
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
    main(socket.socket(fileno=int(sys.argv[1])))
