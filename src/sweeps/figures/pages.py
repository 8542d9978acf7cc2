"""Renders the HTML templates. Autoescaping keeps users' text from being parsed as HTML."""

from typing import Any

import jinja2


def render_page(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("sweeps", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(**values)
