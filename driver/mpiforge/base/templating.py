"""Fills in the files under templates/."""

import json
import shlex
from functools import cache

import jinja2


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpiforge"),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shell": shlex.quote, "json": json.dumps}
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.j2").render(values)
