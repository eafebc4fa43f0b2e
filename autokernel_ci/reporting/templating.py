"""The templates, in which every value is escaped unless it is marked as safe."""

import functools
from typing import Any

import jinja2

from autokernel_ci.project import formatting
from autokernel_ci.project.records import Speedup
from autokernel_ci.reporting.markdown import Markdown, code, one_line, prose

MAX_HTML_TEXT = 1000
_FIGURES = {
    "change": formatting.change,
    "count": formatting.count,
    "dollars": formatting.dollars,
    "duration": formatting.duration,
    "interval": formatting.interval,
    "megabytes": formatting.megabytes,
    "number": formatting.number,
    "percent": formatting.percent,
    "quantity": formatting.quantity,
    "times": formatting.times,
}


def _environment(**options: Any) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )
    environment.filters.update(_FIGURES)
    return environment


@functools.cache
def markdown_templates() -> jinja2.Environment:
    environment = _environment(finalize=prose)
    environment.filters.update(cells=_cells, code=code, prose=prose, unbroken=_unbroken)
    return environment


@functools.cache
def html_templates() -> jinja2.Environment:
    return _environment(autoescape=True, finalize=_tidy)


def _tidy(value: object) -> object:
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return one_line(value, MAX_HTML_TEXT) if is_text else value


def _unbroken(text: str) -> Markdown:
    return Markdown(prose(text).replace(" ", "&nbsp;"))


def _cells(speedup: Speedup) -> Markdown:
    """Before, after, the speedup and its interval, as four cells of a table."""
    before, after = map(formatting.duration, (speedup.before_us, speedup.after_us))
    ratio, low, high = map(formatting.times, (speedup.ratio, speedup.low, speedup.high))
    return Markdown(f"{before} | {after} | {ratio} | {low} to {high}")
