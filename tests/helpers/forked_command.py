"""Runs the command line in a new process, forked from one that has imported torch and nothing of ours."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo"])


def run_forked(arguments, cwd, env, timeout=600, constants=None):
    """As `subprocess.run` of `python -m autokernel_ci`, with its output captured as text. CPU only.

    `constants` gives other values to those that it names by their dotted paths.
    """
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = _context.Process(target=_main, args=(arguments, str(cwd), dict(env), out, err, constants))
        process.start()
        try:
            process.join(timeout)
            if process.exitcode is None:
                raise subprocess.TimeoutExpired(arguments, timeout, out.read_text(), err.read_text())
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read_text(), err.read_text())


def _main(arguments, cwd, env, out, err, constants):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in (1, out), (2, err):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = arguments
    sys.path.insert(0, cwd)
    for name, value in (constants or {}).items():
        mock.patch(name, value).start()
    runpy.run_module("autokernel_ci", run_name="__main__")
