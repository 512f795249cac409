"""Bytes to text, however an editor saved them."""

import codecs
import re

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a BOM, else Windows-1252; line ends become LF. Raises ValueError."""
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise
        text = data.decode("cp1252")
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def unfenced(text: str) -> str:
    """Without a Markdown fence around it. The lines keep their numbers."""
    return re.sub(r"\A(\s*)```\w*[ \t]*$(.*)^[ \t]*```\s*\Z", r"\1\2", text, flags=re.MULTILINE | re.DOTALL)
