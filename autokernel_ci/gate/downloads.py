"""Fills the Hugging Face cache before the sandboxes, which have no network, start. It only copies files."""

import contextlib
import importlib.util
import json
import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from autokernel_ci.project.config import Project, WorkloadConfig
from autokernel_ci.runtime.errors import describe

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers tries them
log = logging.getLogger(__name__)


def fetch_models(base: Project, head: Project, deadline: float) -> dict[str, str]:
    """Says, by workload, why HEAD's model is not in the cache. Only the base's get the machine's token."""
    if importlib.util.find_spec("huggingface_hub") is None:
        return {}  # building the workload names the missing extra
    failures: dict[str | None, str] = {}
    for project, token in (base, None), (head, False):
        for entry in _hub_entries(project).values():
            if not _is_cached(entry) and not failures.get(entry.model):
                failures[entry.model] = _download(entry, deadline, token)
    return {
        name: f"{entry.model} is not in the Hugging Face cache, and {failures.get(entry.model)}. "
        f"Run `autokernel-ci profile {name}` once on this machine."
        for name, entry in _hub_entries(head).items()
        if not _is_cached(entry)
    }


def _hub_entries(project: Project) -> dict[str, WorkloadConfig]:
    return {
        name: entry
        for name, entry in project.config.workloads.items()
        if entry.model
        and not entry.model.startswith((".", "/", "~"))
        and not (project.folder / entry.model).is_dir()
    }


def _is_cached(entry: WorkloadConfig) -> bool:
    try:
        _get_files(entry, offline=True)
    except (OSError, ValueError, LookupError):
        return False
    return True


def _download(entry: WorkloadConfig, deadline: float, token: bool | None) -> str:
    """Returns what went wrong, if anything."""
    log.info("downloading %s", entry.model)
    outcome = ["the time ran out while it was downloading"]

    def work() -> None:
        try:
            _get_files(entry, offline=False, token=token)
            outcome.append("")
        except Exception as error:
            outcome.append(f"downloading it failed ({describe(error, 200)})")

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(deadline - time.monotonic() if math.isfinite(deadline) else None)
    return outcome[-1]


def _get_files(entry: WorkloadConfig, offline: bool, token: bool | None = False) -> None:
    from huggingface_hub import hf_hub_download

    def get(name: str) -> str:
        return str(hf_hub_download(str(entry.model), name, local_files_only=offline, token=token))

    get("config.json")
    if entry.weights == "pretrained":
        _get_weights(get)


def _get_weights(get: Callable[[str], str]) -> None:
    from huggingface_hub.errors import EntryNotFoundError

    for name in _WEIGHTS:
        with contextlib.suppress(EntryNotFoundError):
            get(name)
            return
        try:
            index = json.loads(Path(get(f"{name}.index.json")).read_bytes())
        except EntryNotFoundError:
            continue
        for shard in sorted(set(index["weight_map"].values())):
            get(shard)
        return
    raise FileNotFoundError(f"found neither {' nor '.join(_WEIGHTS)}")
