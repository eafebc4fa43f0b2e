"""CUDA architectures as nvcc names them, for builds on a machine with no GPU."""

import re

from autokernel_ci.runtime.errors import CannotRun

# Words of a device's slug.
_CARDS = {
    "75": "t4",
    "80": "a30 a100 a800",
    "86": "a10 a10g a40 a4000 a5000 a6000 3080 3090",
    "89": "ada l4 l20 l40 l40s 4080 4090",
    "90a": "gh200 h20 h100 h200 h800",
    "100a": "b200 gb200",
    "120a": "5080 5090",
}


def arch_name(major: int, minor: int) -> str:
    return f"{major}{minor}a" if major >= 9 else f"{major}{minor}"


def parse_arch(text: str) -> str:
    match = re.fullmatch(r"(?:sm_)?([7-9]|1[0-9])\.?([0-9])a?", text)
    if not match:
        raise CannotRun(f"--arch takes a compute capability, such as 8.0 or 9.0, not {text!r}")
    return arch_name(int(match[1]), int(match[2]))


def card_arch(device: str) -> str | None:
    """That of a binding's device, if it is a well-known card."""
    words = set(device.split("-"))
    return next((arch for arch, cards in _CARDS.items() if words.intersection(cards.split())), None)
