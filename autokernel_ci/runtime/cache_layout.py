"""Takes a cache apart into a layout and tensors, and builds a stand-in for it from those.

A cache is any plain object that holds tensors. Its *packed* form is the tuple `(layout, *tensors)`, so
guards, traces and cases treat its tensors as any argument's. An integer in it, such as a position, is packed
as an empty tensor of shape `(n, 0)`. It is then a size, which may be symbolic and have a range.

Where layers share a cache, each reads one entry of its lists. Only that entry is packed.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from autokernel_ci.runtime.cache_entries import EntryDict, EntryList
from autokernel_ci.runtime.errors import Untraceable
from autokernel_ci.runtime.objects import CacheSlot

MAX_PARTS = 32  # tensors and integers
_MAX_DEPTH = 8
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_SEQUENCES = (list, tuple, torch.Size)

# One of: (TENSOR,), (INTEGER,), (CONSTANT, type, value), (HOLDER, type, keys, nodes), and
# (ENTRY, list or dict, the number of other entries, the node of the layer's own or None).
Node = tuple[Any, ...]
TENSOR, INTEGER, CONSTANT, HOLDER, ENTRY = range(5)


class NotPlain(Untraceable):
    """The object holds something that a stand-in could not have."""


@dataclass(frozen=True, repr=False)
class Layout:
    """All of a cache but its tensors and integers."""

    root: Node
    selector: str | None  # the module's attribute that says which entry is its own, such as `layer_idx`
    index: int | None  # that attribute's value
    written: tuple[str, ...] = ()  # in a case: the paths of the tensors that the site writes in place

    def __repr__(self) -> str:
        return f"<{self.structure}>"

    @property
    def structure(self) -> str:
        """The same for each layer."""
        return _text(self.root)

    @property
    def slot(self) -> CacheSlot:
        return CacheSlot(self.structure, self.selector, self.written)

    @property
    def paths(self) -> tuple[str, ...]:
        """Of its tensors and integers, in the order in which they are packed."""
        return _paths(self.root)

    @property
    def classes(self) -> list[type]:
        nodes = [node for _, node in _nodes(self.root, "")]
        found = [node[1] if node[0] == HOLDER else node[2] for node in nodes if node[0] in (HOLDER, CONSTANT)]
        return [each for each in found if isinstance(each, type)]

    def at(self, module: Any) -> "Layout":
        """As another layer would find it."""
        return replace(self, index=index_of(module, self.selector))

    def build(self, tensors: Sequence[torch.Tensor], strays: list[str]) -> Any:
        """An object of the cache's class around these very tensors. `strays` is as for an EntryList."""
        remaining = iter(tensors)

        def make(node: Node) -> Any:
            if node[0] in (TENSOR, INTEGER):
                return next(remaining) if node[0] == TENSOR else next(remaining).shape[0]
            if node[0] == CONSTANT:
                return node[2]
            if node[0] == ENTRY:
                assert self.index is not None
                own = [make(node[3])] if node[3] else []
                return (EntryList if node[1] is list else EntryDict)(self.index, node[2], own, strays)
            _, kind, keys, nodes = node
            if kind in _SEQUENCES:
                return kind([make(each) for each in nodes])
            made = {} if kind is dict else object.__new__(kind)
            (made if kind is dict else vars(made)).update(zip(keys, map(make, nodes), strict=True))
            return made

        return make(self.root)


def index_of(module: Any, selector: str | None) -> int | None:
    if selector is None:
        return None
    try:
        index = attrgetter(selector)(module)
    except AttributeError:
        index = None
    if type(index) is not int or index < 0:
        raise NotPlain(f"the module's {selector} is no index")
    return index


