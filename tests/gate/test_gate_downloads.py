"""Which files the gate downloads before its sandboxes start."""

import json
import math
import threading
import time

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from autokernel_ci.gate.downloads import fetch_models
from autokernel_ci.project.config import Config, Project

INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
SHARDED = {"model.safetensors.index.json": INDEX, "1.safetensors": "", "2.safetensors": ""}
HUB = {"config.json": "{}", "pytorch_model.bin": "", "modeling.py": "", **SHARDED}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    def download(model, name, local_files_only, token):
        path = tmp_path / "cache" / model / name
        if not path.exists():
            if local_files_only:
                raise type("NotCached", (EntryNotFoundError, FileNotFoundError), {})(name)
            if model == "stalls":
                threading.Event().wait()
            if model == "gone" or (model.startswith("gated") and token is False) or name not in HUB:
                raise EntryNotFoundError(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(HUB[name])
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path / "cache"


def project(folder, **workloads):
    return Project(folder, Config.model_validate({"workloads": workloads}))


def test_only_needed_files_are_downloaded_and_a_change_gets_no_token(tmp_path, cache):
    (tmp_path / "local").mkdir()
    shared = {"a": {"model": "gated"}, "c": {"model": "local"}}
    added = {"b": {"model": "bare", "weights": "random"}, "d": {"model": "gated-too"}}
    uncached = fetch_models(project(tmp_path, **shared), project(tmp_path, **shared, **added), math.inf)
    files = {str(path.relative_to(cache)) for path in cache.glob("*/*")}
    assert files == {"bare/config.json", "gated/config.json", *(f"gated/{name}" for name in SHARDED)}
    assert list(uncached) == ["d"] and "downloading it failed" in uncached["d"]


@pytest.mark.parametrize(
    ("model", "seconds", "reason"),
    [("gone", math.inf, "downloading it failed"), ("stalls", 0, "time ran out")],
)
def test_a_failed_download_is_explained(tmp_path, cache, model, seconds, reason):
    both = project(tmp_path, a={"model": model})
    assert reason in fetch_models(both, both, time.monotonic() + seconds)["a"]
