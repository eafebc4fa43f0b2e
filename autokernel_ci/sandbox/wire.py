"""Messages between the judge and a worker.

Requests are pickled, since the judge is trusted. Replies are JSON and raw tensor bytes, since the
worker is not.
"""

import json
import math
import pickle
import socket
import struct
import time
from typing import Any

import torch

from autokernel_ci.runtime.device import dtype_name, named_dtype
from autokernel_ci.runtime.tensors import map_leaves

MAX_JSON_BYTES = 1 << 24
MAX_TENSOR_BYTES = 1 << 32
_LENGTH = struct.Struct("!Q")


def send_request(channel: socket.socket, request: Any) -> None:
    data = pickle.dumps(request)
    channel.sendall(_LENGTH.pack(len(data)) + data)


def receive_request(channel: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_receive(channel, _LENGTH.size, None))
    return pickle.loads(_receive(channel, length, None))


def send_reply(channel: socket.socket, reply: Any) -> None:
    """Tensors in the reply are flat."""
    tensors: list[torch.Tensor] = []

    def placeholder(tensor: torch.Tensor) -> dict[str, Any]:
        tensors.append(tensor.detach().contiguous().cpu())
        return {"$tensor": [dtype_name(tensor.dtype), tensor.numel()]}

    data = json.dumps(map_leaves(torch.Tensor, placeholder, reply)).encode()
    channel.sendall(_LENGTH.pack(len(data)) + data)
    for tensor in tensors:
        if tensor.numel():
            channel.sendall(tensor.view(torch.uint8).numpy().data)


def receive_reply(channel: socket.socket, deadline: float) -> Any:
    """Raises TimeoutError, EOFError, or ValueError for what is no reply."""
    (length,) = _LENGTH.unpack(_receive(channel, _LENGTH.size, deadline))
    if length > MAX_JSON_BYTES:
        raise ValueError("the reply is too long")
    text, total = _receive(channel, length, deadline), 0

    def with_tensor(item: dict[str, Any]) -> Any:
        nonlocal total
        if "$tensor" not in item:
            return item
        dtype, count = named_dtype(str(item["$tensor"][0])), int(item["$tensor"][1])
        total += count * dtype.itemsize
        if count < 0 or total > MAX_TENSOR_BYTES:
            raise ValueError("the reply's tensors are too large")
        data = torch.empty(count * dtype.itemsize, dtype=torch.uint8)
        _receive_into(channel, data.numpy().data, deadline)
        return data.view(dtype) if count else torch.empty(0, dtype=dtype)

    return json.loads(text, object_hook=with_tensor)


def _receive(channel: socket.socket, length: int, deadline: float | None) -> bytearray:
    data = bytearray(length)
    _receive_into(channel, memoryview(data), deadline)
    return data


def _receive_into(channel: socket.socket, view: memoryview, deadline: float | None) -> None:
    while len(view):
        if deadline is not None and math.isfinite(deadline):
            channel.settimeout(max(deadline - time.monotonic(), 1e-3))
            if time.monotonic() > deadline:
                raise TimeoutError
        received = channel.recv_into(view)
        if not received:
            raise EOFError
        view = view[received:]
