"""The `tag` parameter of the lists."""

from typing import Annotated

from fastapi import Depends, Query

from modelyard.domain.submissions.tags import MAX_TAGS, TagFilter, read_tag_filter
from modelyard_gateway.http.errors import Refusal

_DESCRIPTION = "`key=value`, or a key alone for any value. If it is repeated, all must match."


async def _read(
    tag: Annotated[tuple[str, ...], Query(max_length=MAX_TAGS, description=_DESCRIPTION)] = (),
) -> tuple[TagFilter, ...]:
    try:
        # A form sends its empty fields too.
        return tuple(dict.fromkeys(read_tag_filter(text) for text in tag if text.strip()))
    except ValueError as error:
        raise Refusal("invalid_request", f"The tag filter {error}.", "Write it as lr=2e-3, or as lr alone.") from None


TagFilters = Annotated[tuple[TagFilter, ...], Depends(_read)]
