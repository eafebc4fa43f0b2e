"""Names the hardware that a binding was measured on."""

import platform
import re

import torch


def device_name(device: torch.device) -> str:
    """A GPU's model. CPUs go by architecture, because C++ kernels are rebuilt for each machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type.upper()} {platform.machine()}"


def device_slug(device: torch.device) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", device_name(device).lower()).strip("-")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a torch dtype")
    return dtype


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
