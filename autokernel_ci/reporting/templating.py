"""The templates, in which every value is escaped unless it is marked as safe."""

import functools
from typing import Any

import jinja2

from autokernel_ci.reporting import figures
from autokernel_ci.reporting.markdown import code, prose

_FIGURES = {
    "count": figures.count,
    "dollars": figures.dollars,
    "duration": figures.duration,
    "interval": figures.interval,
    "megabytes": figures.megabytes,
    "number": figures.number,
    "percent": figures.percent,
    "quantity": figures.quantity,
    "times": figures.times,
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
    environment.filters.update(code=code, prose=prose)
    return environment
