"""Records as JSON files."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.text import decode

Model = TypeVar("Model", bound=BaseModel)


def dump_record(record: BaseModel) -> bytes:
    return f"{record.model_dump_json(indent=2)}\n".encode()


def write_whole(path: Path, content: bytes) -> None:
    """A process that is killed leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(content)
    draft.replace(path)


def parse_record(kind: type[Model], content: bytes, source: str) -> Model:
    """However an editor has encoded it. The error names `source` and the key."""
    try:
        return kind.model_validate_json(decode(content))
    except UnicodeDecodeError as error:
        raise CannotRun(f"{source} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "top level"
        cause = "it is in another format; upgrade autokernel-ci" if key == "version" else problem["msg"]
        raise CannotRun(f"{source}, {key}: {cause}") from error
