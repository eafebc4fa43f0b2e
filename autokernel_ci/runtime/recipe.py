"""The recipe format: how a job runs with no kernel of ours. Reading one needs no torch.

It is stored as `kernels/<device>/<workload>.recipe/recipe.json`.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autokernel_ci.runtime.store import RECIPE_FILE, format_document

VERSION = 1
MAX_BYTES = 1 << 20
SUFFIX = ".recipe"  # of its folder, which stands where a site's would
LOSS = "loss_function"  # the attribute through which a `transformers` model calls its loss
SKIP_PADDING, RUN_AHEAD = "skip-padding", "run-ahead"
OPTIONS = {
    "drop-masks": "attention masks that hide nothing, or only the future, are dropped",
    "cuda-graphs": "each size that repeats is replayed as a CUDA graph",
    "channels-last": "convolutions run in the channels-last layout",
    "no-efficient-attention": "attention avoids its memory-efficient backend",
    "coordinate-descent": "Inductor tunes its kernels by coordinate descent",
    "max-autotune": "Inductor times its own matrix products against the library's",
    SKIP_PADDING: "padding that nothing reads is not computed",
    RUN_AHEAD: "generate starts each token's step before the host has seen the last token",
}
_OPTIONAL = ("static_cache", "outputs", "unread_padding")  # keys of the file


@dataclass(frozen=True)
class Part:
    """Modules of one class, whose forward or loss function is compiled as one graph."""

    owner: str  # the class
    path: str  # with * for an index
    parameters: tuple[int, ...]  # how many one of them holds, which tells this model from others
    method: str = "forward"

    def __str__(self) -> str:
        each = "each " * self.path.endswith("*")
        return f"the loss of {self.owner}" if self.method == LOSS else f"{each}{self.owner}"


@dataclass(frozen=True)
class Recipe:
    workload: str
    device: str
    step: str  # "inference" or "train": it serves only such calls
    parts: tuple[Part, ...]
    options: frozenset[str] = field(default_factory=frozenset)
    static_cache: int = 0  # if it is for `generate`: the most tokens in a row of its cache
    outputs: tuple[str, ...] | None = None  # the compiled model returns no others, so `apply` must get these
    unread_padding: bool = False  # outputs are zero at padding, so `apply` must be told that none is read

    @property
    def is_free_way(self) -> bool:
        """Whether the switches of torch and `transformers` could give the same."""
        return SKIP_PADDING not in self.options

    @property
    def site(self) -> str:
        return recipe_site(self.workload)

    @property
    def digest(self) -> str:
        """Of what it does. A binding names by this the recipe that its kernel was judged under."""
        settings = {key: value for key, value in self._document().items() if key != "workload"}
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]

    def methods_of(self, owner: str) -> set[str]:
        return {part.method for part in self.parts if part.owner == owner}

    def describe(self) -> list[str]:
        words = [f"torch.compile runs {', '.join(dict.fromkeys(map(str, self.parts)))}"]
        if self.static_cache:
            words.append(f"generate decodes with a static cache, for up to {self.static_cache:,} tokens")
        if self.outputs:
            words.append(f"the model returns only {', '.join(self.outputs)}")
        if self.unread_padding:
            words.append("outputs may be zero where the attention mask is")
        return words + [meaning for name, meaning in OPTIONS.items() if name in self.options]

    def dumps(self) -> str:
        return format_document(self._document()) + "\n"

    def _document(self) -> dict[str, Any]:
        parts = [
            {"class": part.owner, "path": part.path, "parameters": part.parameters}
            | ({"method": LOSS} if part.method == LOSS else {})
            for part in self.parts
        ]
        return {
            "version": VERSION,
            "workload": self.workload,
            "device": self.device,
            "step": self.step,
            "compile": parts,
            "options": [name for name in OPTIONS if name in self.options],
            **{key: value for key in _OPTIONAL if (value := getattr(self, key))},
        }


def recipe_site(workload: str) -> str:
    return workload + SUFFIX


def recipe_path(kernels: Path, device: str, workload: str) -> Path:
    return kernels / device / recipe_site(workload) / RECIPE_FILE


def read_recipe(path: Path) -> Recipe:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is no file, or is larger than {MAX_BYTES >> 20} MiB")
    return parse_recipe(path.read_bytes())


def parse_recipe(content: bytes | str) -> Recipe:
    """Raises ValueError, with the cause, for a file that this release cannot use."""
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    try:
        if data["version"] != VERSION:
            raise ValueError(f"it has format {data['version']}; upgrade autokernel-ci to read it")
        parts = tuple(
            Part(part["class"], part["path"], tuple(part["parameters"]), part.get("method", "forward"))
            for part in data["compile"]
        )
        names = data["workload"], data["device"], data["step"]
        more = data.get("static_cache", 0), tuple(data.get("outputs", ())) or None
        unread = data.get("unread_padding", False)
        return _checked(Recipe(*names, parts, frozenset(data["options"]), *more, unread))
    except KeyError as error:
        raise ValueError(f"it lacks the key {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"it is malformed ({error})") from error


def _checked(recipe: Recipe) -> Recipe:
    names = [recipe.workload, recipe.device, *(x for part in recipe.parts for x in (part.owner, part.path))]
    counts = [recipe.static_cache, *(count for part in recipe.parts for count in part.parameters)]
    if not all(isinstance(name, str) for name in [*names, *(recipe.outputs or ())]):
        raise TypeError("workload, device, class, path and outputs must be strings")
    if not all(type(count) is int and count >= 0 for count in counts):
        raise TypeError("parameters and static_cache must be whole numbers")
    if type(recipe.unread_padding) is not bool:
        raise TypeError("unread_padding must be true or false")
    if recipe.step not in ("inference", "train"):
        raise TypeError("step must be inference or train")
    if not recipe.parts or any(part.method not in ("forward", LOSS) for part in recipe.parts):
        raise TypeError(f"compile must list modules, whose method can only be {LOSS}")
    if unknown := recipe.options - OPTIONS.keys():
        raise ValueError(f"it has the option {min(map(repr, unknown))}; the options are {', '.join(OPTIONS)}")
    return recipe
