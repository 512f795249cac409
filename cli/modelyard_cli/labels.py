"""The columns that tell the rows of a list apart: the name, the tags, and the fields in which the recipes differ."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

_LONGEST = 40


def label_columns(records: Sequence[Mapping[str, Any]], without: Container[str] = ()) -> dict[str, list[str]]:
    """By title, with a cell for each record. A column that would be empty is left out."""
    from modelyard.domain.submissions.differences import among_rows
    from modelyard.domain.submissions.tags import tag_texts

    differing = among_rows(records, without).values()
    columns = {
        "NAME": [name_of(record) for record in records],
        # An older gateway gives no tags.
        "TAGS": [" ".join(map(_shortened, tag_texts(record.get("tags")))) for record in records],
        "DIFFERS IN": [" ".join(f"{field}={_shortened(text)}" for field, text in row.items()) for row in differing],
    }
    return {title: cells for title, cells in columns.items() if any(cells)}


def name_of(record: Mapping[str, Any]) -> str:
    """Empty if it is only the id again."""
    return "" if record["model_name"] in (None, record["submission_id"]) else str(record["model_name"])


def _shortened(text: str) -> str:
    """Paths and lists of words tend to differ at their ends."""
    return text if len(text) <= _LONGEST else f"{text[:16]}…{text[-23:]}"
