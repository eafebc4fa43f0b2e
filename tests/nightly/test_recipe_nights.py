"""Whole nights that look for the best free way. Their models dawdle in eager, so that a recipe gains."""

import json
import subprocess
import sys

import pytest
from scratch_repository import CONFIG, MODEL, ScratchRepository

DEFAULT = CONFIG.replace("compare-compile = false", "")
JOB = """
import time
from torch.compiler import is_compiling
from autokernel_ci.runtime.recipes import backend

backend.compile_fx = lambda graph, inputs, **options: graph.forward  # Inductor's C++ would take minutes

@torch.library.custom_op("test::wait", mutates_args=())
def wait(x: torch.Tensor, seconds: float) -> torch.Tensor:
    time.sleep(seconds)
    return x.clone()

wait.register_fake(lambda x, seconds: torch.empty_like(x))

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        {block}
        return self.inner(x)

class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}

    def forward(self, x):
        x = (x if is_compiling() else wait(x, 2e-3 * len(x))).flip(1)
        {inner}
        return self.layer(x)

def chat(device):
    return nn.Sequential(Block(), Block()), [(torch.randn(rows, 1024, 16),) for rows in (8, 1)]
"""
RECIPE = "autokernel/cpu-x86_64/chat.recipe"
CHECK = """
import json, torch, autokernel_ci, workloads
model, inputs = workloads.chat("cpu")
with torch.no_grad():
    expected = model(*inputs[0])
    torch.testing.assert_close(autokernel_ci.apply(model)(*inputs[0]), expected, atol=1e-4, rtol=1e-4)
print(json.dumps(autokernel_ci.hits(model)))
"""


def repository_of(folder, layer="nn.Tanh()", block="", inner=""):
    return ScratchRepository(folder, MODEL + JOB.format(layer=layer, block=block, inner=inner), DEFAULT)


def night(repository):
    out, log = repository.run("nightly", "--minutes", 8, "--json")
    return {gain["site"]: gain for gain in json.loads(out)["improvements"]}, log


def hits(repository):
    return json.loads(subprocess.check_output([sys.executable, "-c", CHECK], cwd=repository.folder))


def test_a_recipe_and_a_kernel_on_top_of_it_merge_in_any_order_and_run_with_apply_alone(tmp_path):
    repository = repository_of(tmp_path, layer="Feed(16)")
    gains, log = night(repository)
    assert {site: gain["kind"] for site, gain in gains.items()} == {
        "chat.recipe": "recipe",
        "chat.Feed": "kernel",
    }, log
    recipe, kernel = gains["chat.recipe"], gains["chat.Feed"]
    assert recipe["over_best_free"] == 1 and kernel["over_best_free"] > 1.01
    assert kernel["speedup"] > max(recipe["speedup"], kernel["over_best_free"])
    repository.git("merge", "--no-edit", kernel["branch"])
    assert all(hits(repository)[site] for site in gains)
    repository.git("merge", "--no-edit", recipe["branch"])
    verified = repository.json("verify")
    assert verified["correct"] and verified["speedup"] > 1.2 and all(map(verified["hits"].get, gains))
    assert "chat.recipe" not in night(repository)[0]


def test_a_block_that_breaks_the_graph_gives_way_to_the_modules_inside_it(tmp_path):
    repository = repository_of(tmp_path, block="x = x + len(str(x[0, 0, 0].tolist())[:1])")
    gains, log = night(repository)
    assert list(gains) == ["chat.recipe"] and "Sequential is not one graph" in log and "workloads.py:" in log
    stored = json.loads(repository.git("show", f"{RECIPE}:kernels/cpu-x86_64/chat.recipe/recipe.json"))
    assert [part["class"] for part in stored["compile"]] == ["Inner"]


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ("x = x + 0.01 * is_compiling()", "its outputs are not the job's"),
        ("x = wait(x, 5e-3) if is_compiling() and len(x) == 1 else x", "at the size float32[1, 1024, 16]"),
    ],
    ids=["wrong", "slower at one size"],
)
def test_a_recipe_that_is_wrong_or_slower_at_a_size_is_not_proposed(tmp_path, inner, cause):
    repository = repository_of(tmp_path, inner=inner)
    out, _ = repository.run("nightly", "--minutes", 8)
    assert f"No recipe is proposed for chat: {cause}" in out
    assert RECIPE not in repository.git("branch")


PADDED = """
backend.compile_fx = lambda graph, inputs, **options: graph.forward

class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(256, 256), nn.Linear(256, 2048), nn.Linear(2048, 256)

    def forward(self, x, mask):
        qkv = self.qkv(x)[:, None]
        mixed = nn.functional.scaled_dot_product_attention(qkv, qkv, qkv, attn_mask=mask[:, None, None])
        return self.down(self.up(mixed[:, 0]))

def chat(device):
    return Padded(), (torch.randn(16, 64, 256), torch.arange(64) < torch.tensor([64, *[4] * 15])[:, None])
"""


def test_a_night_advises_the_declaration_and_then_proposes_to_skip_the_padding(tmp_path):
    job = MODEL + JOB.format(layer=None, block="", inner="") + PADDED
    repository = ScratchRepository(tmp_path / "undeclared", job, DEFAULT)
    out, _ = repository.run("nightly", "--minutes", 2)
    assert "as fast again if its padding were skipped" in out and "`unread-padding = true`" in out
    assert RECIPE not in repository.git("branch") or "skip-padding" not in repository.git("show", RECIPE)

    repository = ScratchRepository(tmp_path / "declared", job, DEFAULT + "unread-padding = true\n")
    gains, log = night(repository)
    assert list(gains) == ["chat.recipe"] and gains["chat.recipe"]["over_best_free"] > 1.5, log
    assert "apply(model, unread_padding=True)" in repository.git("show", RECIPE)
    repository.git("merge", "--no-edit", RECIPE)
    verified = repository.json("verify")
    assert verified["correct"] and verified["hits"]["chat.recipe"]


def test_a_fleet_passes_the_recipe_from_its_plan_to_its_branches(tmp_path):
    repository, out = repository_of(tmp_path / "repository", layer="Feed(16)"), tmp_path / "out"
    repository.run("fleet", "plan", "--out", out, "--agent", "search")
    for job in json.loads((out / "gpu/plan.json").read_text())["assignments"]:
        repository.run("fleet", "optimize", out, "--out", out, "--job", job["job"])
    assert repository.json("fleet", "verify", out, "--out", out)["proposals"] == ["chat.recipe", "chat.Feed"]
    subprocess.run(
        [sys.executable, "-m", "autokernel_ci", "publish", "--from", out], cwd=repository.folder, check=True
    )
    repository.git("merge", "--no-edit", RECIPE.replace("recipe", "Feed"))
    assert all(hits(repository).values()) and len(hits(repository)) == 2
