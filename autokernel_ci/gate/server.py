"""The program in one side's sandbox. It imports torch once, and forks each measuring process."""

import contextlib
import gc
import importlib
import os
import resource
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from autokernel_ci.gate.imports import Redirect
from autokernel_ci.gate.worker import GateWorker
from autokernel_ci.runtime.errors import describe
from autokernel_ci.sandbox import wire


def main(control: socket.socket, redirect: Redirect, search: list[str]) -> None:
    """Each request follows one byte, which for a fork carries the new process's socket."""
    redirect.install(search)
    torch.set_num_threads(1)  # OpenMP threads do not survive a fork
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while (message := socket.recv_fds(control, 1, 1))[0]:
        name, args = wire.receive_request(control)
        result: Any = None
        if name == "preload":
            for module in args:
                with contextlib.suppress(Exception, SystemExit):  # a process that needs it will report it
                    importlib.import_module(module)
        elif name == "fork":
            gc.freeze()  # collections then neither walk nor copy the imported modules
            if (result := os.fork()) == 0:
                control.close()
                _serve(socket.socket(fileno=message[1][0]), GateWorker(redirect))
            os.close(message[1][0])
        else:
            for pid in args:
                os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            result = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in args]
        wire.send_reply(control, {"result": result})


def _serve(channel: socket.socket, worker: GateWorker) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that its children, such as a data loader's, end with it
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        while True:
            name, args = wire.receive_request(channel)
            try:
                wire.send_reply(channel, {"result": getattr(worker, name)(*args)})
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                text = describe(error, 2000).removeprefix("CannotRun: ")
                wire.send_reply(channel, {"raised": text, "kind": type(error).__name__})
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Redirect(*map(Path, sys.argv[2:5])), sys.argv[5:])
