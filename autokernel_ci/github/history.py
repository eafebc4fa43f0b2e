"""Past nights, as the data branch holds them."""

import logging
import re
from dataclasses import dataclass

from pydantic import ValidationError

from autokernel_ci.project.git import PLAIN_FILE, Entry, Repository
from autokernel_ci.project.records import Experiment, Night

FOLDER = "nights"
MAX_NIGHT_BYTES = 4 << 20
NIGHT_PATH = re.compile(rf"(?:.+/)?{FOLDER}/[\w.-]+/[\w.-]+\.json", re.ASCII)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class History:
    nights: list[Night]  # the oldest first
    experiments: dict[tuple[str, str], list[Experiment]]  # for each device and site


def night_path(night: Night) -> str:
    return f"{FOLDER}/{night.device}/{night.started:%Y-%m-%dT%H%M%S.%f}.json"


def read_nights(repository: Repository, entries: dict[str, Entry], prefix: str) -> list[Night]:
    """A file that cannot be read is named in the log, and left where it is."""
    ours = {
        path: entry
        for path, entry in entries.items()
        if path.startswith(f"{prefix}{FOLDER}/") and NIGHT_PATH.fullmatch(path) and entry.mode == PLAIN_FILE
    }
    contents = repository.contents({path: e for path, e in ours.items() if e.size <= MAX_NIGHT_BYTES})
    nights = []
    for path in ours:
        try:
            nights.append(Night.model_validate_json(contents[path]))
        except (KeyError, ValidationError):
            log.info("ignored %s: it is damaged, too large, or from a newer autokernel-ci", path)
    return sorted(nights, key=lambda night: night.started)