class Contents:
    """What a cache holds now. Raises NotPlain."""

    def __init__(self, cache: Any, selector: str | None, index: int | None) -> None:
        self.parts: list[Any] = []  # its tensors and integers
        self._holders: dict[int, Any] = {}
        self.layout = Layout(self._node(cache, index, 0), selector, index)

    def packed(self, device: torch.device) -> tuple[Any, ...]:
        return self.layout, *(
            part
            if isinstance(part, torch.Tensor)
            else torch.empty((part, 0), dtype=torch.uint8, device=device)
            for part in self.parts
        )

    def undoer(self) -> Callable[[], None]:
        """It puts back each attribute and entry as it is now, though not the values in a tensor."""
        saved = [(holder, holder.copy()) for holder in self._holders.values() if type(holder) in (list, dict)]

        def undo() -> None:
            for holder, before in saved:
                holder.clear()
                (holder.update if type(holder) is dict else holder.extend)(before)

        return undo

    def _node(self, value: Any, index: int | None, depth: int) -> Node:
        kind: Any = type(value)
        if (kind is int and value >= 0) or kind is torch.SymInt or isinstance(value, torch.Tensor):
            if len(self.parts) == MAX_PARTS:
                raise NotPlain(f"it holds over {MAX_PARTS} tensors and integers")
            self.parts.append(value)
            return (INTEGER,) if kind is int or kind is torch.SymInt else (TENSOR,)
        if kind in _CONSTANTS or isinstance(value, (type, enum.Enum)):
            return CONSTANT, kind, value
        if depth == _MAX_DEPTH:
            raise NotPlain(f"it is nested over {_MAX_DEPTH} deep")
        is_container = kind in (*_SEQUENCES, dict, EntryList, EntryDict)
        if not (is_container or _is_plain_class(kind)):
            raise NotPlain(f"it holds a {kind.__name__}" if depth else "it is no plain Python object")
        holder = value if is_container else vars(value)
        if id(holder) in self._holders and kind not in (tuple, torch.Size):
            raise NotPlain(f"it holds one {kind.__name__} in two places")
        self._holders[id(holder)] = holder
        if index is not None and is_container and (entry := self._entry(value, index, depth)):
            return entry
        if kind in (EntryList, EntryDict):
            raise NotPlain("a layer's entry holds the list of all layers")
        # The order of a dict may matter. That of attributes does not, and a kernel may set them in another.
        keys = tuple(range(len(value)) if kind in _SEQUENCES else holder if is_container else sorted(holder))
        if kind is dict and not all(type(key) in (str, int) for key in keys):
            raise NotPlain("it holds a dict whose keys are not strings or integers")
        return HOLDER, kind, keys, tuple([self._node(holder[key], index, depth + 1) for key in keys])

    def _entry(self, entries: Any, index: int, depth: int) -> Node | None:
        """None for a container that has no entry for each layer."""
        if isinstance(entries, list):
            if len(entries) < index:
                raise NotPlain("it holds a list that is too short to have an entry for each layer")
            has_own = len(entries) > index
        elif type(entries) is EntryDict or (type(entries) is dict and all(type(k) is int for k in entries)):
            has_own = index in entries
        else:
            return None
        own = self._node(entries[index], None, depth + 1) if has_own else None
        return ENTRY, list if isinstance(entries, list) else dict, len(entries) - has_own, own


@functools.cache
def _is_plain_class(kind: Any) -> bool:
    """All of an instance's state is in its `__dict__`, and a copy does no harm when it is freed."""
    has_more = any(vars(base).get("__slots__") or "__call__" in vars(base) for base in kind.__mro__)
    is_python = kind.__new__ is object.__new__ and kind.__dictoffset__ != 0
    return is_python and not (has_more or hasattr(kind, "__del__"))


def _nodes(node: Node, path: str) -> Iterator[tuple[str, Node]]:
    yield path, node
    if node[0] == ENTRY and node[3]:
        yield from _nodes(node[3], f"{path}[i]")
    elif node[0] == HOLDER:
        for key, child in zip(node[2], node[3], strict=True):
            yield from _nodes(
                child, f"{path}[{key!r}]" if node[1] in (*_SEQUENCES, dict) else f"{path}.{key}"
            )


@functools.lru_cache(1024)
def _paths(root: Node) -> tuple[str, ...]:
    return tuple(path for path, node in _nodes(root, "") if node[0] in (TENSOR, INTEGER))


@functools.lru_cache(1024)
def _text(node: Node) -> str:
    if node[0] in (TENSOR, INTEGER):
        return "tensor" if node[0] == TENSOR else "int"
    if node[0] == CONSTANT:
        if node[1] is torch.device:
            return str(node[2].type)
        return node[2].__name__ if isinstance(node[2], type) else repr(node[2])
    if node[0] == ENTRY:
        return f"{node[1].__name__}(i={_text(node[3]) if node[3] else 'absent'})"
    items = zip(node[2], map(_text, node[3]), strict=True)
    return f"{node[1].__name__}({', '.join(f'{key}={text}' for key, text in items)})"
