"""Files that must be read back whole, and records as JSON."""

import os
import uuid
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.text import decode

Model = TypeVar("Model", bound=BaseModel)


def dump_record(record: BaseModel) -> bytes:
    return f"{record.model_dump_json(indent=2)}\n".encode()


def read_limited(path: Path, limit: int) -> bytes:
    """`limit` is a whole number of MiB, in bytes."""
    if path.stat().st_size > limit:
        raise CannotRun(f"{path} is larger than {limit >> 20} MiB")
    return path.read_bytes()


def write_whole(path: Path, content: bytes) -> None:
    """Replace the file in one step, so that a crash leaves either the old one or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def parse_record(kind: type[Model], content: bytes, source: str) -> Model:
    """However an editor has encoded it. The error names `source` and the key."""
    try:
        return kind.model_validate_json(decode(content))
    except UnicodeDecodeError as error:
        raise CannotRun(f"{source} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except ValidationError as error:
        # Another version explains every other error, so it goes first.
        problem = min(error.errors(), key=lambda problem: problem["loc"] != ("version",))
        key = ".".join(map(str, problem["loc"])) or "top level"
        cause = "it is in another format; upgrade autokernel-ci" if key == "version" else problem["msg"]
        raise CannotRun(f"{source}, {key}: {cause}") from error
