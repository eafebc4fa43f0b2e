"""A quick check that the Python values which a site's code reads are still the same.

A trace holds only while the constants, attributes, helpers and classes behind it stay as they were. A walk
follows the names in the code that ran, from the module, the globals and the closures, and spells out a
test of each value that it meets. The tests start at the module, so layers that are alike share them.

The walk cannot see what lies outside Python's objects: a file, the clock, or the state of a C extension.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import operator
import os
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from autokernel_ci.runtime.cache_calls import is_packed
from autokernel_ci.runtime.cache_layout import Layout
from autokernel_ci.runtime.errors import DrawsNumbers, Untraceable
from autokernel_ci.runtime.guard import PLAIN, dense, is_dense
from autokernel_ci.runtime.invocation import Invocation
from autokernel_ci.runtime.objects import slot_for
from autokernel_ci.runtime.reads import Reads, bytecode, home_of, is_plumbing, is_unseen
from autokernel_ci.runtime.unrolled import Unrolled

MAX_VALUES = 20_000
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_autokernel"}
_PROBES = {"getattr", "hasattr", "AttributeError", "Exception", "__getattr__"}
_LISTINGS = {*_TABLES, *(f"{named}{what}" for named in ("", "named_") for what in ("children", "modules"))}
_LISTINGS |= {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_KNOWS_CACHE = "it may know a cache by its identity, and the checks run on a stand-in for the cache"
_LEAST_ADDRESS = 1 << 24  # a smaller integer is no object's `id` or `hash`
_FEW = 6  # names that are quicker to look up one by one
_CACHED_FUNCTION: type = type(functools.cache(abs))
# How to reach what each of these holds.
_PARTS: dict[type, tuple[Callable[[Any], Any], ...]] = {
    MethodType: (attrgetter("__func__"), attrgetter("__self__")),
    functools.partial: (attrgetter("func", "args", "keywords"),),
    functools.cached_property: (attrgetter("func"),),
    property: (attrgetter("fget"),),
    staticmethod: (attrgetter("__func__"),),
    classmethod: (attrgetter("__func__"),),
    weakref.ref: (operator.call,),
    contextvars.ContextVar: (operator.methodcaller("get", None),),
    # The second shows that its cache has been cleared.
    _CACHED_FUNCTION: (attrgetter("__wrapped__"), lambda function: function.cache_info()[1:]),
}
_CONTAINERS = (tuple, list, collections.deque, dict)


def same_values(reads: Reads, call: Invocation) -> tuple[Unrolled, list[str]]:
    """The start of a function of `(module, args, kwargs)`, and its variables that hold tensors.

    It returns False unless the arguments, and the values that `reads` lead to, are as they are now.
    """
    walk = _whole_walk(reads, call)
    walk.add_arguments(call)
    return walk.code, walk.tensors


def holders_of(reads: Reads, call: Invocation) -> list[Any]:
    """The containers, namespaces and cells that the code could change."""
    return _whole_walk(reads, call).holders


def is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ == "ndarray"


def is_generator(value: Any) -> bool:
    """One of random numbers, or a method of one."""
    owner = getattr(value, "__self__", value) if callable(value) and not isinstance(value, type) else value
    return isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random.")


@functools.lru_cache(4096)
def _is_id_of(number: int, *kinds: type) -> bool:
    """Whether it is the `id` or the `hash` of a live object of these classes. It looks at every object."""
    alive = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    return any(number in (id(each), object.__hash__(each)) for each in alive)


def _whole_walk(reads: Reads, call: Invocation) -> "_Walk":
    while True:  # a string among the values may name an attribute that has been passed over
        known = len(reads.names), len(reads.strings), len(reads.codes)
        walk = _Walk(reads, call)
        if (len(reads.names), len(reads.strings), len(reads.codes)) == known:
            return walk


class _Walk:
    def __init__(self, reads: Reads, call: Invocation) -> None:
        self.code = Unrolled("module, args, kwargs", **PLAIN)
        self.tensors: list[str] = []
        self.holders: list[Any] = []
        self._reads, self._reflects = reads, reads.reflects
        self._may_find_nothing = self._reflects or not _PROBES.isdisjoint(reads.names)
        self._seen: dict[int, tuple[str, Any]] = {}  # each object's expression; holding it keeps its id
        self._count, self._has_children = 0, False
        self._caches = {kind for _, x in self._arguments(call) if is_packed(x) for kind in x[0].classes[:1]}
        self._takes_ids = any({"id", "hash"} & bytecode(code).global_names for code in reads.codes)
        self._visit(self.code.value(call.site) if call.module is None else "module", call.site, is_site=True)
        for expression, value in self._arguments(call):
            if slot_for(value):  # the code may read and change a config as it does the module
                self._visit(expression, value)
            elif is_packed(value):  # it runs on a stand-in, but with the user's classes
                for kind in value[0].classes:
                    self._namespace(kind)
        wanted: dict[int, set[str]] = collections.defaultdict(set)
        for code, namespace in reads.codes.items():
            wanted[id(namespace)] |= (
                reads.names if "globals" in code.co_names else bytecode(code).global_names
            )
        for namespace in {id(namespace): namespace for namespace in reads.codes.values()}.values():
            self._entries(self.code.value(namespace), namespace, wanted[id(namespace)])
        for module in reads.imported():
            self._namespace(module)
        if self._has_children:
            self._hooks(self.code.value(vars(all_modules)), vars(all_modules), "_global")

    def add_arguments(self, call: Invocation) -> None:
        self.code.require(f"len(args) == {len(call.args)} and len(kwargs) == {len(call.kwargs)}")
        for expression, value in self._arguments(call):
            self._visit(expression, value)

    def _arguments(self, call: Invocation) -> Iterator[tuple[str, Any]]:
        yield from ((f"args[{index}]", value) for index, value in enumerate(call.args))
        yield from ((f"kwargs[{self.code.value(name)}]", value) for name, value in call.kwargs.items())

    def _visit(self, expression: str, value: Any, is_site: bool = False) -> None:
        code, kind = self.code, type(value)
        self._count += 1
        if self._caches and any(
            map(self._may_name_a_cache, value if isinstance(value, (set, dict)) else [value])
        ):
            raise Untraceable(_KNOWS_CACHE)
        if self._count > MAX_VALUES:
            raise Untraceable(
                f"it may read over {MAX_VALUES:,} Python values, too many to check on each call"
            )
        if kind in (int, float, str, bytes, complex, torch.device) and value == value:
            self._reads.add_strings([value])
            code.require(
                f"type(value := {expression}) is {code.value(kind)} and value == {code.value(value)}"
            )
        elif kind is Layout:
            code.require(
                f"type(value := {expression}) is {code.value(kind)} and value == {code.value(value)}"
            )
        elif is_generator(value):
            raise DrawsNumbers
        elif _is_fixed(value):
            code.require(f"{expression} is {code.value(value)}")
        elif id(value) in self._seen:
            code.require(f"{expression} is {self._seen[id(value)][0]}")
        elif isinstance(value, (type, ModuleType)) and "_autokernel_module" not in vars(value):
            code.require(f"{expression} is {code.value(value)}")
            self._namespace(value)
        else:
            name = code.let(expression)
            if kind is not tuple:
                self._seen[id(value)] = name, value
            if isinstance(value, torch.Tensor):
                self._tensor(name, value)
                return
            code.require(f"type({name}) is {code.value(kind)}")
            if kind is FunctionType:
                self._function(name, value)
            else:
                self._object(name, value, is_site)

    def _may_name_a_cache(self, value: Any) -> bool:
        if type(value) is int:
            return self._takes_ids and value >= _LEAST_ADDRESS and _is_id_of(value, *self._caches)
        return type(value() if isinstance(value, weakref.ref) else value) in self._caches

    def _tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not is_dense(tensor):  # sharded, sparse or the like, so the original runs
            self.code.require(f"not ({dense(name)})")
            return
        self.code.require(f"{name}.is_nested is False")  # the caller's native check would abort on one
        self.tensors.append(name)
        if self._may_find_nothing or self._reads.names & vars(tensor).keys():
            self._entries(f"{name}.__dict__", vars(tensor), self._reads.names)

    def _function(self, name: str, function: FunctionType) -> None:
        """By its code, since each layer may have a lambda of its own."""
        self.code.require(f"{name}.__code__ is {self.code.value(function.__code__)}")
        for key in sorted(self._reads.names & vars(function).keys()):
            self._visit(f"{name}.__dict__[{self.code.value(key)}]", vars(function)[key])
        is_ours = home_of(function.__globals__).startswith("autokernel_ci.")
        if is_ours or function.__code__ not in self._reads.ran:
            return
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._visit(f"{name}.{part}", getattr(function, part))
        for index, cell in enumerate(function.__closure__ or ()):
            self.holders.append(cell)
            with contextlib.suppress(ValueError):  # it is empty
                self._visit(f"{name}.__closure__[{index}].cell_contents", cell.cell_contents)

    def _object(self, name: str, value: Any, is_site: bool) -> None:
        code = self.code
        if isinstance(value, Iterator):
            raise Untraceable(f"it uses a {type(value).__name__}, which gives other values on each call")
        if isinstance(value, _CACHED_FUNCTION):
            self._add_cached(value)
        if parts := next((parts for kind, parts in _PARTS.items() if isinstance(value, kind)), None):
            for part in parts:
                self._visit(f"{code.value(part)}({name})", part(value))
            return
        if is_array(value):
            self.holders.append(value)
            code.require(f"{name}.tobytes() == {code.value(value.tobytes())}")
            return
        if isinstance(value, _CONTAINERS):
            self._items(name, value)
        elif isinstance(value, set):
            self.holders.append(value)
            code.require(f"{name} == {code.value(set(value))}")
        if isinstance(getattr(value, "__dict__", None), dict):
            self._attributes(name, value, is_site)
        self._namespace(type(value))
        for key in sorted(self._reads.names):
            if isinstance(getattr(type(value), key, None), MemberDescriptorType) and not key.startswith("__"):
                self._visit(f"getattr({name}, {code.value(key)}, None)", getattr(value, key, None))

    def _add_cached(self, function: Any) -> None:
        """Its code does not run while its cache answers, and would once that is cleared."""
        inner = function.__wrapped__
        if isinstance(inner, FunctionType) and not is_unseen(home_of(inner.__globals__)):
            self._reads.add(inner.__code__, inner.__globals__)

    def _items(self, name: str, container: Any, is_listed: bool = True) -> None:
        """Unless it `is_listed`, the code reads its items by name alone."""
        code, is_dict = self.code, isinstance(container, dict)
        if not isinstance(container, tuple):
            self.holders.append(container)
        if is_listed and is_dict and len(container) > 1:
            code.require(f"[*{name}] == {code.value(list(container))}")
        elif is_listed or self._may_find_nothing:
            code.require(f"len({name}) == {len(container)}")
        is_derived = is_dict and type(container) not in (dict, collections.OrderedDict)
        for key, item in list(dict.items(container) if is_dict else enumerate(container)):
            spelt = code.value(key)
            self._visit(f"dict.__getitem__({name}, {spelt})" if is_derived else f"{name}[{spelt}]", item)

    def _attributes(self, name: str, value: Any, is_site: bool) -> None:
        code, state, is_module = self.code, vars(value), isinstance(value, nn.Module)
        entries = code.let(f"{name}.__dict__")
        wanted = self._reads.names | (state.keys() if self._reflects else set())
        if not self._may_find_nothing:  # then a new attribute matters only if it hides one that was found
            known = [
                state,
                *map(vars, type(value).__mro__),
                *(state[table] for table in _TABLES if is_module),
            ]
            wanted = {key for key in wanted if any(key in names for names in known)} - {"__call__"}
        if not is_module:
            self._entries(entries, state, wanted)
            return
        if is_site:
            wanted = wanted - {"forward"}  # a library's wrapper there has already run when a kernel is asked
        else:
            self._has_children = True
            self._hooks(entries, state)
        self._entries(entries, state, wanted - _BOOKKEEPING)
        for table in _TABLES:
            found = code.let(f"{entries}[{table!r}]") if state[table] else f"{entries}[{table!r}]"
            self._items(found, state[table], not _LISTINGS.isdisjoint(self._reads.names))

    def _hooks(self, name: str, namespace: Mapping[str, Any], prefix: str = "") -> None:
        any_hook = " or ".join(f"{name}[{prefix + table!r}]" for table in HOOKS)
        self.code.require(
            any_hook if any(namespace[prefix + table] for table in HOOKS) else f"not ({any_hook})"
        )

    def _entries(self, name: str, namespace: Mapping[str, Any], wanted: set[str]) -> None:
        """Those of the wanted that it has are the same, and it has none of the others."""
        code = self.code
        self.holders.append(namespace)
        absent = sorted(wanted - namespace.keys())
        if len(absent) > _FEW:
            code.require(f"{name}.keys().isdisjoint({code.value(frozenset(absent))})")
        elif absent:
            code.require(" and ".join(f"{code.value(key)} not in {name}" for key in absent))
        for key in sorted(wanted & namespace.keys()):
            self._named(f"{name}[{code.value(key)}]", key, namespace[key])

    def _named(self, expression: str, name: str, value: Any) -> None:
        """A dictionary of settings may also hold a counter that the site never reads."""
        is_table = type(value) in (dict, collections.OrderedDict, type(os.environ))
        if not (is_table and (keys := self._reads.keys_of(name))):
            self._visit(expression, value)
            return
        self.holders += [value] * isinstance(value, dict)
        table, absent = self.code.let(expression), self.code.value(NotImplemented)
        self.code.require(f"type({table}) is {self.code.value(type(value))}")
        for key in sorted(keys, key=repr):
            self._visit(f"{table}.get({self.code.value(key)}, {absent})", value.get(key, NotImplemented))

    def _namespace(self, holder: type | ModuleType) -> None:
        """A Python module, or a class with its bases."""
        for each in holder.__mro__ if isinstance(holder, type) else [holder]:
            is_class = isinstance(each, type)
            home, namespace = each.__module__ if is_class else each.__name__, vars(each)
            is_opaque = is_class and is_plumbing(home) and not home.startswith("autokernel_ci.")
            if id(each) in self._seen or is_unseen(home) or is_opaque or "_autokernel_base" in namespace:
                continue
            name = self.code.value(namespace)
            self._seen[id(each)] = self.code.value(each), each
            if not (is_class or is_plumbing(home)):
                self._entries(name, namespace, self._reads.names)
                continue
            if is_class:  # its length shows that it has gained no attribute
                self.holders.append(each)
                self.code.require(f"len({name}) == {len(namespace)}")
            for key in sorted(self._reads.names & namespace.keys() - {"__dict__", "__class__"}):
                self._named(f"{name}[{self.code.value(key)}]", key, namespace[key])


def _is_fixed(value: Any) -> bool:
    """Whether it is enough to know that it is the same object."""
    if type(value) is FunctionType:
        is_wrapper = value.__closure__ or "_autokernel_original" in vars(value)
        return is_plumbing(home_of(value.__globals__)) and not is_wrapper
    if isinstance(value, type):
        return is_plumbing(value.__module__)
    if isinstance(value, _CACHED_FUNCTION):
        return is_plumbing(value.__module__) or is_unseen(value.__module__)
    if isinstance(value, enum.Enum) or is_unseen(type(value).__module__):
        return True
    has_state = hasattr(value, "__dict__") or any("__slots__" in vars(kind) for kind in type(value).__mro__)
    return not (has_state or isinstance(value, (*_CONTAINERS, set, Iterator, *_PARTS)) or is_array(value))
