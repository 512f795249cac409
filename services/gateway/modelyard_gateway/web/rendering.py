"""Templates to responses. Everything is escaped, and the browser is told to run nothing but our own script."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from modelyard.domain.durations import roughly
from modelyard.domain.engines.sizing import format_bytes
from modelyard.domain.submissions.differences import as_text

STATIC = Path(__file__).with_name("static")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    size, unit = next(one for one in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 1.5 * one[0])
    return f"{seconds / size:.0f} {unit}"


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return "just now" if seconds < 10 else f"{duration(seconds)} ago"


def parameters(count: int) -> str:
    """To three digits. A record's `model_size` is rounded to whole billions, which makes 1.54B and 2.5B alike."""
    rounded = float(f"{count:.3g}")
    size, unit = next((one for one in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if rounded >= one[0]), (1, ""))
    return f"{rounded / size:g}{unit}"


def page_of(submission_id: str) -> str:
    return f"/ui/models/{quote(submission_id, safe='')}"


def evaluation_page_of(evaluation_id: str) -> str:
    return f"/ui/evaluations/{quote(evaluation_id, safe='')}"


_TEMPLATES = Environment(
    loader=PackageLoader("modelyard_gateway.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {"duration": duration, "age": age, "bytes": format_bytes, "literal": as_text, "page": page_of}
_TEMPLATES.filters["roughly"] = roughly
_TEMPLATES.filters["parameters"] = parameters
_TEMPLATES.filters["evaluation_page"] = evaluation_page_of
# In the files' addresses, so that a browser drops its copies after an upgrade.
_TEMPLATES.globals["edition"] = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(STATIC.iterdir())))).hexdigest()[:8]


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    def here(**changes: object) -> str:
        """This page's address with other parameters; None removes one."""
        given = {key: list(filter(None, request.query_params.getlist(key))) for key in request.query_params}
        query = {key: value for key, value in {**given, **changes}.items() if value not in (None, "")}
        return f"{request.url.path}?{urlencode(query, doseq=True)}".removesuffix("?")

    visitor = getattr(request.state, "visitor", None)
    text = _TEMPLATES.get_template(template).render(visitor=visitor, path=request.url.path, here=here, **values)
    # A name from a bare NATS client may hold half of a surrogate pair.
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)
