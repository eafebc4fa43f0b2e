"""Working folders that go when their process does, even if it is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    """A new folder, locked while in use. Those that nobody holds are a killed run's, and are cleared."""
    with ExitStack() as cleanup:
        with _locked(parent, fcntl.LOCK_EX):
            for old in parent.glob("run-*"):
                with suppress(OSError), _locked(old, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(old)
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
            cleanup.enter_context(_locked(folder, fcntl.LOCK_EX))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
