"""The columns that tell the rows of a list apart: the name, the tags, and the fields in which the recipes differ."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from modelyard_cli.output import say, show_table

_LONGEST = 40


def show_labelled(
    table: Sequence[Sequence[object]], records: Sequence[Mapping[str, Any]], without: Container[str] = ()
) -> None:
    """The table has a row of titles, and one for each record. A label column that would be empty is left out."""
    from modelyard.domain.submissions.differences import among_rows
    from modelyard.domain.submissions.tags import tag_texts

    differing = among_rows(records, without)
    columns = [
        ["NAME", *map(name_of, records)],
        # An older gateway gives no tags.
        ["TAGS", *(" ".join(map(_shortened, tag_texts(record.get("tags")))) for record in records)],
        ["DIFFERS IN", *map(_as_words, differing.own.values())],
    ]
    filled = [column for column in columns if any(column[1:])]
    show_table((*row, *labels) for row, *labels in zip(table, *filled, strict=True))
    if differing.usual:
        say(f"Most rows have {_as_words(differing.usual)}")


def name_of(record: Mapping[str, Any]) -> str:
    """Empty if it is only the id again."""
    return "" if record["model_name"] in (None, record["submission_id"]) else str(record["model_name"])


def _as_words(fields: Mapping[str, str]) -> str:
    return " ".join(f"{field}={_shortened(text)}" for field, text in fields.items())


def _shortened(text: str) -> str:
    """Paths and lists of words tend to differ at their ends."""
    return text if len(text) <= _LONGEST else f"{text[:16]}…{text[-23:]}"
