"""A small model in three files, with a way to import it after edits, and bindings made before them."""

import importlib
import itertools
import sys

import torch
from binding_helpers import profiled
from torch import nn

_LOADS = itertools.count()
FILES = {
    "settings": "EPS, CACHED, IMPORTED = 1e-6, 'rms', 'rms'\nTABLE = {'mode': 'rms', 'step': 0}\n",
    "ops": "def square(x, power=2):\n    return x.pow(power)\n",
    "net": """
import functools
import math
import weakref
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from . import ops, settings

MODE = "rms"
SEEN = []
OWNER = type("Owner", (), {"mode": "rms"})()


@functools.cache
def cached_mode():
    return settings.CACHED


def scaled_by(factor):
    def scale(y):
        return y if factor == 1 else y * factor

    return scale


class Norm(nn.Module):
    sign = 1

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16) + 0.5)
        self.register_buffer("keep", None)
        self.options, self.dims, self.flags = {"unit_offset": False}, [-1], set()
        self.config = SimpleNamespace(rope=SimpleNamespace(longest=40))
        self.scale, self.owner = scaled_by(1), weakref.ref(OWNER)

    @property
    def gain(self):
        return self.weight

    def forward(self, x):
        from .settings import IMPORTED

        modes = MODE, IMPORTED, cached_mode(), self.owner().mode, settings.TABLE["mode"]
        if "layer" in modes or "centre" in self.flags:
            x = x - x.mean(-1, keepdim=True)
        gain = self.gain + 1 if self.options["unit_offset"] else self.gain
        inverse = torch.rsqrt(ops.square(x).mean(self.dims, keepdim=True) + settings.EPS)
        y = self.scale(gain * (x * inverse))
        if self.keep is not None:
            y = y * self.keep
        if hasattr(self, "shift"):
            y = y + self.shift
        if x.shape[1] > self.config.rope.longest:
            y = y * math.log(x.shape[1], self.config.rope.longest)
        return y if self.sign > 0 else -y


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


def build():
    torch.manual_seed(0)
    return nn.Sequential(Norm(), MLP(), Norm()).eval()
""",
}


def load(folder, *edits):
    """The model's Python module. Each edit is (file, old, new)."""
    files = dict(FILES)
    for name, old, new in edits:
        assert old in files[name], old
        files[name] = files[name].replace(old, new)
    (package := folder / f"editable{next(_LOADS)}").mkdir()  # Dynamo remembers modules by name
    for name, text in files.items():
        (package / f"{name}.py").write_text(text)
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(f"{package.name}.net")
    finally:
        sys.path.remove(str(folder))


def values(batch, length):
    return torch.randn(batch, length, 16, generator=torch.Generator().manual_seed(length)) + 1


def bind(root, *edits, **options):
    profiled(load(root, *edits).build(), (values(3, 10),)).bind(root, "Norm", "MLP", **options)
    return root


def setting(path, value):
    """A change to a loaded source and a model, where `path` starts at `source` or `model`."""

    def change(source, model):
        exec(f"{path} = value", {"source": source, "model": model, "value": value})

    return change


def doubled(class_of):
    def change(source, model):
        old = class_of(source, model).forward
        class_of(source, model).forward = lambda self, x: 2 * old(self, x)

    return change


def recached(source, model):
    source.settings.CACHED = "layer"
    source.cached_mode.cache_clear()


NET, OPS = "net", "ops"
# Each changes what a norm computes.
EDITS = {
    "forward": (NET, "return y if self.sign", "return 2 * y if self.sign"),
    "a constant in another module": ("settings", "1e-6", "0.5"),
    "a constant by a hair": ("settings", "1e-6", "1.1e-6"),
    "a helper in another module": (OPS, "x.pow(power)", "x.abs()"),
    "a helper's default": (OPS, "power=2", "power=4"),
    "a string global": (NET, 'MODE = "rms"', 'MODE = "layer"'),
    "a dict": (NET, '"unit_offset": False', '"unit_offset": True'),
    "a list": (NET, "[-1], set()", "[-2], set()"),
    "a set": (NET, "set()", '{"centre"}'),
    "a nested config": (NET, "longest=40", "longest=4"),
    "a property": (NET, "return self.weight\n", "return self.weight + 1\n"),
    "a closure": (NET, "scaled_by(1)", "scaled_by(3)"),
    "a class constant": (NET, "sign = 1", "sign = -1"),
    "an absent buffer": (NET, '"keep", None', '"keep", torch.arange(16) > 3'),
}
# None of these changes the maths.
REWORDINGS = {
    "a renamed local": (NET, "inverse", "reciprocal"),
    "a comment": (NET, "        gain = ", "        # The gain.\n        gain = "),
    "an operator for a method": (OPS, "x.pow(power)", "x**power"),
    "methods": (NET, "torch.rsqrt(ops.square(x).mean(self.dims, keepdim=True) + settings.EPS)",
                "(ops.square(x).mean(self.dims, True) + settings.EPS).rsqrt()"),
    "an inlined helper": (NET, "ops.square(x)", "torch.pow(x, 2)"),
    "a cast that changes nothing": (NET, "gain * (x * inverse)", "gain * (x.float().contiguous() * inverse)"),
    "an unused result": (NET, "        gain = ", "        x.sum()\n        gain = "),
}  # fmt: skip
# Changes to a loaded model, with the site whose first module they reach.
CHANGES = {
    "a constant in another module": (setting("source.settings.EPS", 0.5), "Norm"),
    "a helper": (setting("source.ops.square", torch.abs), "Norm"),
    "a helper's code": (setting("source.ops.square.__code__", (lambda x, power: x.abs()).__code__), "Norm"),
    "a helper's default": (setting("source.ops.square.__defaults__", (4,)), "Norm"),
    "a string global": (setting("source.MODE", "layer"), "Norm"),
    "a dict": (setting("model[0].options['unit_offset']", True), "Norm"),
    "a list": (setting("model[0].dims[0]", -2), "Norm"),
    "an import inside forward": (setting("source.settings.IMPORTED", "layer"), "Norm"),
    "a cached helper": (recached, "Norm"),
    "behind a weak reference": (setting("source.OWNER.mode", "layer"), "Norm"),
    "a table of settings": (setting("source.settings.TABLE['mode']", "layer"), "Norm"),
    "the class of an instance": (setting("type(model[0]).sign", -1), "Norm"),
    "the forward of an instance's class": (doubled(lambda source, model: type(model[0])), "Norm"),
    "a set": (lambda source, model: model[0].flags.add("centre"), "Norm"),
    "a nested config": (setting("model[0].config.rope.longest", 4), "Norm"),
    "a property": (setting("source.Norm.gain", property(lambda self: self.weight + 1)), "Norm"),
    "a closure": (setting("model[0].scale.__closure__[0].cell_contents", 3), "Norm"),
    "a class constant": (setting("source.Norm.sign", -1), "Norm"),
    "a class constant hidden": (setting("model[0].sign", -1), "Norm"),
    "an absent buffer": (setting("model[0].keep", torch.arange(16) > 3), "Norm"),
    "an absent attribute": (setting("model[0].shift", 1.0), "Norm"),
    "an absent class attribute": (setting("source.Norm.shift", 1.0), "Norm"),
    "the class's forward": (doubled(lambda source, model: source.Norm), "Norm"),
    "a parent's forward": (doubled(lambda source, model: source.MLP), "MLP"),
    "a child": (setting("model[1].act", nn.ReLU()), "MLP"),
    "a child's setting": (setting("model[1].act.approximate", "tanh"), "MLP"),
    "a child's bias": (setting("model[1].up.bias", None), "MLP"),
}
