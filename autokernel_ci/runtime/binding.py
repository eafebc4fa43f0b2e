"""The binding format: this site, on this device, runs this kernel with these values under this guard."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autokernel_ci.runtime.adapter import Adapter
from autokernel_ci.runtime.guard import Guard
from autokernel_ci.runtime.kernel_file import Scalar
from autokernel_ci.runtime.pattern import Pattern
from autokernel_ci.runtime.store import VERSION, format_document, parse_document, read_document


@dataclass(frozen=True)
class Reference:
    """A name through which a caller reaches a function.

    `steps` lead from the module's globals: a dictionary entry is "[name" and an attribute ".name".
    An empty `module` is the one that defines the owner's forward, under whatever name it was imported.
    """

    module: str
    steps: tuple[str, ...]


@dataclass(frozen=True)
class Target:
    """The code that a kernel replaces."""

    kind: str  # "module", "function" or "region"
    owner: str  # the module's class; else that of the module that calls the function, or starts the region
    paths: tuple[str, ...]  # of the owner's instances, with * for an index
    fingerprints: tuple[str, ...]  # of the source; a binding with traces stores none
    function: str | None = None
    references: tuple[Reference, ...] = ()
    pattern: Pattern | None = field(default=None, repr=False)  # of a region; its fingerprint stands for it

    def covers(self, path: str) -> bool:
        """Paths match by their ends, so a wrapper around the model, or a part of it, matches too."""
        ours = path_parts(path)
        return any(all(map(operator.eq, reversed(ours), reversed(path_parts(p)))) for p in self.paths)


def path_parts(path: str) -> tuple[str, ...]:
    """The same before and after `torch.compile` has wrapped a module on the path."""
    return tuple(part for part in path_pattern(path).split(".") if part not in ("", "_orig_mod"))


def path_pattern(path: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in path.split("."))


@dataclass(frozen=True)
class Binding:
    site: str
    device: str
    target: Target
    family: str | None
    values: Mapping[str, Scalar]
    adapter: Adapter | None  # None: `kernel_fn` takes the site's own arguments
    guard: Guard
    outputs: tuple[str, ...] | None = None  # it works only if the model returns no others
    traces: tuple[tuple[str, ...], ...] | None = None  # of the judged code; None if fingerprints stand for it
    recipe: str | None = None  # the digest of the recipe in whose compiled code it runs

    def dumps(self) -> str:
        """For a flat folder, where the sources lie beside it."""
        target: dict[str, Any] = vars(self.target) | {
            "references": [vars(ref) for ref in self.target.references]
        }
        data = {"version": VERSION, **vars(self), "target": target, "guard": self.guard.to_json()}
        if self.traces is not None:
            del target["fingerprints"]
        data["adapter"] = self.adapter.to_json() if self.adapter else None
        del target["pattern"]
        if self.target.pattern:
            target["pattern"] = self.target.pattern.to_json()
        for key in "outputs", "recipe":
            if not data[key]:
                del data[key]
        return format_document(data) + "\n"


def read_binding(path: Path) -> Binding:
    """Raises ValueError, with the cause, for a file that this release cannot use."""
    return _from_document(read_document(path))


def parse_binding(content: bytes) -> Binding:
    return _from_document(parse_document(content))


def _from_document(data: Mapping[str, Any]) -> Binding:
    try:
        target = data["target"]
        if target["kind"] not in ("module", "function", "region"):
            raise ValueError(f"sites of kind {target['kind']!r} need a newer autokernel-ci")
        if not (isinstance(data["site"], str) and isinstance(data["device"], str)):
            raise TypeError("site and device must be strings")
        traces = None if data["traces"] is None else tuple(map(tuple, data["traces"]))
        if not all(isinstance(line, str) for lines in traces or () for line in lines):
            raise TypeError("a trace must be a list of strings")
        return Binding(
            site=data["site"],
            device=data["device"],
            target=Target(
                target["kind"],
                target["owner"],
                tuple(target["paths"]),
                tuple(target["fingerprints"]) if traces is None else (),
                target["function"],
                tuple(Reference(ref["module"], tuple(ref["steps"])) for ref in target["references"]),
                Pattern.from_json(target["pattern"]) if target["kind"] == "region" else None,
            ),
            family=data["family"],
            values=dict(data["values"]),
            adapter=Adapter.from_json(data["adapter"]) if data["adapter"] else None,
            guard=Guard.from_json(data["guard"]),
            outputs=tuple(data["outputs"]) if data.get("outputs") else None,
            traces=traces,
            recipe=None if data.get("recipe") is None else str(data["recipe"]),
        )
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"it is malformed ({error})") from error
