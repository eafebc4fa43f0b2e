"""Stand-ins for a cache's list or dict of layers, which hold one layer's entry and refuse the others.

Each refusal is also added to `strays`, since the code that asked may catch the exception.
"""

from typing import Any, NoReturn

from autokernel_ci.runtime.errors import Untraceable

_STRAYS = "it uses an entry of its cache that belongs to another layer"
_OTHER = object()
_OF_ALL_ENTRIES = (
    *("__iter__", "__reversed__", "__contains__", "__delitem__", "__eq__", "__ne__", "__add__", "__iadd__"),
    *("__mul__", "__rmul__", "__imul__", "__or__", "__ror__", "__ior__", "clear", "copy", "count", "extend"),
    *("index", "insert", "items", "keys", "pop", "popitem", "remove", "reverse", "sort", "update", "values"),
)


class _OneEntry:
    _index: int
    _strays: list[str]

    def __init_subclass__(cls) -> None:
        for name in _OF_ALL_ENTRIES:
            if hasattr(cls, name) and name not in vars(cls):
                setattr(cls, name, _OneEntry._refuse)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._strays.append(_STRAYS)
        raise Untraceable(_STRAYS)

    def _own(self, key: Any) -> int:
        return key if type(key) is int and key == self._index else self._refuse()


class EntryList(_OneEntry, list[Any]):
    def __init__(self, index: int, others: int, own: list[Any], strays: list[str]) -> None:
        list.__init__(self, [_OTHER] * index + own + [_OTHER] * (others - index) * len(own))
        self._index, self._strays = index, strays

    def __getitem__(self, key: Any) -> Any:
        return list.__getitem__(self, self._own(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        list.__setitem__(self, self._own(key), value)

    def append(self, value: Any) -> None:
        self._own(len(self))
        list.append(self, value)


class EntryDict(_OneEntry, dict[int, Any]):
    def __init__(self, index: int, others: int, own: list[Any], strays: list[str]) -> None:
        dict.__init__(self, [(index, value) for value in own])
        self._index, self._others, self._strays = index, others, strays

    def __len__(self) -> int:
        return self._others + dict.__len__(self)

    def __contains__(self, key: Any) -> bool:
        return dict.__contains__(self, self._own(key))

    def __getitem__(self, key: Any) -> Any:
        return dict.__getitem__(self, self._own(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, self._own(key), value)

    def get(self, key: Any, default: Any = None) -> Any:
        return dict.get(self, self._own(key), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return dict.setdefault(self, self._own(key), default)
