"""An audit's figures as one HTML page, with no scripts and nothing to fetch."""

from importlib.resources import files
from typing import Any

import jinja2


def render(figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": "{:.1%}".format, "cell": _cell, "count": "{:,}".format}
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(figures)


def _cell(value: object) -> object:
    return "" if value is None else f"{value:.7g}" if isinstance(value, float) else value
