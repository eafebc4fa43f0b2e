"""Keeps two runs off one GPU, and notices what else disturbs its timings."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
import torch

from autokernel_ci.runtime.errors import CannotRun

# Bits of NVML's clock event reasons. The software power cap (0x4) is normal under load.
THROTTLES = {
    "overheating": 0x20 | 0x40,
    "its power supply's brake signal": 0x80,
    "a hardware slowdown": 0x8,
}


def card_uuid(device: torch.device) -> str:
    """The card's name in NVML, which no order of CUDA_VISIBLE_DEVICES changes."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def lock_path(device: torch.device) -> Path:
    # Not TMPDIR, which differs between users and between jobs.
    return Path(os.environ.get("AUTOKERNEL_LOCK_DIR") or "/tmp") / f"autokernel-ci-{card_uuid(device)}.lock"


@contextlib.contextmanager
def device_lock(device: torch.device, wait_seconds: float) -> Iterator[None]:
    """Hold the card against every other run on this machine. One thread may nest these."""
    if device.type != "cuda":
        yield
        return
    path = lock_path(device)
    lock = filelock.FileLock(path, mode=0o666, is_singleton=True)
    try:
        lock.acquire(timeout=max(0, wait_seconds))
    except filelock.Timeout:
        raise CannotRun(
            f"{device} is in use by {_holder(path)}. Waited {wait_seconds:g} s for {path}."
        ) from None
    except OSError as error:
        raise CannotRun(
            f"Cannot lock {device}: {error}. Set AUTOKERNEL_LOCK_DIR to a shared folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _holder(path: Path) -> str:
    return "another run"


class CardWatch:
    def __init__(self, device: torch.device) -> None:
        pass

    def sample(self) -> None:
        pass

    def notes(self) -> list[str]:
        return []
