"""HTML from Jinja's templates, in which all values are text."""

from collections.abc import Mapping
from typing import Any

import jinja2


def render_template(path: str, filters: Mapping[str, Any], **values: Any) -> str:
    """`path` is within the package."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("collectives", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= filters
    return templates.get_template(path).render(values)
