"""`results.tsv`: one physical line for each experiment, safe to open in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from autokernel_ci.project.records import UNTIMED, Experiment
from autokernel_ci.project.stored import write_whole
from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.runtime.text import decode

FORMAT = 1
MAX_BYTES = 64 * 2**20
MAX_TEXT = 8_000  # characters in a cell; once escaped, it still fits the csv module's field limit
COLUMNS = (*Experiment.model_fields, "format")
CONTRACT_COLUMNS = COLUMNS[:10]

_TEXT_COLUMNS = {name for name, field in Experiment.model_fields.items() if field.annotation is str}
_UNITS = {"speedup_vs_pytorch": "x×", "pct_peak": "%"}
_MISSING = {"", "-", "na", "n/a", "nan", "none", "null"}

_ESCAPES = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
_UNESCAPES = {escape: character for character, escape in _ESCAPES.items()}
_UNSAFE = re.compile(r"[\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")
_ESCAPED = re.compile(r"\\(?:[\\tnr]|u[0-9a-f]{4})")
# What starts a formula or a quoted cell, and the apostrophe that disarms both.
_ACTIVE = re.compile(r"""\s*[=+\-@"']""")


def format_results(rows: Sequence[Experiment]) -> str:
    lines = [COLUMNS, *([*map(_format_cell, row.model_dump().values()), str(FORMAT)] for row in rows)]
    return "".join("\t".join(cells) + "\n" for cells in lines)


def write_results(path: Path, rows: Sequence[Experiment]) -> None:
    write_whole(path, format_results(rows).encode())


def read_results(path: Path) -> list[Experiment]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {error.strerror}") from error
    return parse_results(data, str(path))


def parse_results(data: bytes, source: str) -> list[Experiment]:
    """The rows in a file's bytes. Errors call the file `source`."""
    if len(data) > MAX_BYTES:
        raise CannotRun(f"{source} is over the limit of {MAX_BYTES // 2**20} MiB")
    lines = _split(_decode(data, source), source)
    place, names = next(lines, (source, []))
    header = [name.strip().lower() for name in names]
    if missing := [name for name in CONTRACT_COLUMNS if name not in header]:
        for mark, word in (",", "commas"), (";", "semicolons"):
            if len(header) == 1 and header[0].count(mark) >= len(CONTRACT_COLUMNS) - 1:
                raise CannotRun(f"{place}: its cells are separated by {word}; save it as tab-separated text")
        raise CannotRun(f"{place}: expected a tab-separated header, but it lacks {', '.join(missing)}")
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise CannotRun(f"{place}: the header repeats {', '.join(repeated)}")
    return [_parse_row(header, cells, place) for place, cells in lines]


def _format_cell(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return str(value)
    if len(value) > MAX_TEXT:
        value = value[: MAX_TEXT - 1] + "…"
    text = _UNSAFE.sub(lambda found: _ESCAPES.get(found[0], f"\\u{ord(found[0]):04x}"), value)
    return f"'{text}" if _ACTIVE.match(text) else text


def _unescape(text: str) -> str:
    if text.startswith("'") and _ACTIVE.match(text, 1):
        text = text[1:]
    return _ESCAPED.sub(lambda found: _UNESCAPES.get(found[0]) or chr(int(found[0][2:], 16)), text)


def _decode(data: bytes, source: str) -> str:
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CannotRun(f"{source}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8") from error


def _split(text: str, source: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, with the place where it starts."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter="\t", strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{source}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CannotRun(f"{source}, line {line}: a cell is badly quoted or too long ({error})") from error


def _parse_row(header: list[str], cells: list[str], place: str) -> Experiment:
    row = dict(zip(header, cells, strict=False))
    version = row.get("format", "").strip().removesuffix(".0")
    if version not in ("", str(FORMAT)):
        advice = "upgrade autokernel-ci to read it" if version.isdigit() else "check the row's columns"
        raise CannotRun(f"{place}, column format: found {version[:40]!r}, not {FORMAT}; {advice}")
    if any(cell.strip() for cell in cells[len(header) :]) or any(name for name in header[len(cells) :]):
        raise CannotRun(f"{place}: {len(cells)} cells under a header of {len(header)}")

    values: dict[str, str] = {}
    for name, cell in row.items():
        if name in _TEXT_COLUMNS:
            # Only rows that carry a format were escaped when they were written.
            values[name] = _unescape(cell) if version else cell
        elif name in Experiment.model_fields and cell.strip().lower() not in _MISSING:
            values[name] = cell.strip().rstrip(_UNITS.get(name, "")).strip().upper()
    try:
        experiment = Experiment.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        column = str(problem["loc"][0])
        raise CannotRun(f"{place}, column {column}: found {row[column][:40]!r}. {problem['msg']}") from error
    for name, value in experiment:
        if isinstance(value, float) and not math.isfinite(value):
            raise CannotRun(f"{place}, column {name}: found {row[name][:40]!r}, not a finite number")
    return _migrated(experiment)


def _migrated(row: Experiment) -> Experiment:
    """Earlier releases stored a kernel that was right, but could not be timed, as a failure."""
    if row.correctness == "FAIL" and row.reason.startswith("timing:"):
        reason = UNTIMED + row.reason.removeprefix("timing")
        return row.model_copy(update={"correctness": "TIMEOUT", "reason": reason})
    return row
