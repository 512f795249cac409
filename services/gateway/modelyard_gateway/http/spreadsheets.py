"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable

UTF8_MARK = "\ufeff"
"""At the start of a file, it makes Excel read the file as UTF-8."""


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return file.getvalue()


def _inert(text: str) -> str:
    """An apostrophe goes before whatever could start a formula, also where a spreadsheet might split the cell."""
    return re.sub(r"""(^|[;,\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""", r"\1'", text)
