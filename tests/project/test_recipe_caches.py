"""`prebuild`, `doctor` and `export`, where a recipe has been merged."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from forked_command import run_forked
from recipe_helpers import Net, recipe_for, write_recipe

from autokernel_ci.cli.doctor import _workload
from autokernel_ci.interop.hub.source import read_kernel
from autokernel_ci.project.config import load_project
from autokernel_ci.project.recipe_caches import compile_recipes
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.installed import Advice

CONFIG = '[tool.autokernel.workloads.w]\nfactory = "cached_job.py:w"\n'
JOB = """
import torch
from recipe_helpers import Net

def w(device):
    return Net().eval(), [(torch.rand(2, length, 8),) for length in (5, 9, 12)]
"""
PRODUCTION = """
import json, torch, autokernel_ci, cached_job
from torch._dynamo.utils import counters

model, inputs = cached_job.w("cpu")
autokernel_ci.apply(model)
with torch.no_grad():
    for call in [*inputs, (torch.rand(2, 20, 8),)]:
        model(*call)
print(json.dumps({**counters["inductor"], **autokernel_ci.hits(model)}))
"""


def project_with(top, recipe):
    (top / "pyproject.toml").write_text(CONFIG)
    (top / "cached_job.py").write_text(JOB)
    return write_recipe(top, recipe)


def test_a_second_process_compiles_nothing(tmp_path):
    project_with(tmp_path, recipe_for(Net(), "blocks.*", ["drop-masks"]))
    cache = tmp_path / "inductor"
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    done = run_forked(["prebuild", "--json"], tmp_path, env)
    (compiled,) = json.loads(done.stdout)["recipes"]
    assert (done.returncode, compiled["cache"], compiled["declined"]) == (0, str(cache), [])
    libraries = set(cache.rglob("*.so"))
    found = json.loads(subprocess.check_output([sys.executable, "-c", PRODUCTION], cwd=tmp_path, env=env))
    assert (found["w.recipe"], found["fxgraph_cache_hit"]) == (8, 2), found
    assert not {"fxgraph_cache_miss", "fxgraph_cache_bypass"} & found.keys()
    assert libraries and set(cache.rglob("*.so")) == libraries


def test_a_recipe_that_lacks_its_device_or_its_config_is_skipped_in_words(tmp_path):
    recipe = recipe_for(Net(), "")
    write_recipe(tmp_path, recipe)
    write_recipe(tmp_path, replace(recipe, device="nvidia-next"))
    done = run_forked(["prebuild"], tmp_path, os.environ)
    _, no_config, no_device = done.stdout.splitlines()
    assert done.returncode == 0 and "NOT compiled" in no_config and "has the workload w" in no_config
    assert no_device.startswith("w.recipe, for nvidia-next, was NOT compiled: it needs that device")


def test_a_recipe_that_cannot_be_used_is_an_error(tmp_path):
    path = project_with(tmp_path, recipe_for(Net(width=4), ""))
    with pytest.raises(CannotRun, match="cannot be compiled ahead: it is for another size of Net"):
        compile_recipes(tmp_path / "kernels")
    path.write_text("{")
    with pytest.raises(CannotRun, match="not valid JSON"):
        compile_recipes(tmp_path / "kernels")


def test_doctor_says_whether_the_recipe_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    project_with(tmp_path, recipe_for(Net(), ""))
    assert _workload(load_project(tmp_path), "w", "cpu").endswith("Its recipe fits")
    write_recipe(tmp_path, recipe_for(Net(width=4), ""))
    with pytest.raises(Advice, match="its recipe is not used: it is for another size"):
        _workload(load_project(tmp_path), "w", "cpu")


def test_a_recipe_is_not_exported(tmp_path):
    path = write_recipe(tmp_path, recipe_for(Net(), ""))
    for given in path, path.parent:
        with pytest.raises(CannotRun, match="is a recipe"):
            read_kernel(given)
