"""Keeps a config or a function that a site was called with, so that the call can be made again anywhere."""

import functools
import hashlib
import io
import operator
import pickle
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from autokernel_ci.runtime.objects import ObjectSlot, slot_for
from autokernel_ci.runtime.rebind import Shadow

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    slot: ObjectSlot
    pickled: bytes

    def __repr__(self) -> str:
        return f"{self.slot!r} {hashlib.sha256(self.pickled).hexdigest()[:16]}"

    def restored(self) -> Any:
        """The same copy each time, since Dynamo would compile again for another."""
        return _loads(self.pickled)


def snapshot(value: Any) -> Snapshot | None:
    """None for a value of another kind, and for one that holds a tensor or a module, as a KV cache does."""
    if (slot := slot_for(value)) is None:
        return None
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception:
        return None
    return Snapshot(slot, file.getvalue()) if file.tell() <= _MAX_BYTES else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: Any) -> None:
        if isinstance(value, (torch.Tensor, torch.nn.Module)):
            raise pickle.PicklingError("it holds a tensor or a module")

    def reducer_override(self, value: Any) -> Any:
        """While a step is recorded, wrappers stand in for the functions and imported modules that it uses."""
        if isinstance(value, (Shadow, FunctionType)):
            for name in ("_autokernel_module", "_autokernel_watched"):
                if name in vars(value):
                    return operator.getitem, ((vars(value)[name],), 0)
        return super().reducer_override(value)


_loads = functools.lru_cache(256)(pickle.loads)
