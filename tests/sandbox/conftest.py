"""Each guarantee of the box, beside a control that shows the same check failing without it.

Every secret here is a decoy, and every socket one that the test opened.
"""

import functools
import json
import sys
import textwrap

import pytest
from boxes import PRELUDE, write

from autokernel_ci.sandbox import process as sandbox
from autokernel_ci.sandbox.process import Sandbox

probe = functools.cache(sandbox.probe)


@pytest.fixture(autouse=True)
def _on_linux():
    if sys.platform != "linux":
        pytest.skip("needs Linux")


def available(method):
    if method != "none" and probe(method):
        pytest.skip(f"{method}: {probe(method)}")
    return method


@pytest.fixture(params=["bubblewrap", "unshare"])
def isolated(request):
    return available(request.param)


@pytest.fixture(params=["bubblewrap", "unshare", "none"])
def method(request):
    return available(request.param)


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project/model.py").parent


@pytest.fixture
def start(project, monkeypatch):
    """Starts Python code in a box, with the scratch folder inside the read-only project."""
    monkeypatch.setattr(sandbox, "POLL_SECONDS", 0.02)
    boxes = []

    def start(method, code, *args, flags=("-S",), **options):
        argv = [sys.executable, *flags, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]
        options = {"cwd": project, "scratch": project / "scratch", "read_only": [project]} | options
        boxes.append(Sandbox(argv, method=method, **options))
        return boxes[-1]

    yield start
    for box in boxes:
        box.kill()


@pytest.fixture
def run(start):
    """Runs Python code in a box to its end, and returns what it reported."""

    def run(*args, **options):
        box = start(*args, **options)
        status, output = box.wait(120), box.output()
        assert status == 0, output
        return json.loads(output.splitlines()[-1])

    return run
