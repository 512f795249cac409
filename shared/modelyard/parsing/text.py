"""Bytes to text, however an editor saved them."""

import math
import re

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# UTF-16 without a BOM, by the position of its first NUL. Allowed for every file, it wins over some valid UTF-8.
_WITHOUT_BOM = {0: ["utf_32", "utf_16_be"], 1: ["utf_16_le"]}


def decode(data: bytes) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252. Line ends become LF. Raises ValueError if it is not text."""
    encodings = _WITHOUT_BOM.get(data.find(b"\0", 0, 2), _ENCODINGS)
    # The library rates a sample by how much it looks like prose, which templates and tokenizers do not. With a sample
    # of one byte it takes the first encoding that decodes the whole file.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise ValueError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def unfenced(text: str) -> str:
    """Without a Markdown fence around it. The lines keep their numbers."""
    return re.sub(r"\A(\s*)```\w*[ \t]*$(.*)^[ \t]*```\s*\Z", r"\1\2", text, flags=re.MULTILINE | re.DOTALL)
