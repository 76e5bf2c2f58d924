"""Filling in the HTML templates. Everything put into them is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ironmargin import __version__, formatting
from ironmargin.reporting.examples import png_address


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ironmargin.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"version": __version__, "protocols": formatting.PROTOCOLS}
    environment.filters |= {
        "percent": formatting.percent,
        "counted": formatting.counted,
        "duration": formatting.duration,
        "value": formatting.value_text,
        "thousands": "{:,}".format,
        "png": png_address,
    }
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
